"""What is missing, unusable or not comparable is never agreement: servers. The reference scores zero."""

import asyncio
import json
import math
import random
import zlib
from functools import cache

import pytest

from harness.client import http as client_module
from harness.client.http import Client, Endpoint
from harness.evals import tasks
from harness.evals.words import vocabulary
from tests.client.test_client import ask, line, paced
from tests.mock_server import event, mock_server

WORDS = [" red", " green", " blue", " black", " white", " grey"]
MAX_TOKENS = 80


def healthy(body):
    """One (text, token, top logprobs) for each token."""
    rng = random.Random(body["prompt"])
    tops = [dict(zip(rng.sample(WORDS, 5), (-0.5, -1.5, -3, -4, -5), strict=True)) for _ in range(body["max_tokens"])]
    return [(next(iter(top)), next(iter(top)), top) for top in tops]


def serving(spoil=None, where=lambda prompt: True):
    def respond(body, _):
        tokens = healthy(body)
        if spoil and len(body["prompt"]) > 20 and where(body["prompt"]):
            tokens = spoil(tokens)
        events = []
        for text, token, top in tokens:
            logprobs = {"tokens": [token], "top_logprobs": [top]} if token and body.get("logprobs") else None
            events.append({"choices": [{"text": text, "logprobs": logprobs}]})
        finish = "length" if len(tokens) == body["max_tokens"] else "stop"
        text = None if tokens and tokens[0][0] is None else ""
        return [*events, event(text, finish), {"usage": {"completion_tokens": len(tokens)}}]

    return respond


GARBAGE = (" zork", " zork", {" zork": -0.1, " a": -9, " b": -9.1, " c": -9.2, " d": -9.3})
SPOILS = {
    "empty": lambda tokens: [],
    "null text": lambda tokens: [(None, token, top) for _, token, top in tokens],
    "no text": lambda tokens: [("", token, top) for _, token, top in tokens],
    "ends after 4": lambda tokens: tokens[: min(4, len(tokens) - 1)],
    "garbage without logprobs": lambda tokens: [(" zork", None, None)] * len(tokens),
    "null tops": lambda tokens: [(text, token, None) for text, token, _ in tokens],
    "null values": lambda tokens: [(text, token, dict.fromkeys(top)) for text, token, top in tokens],
    "minus infinity": lambda tokens: [(text, token, dict.fromkeys(top, -math.inf)) for text, token, top in tokens],
    "infinity": lambda tokens: [(text, token, dict.fromkeys(top, math.inf)) for text, token, top in tokens],
    "text against tokens": lambda tokens: [(" zork", token, top) for _, token, top in tokens],
    "garbage at the end": lambda tokens: [*tokens[:-1], GARBAGE],
    "logprobs stop, then garbage": lambda tokens: [*tokens[:-1], (" zork", None, None)],
}
PLACES = {
    "questions": lambda prompt: "Question" in prompt,
    "probes": lambda prompt: "Code" in prompt,
    "some questions": lambda prompt: "Question" in prompt and zlib.crc32(prompt.encode()) % 2,
    "some probes": lambda prompt: "Code" in prompt and zlib.crc32(prompt.encode()) % 2,
}
load_task = cache(tasks._load)


@pytest.fixture
def check(cli, monkeypatch):
    monkeypatch.setattr(tasks, "_load", load_task)

    def run(respond, *flags, reference=None):
        with mock_server(respond) as url, mock_server(reference or serving()) as against:
            options = ["--dataset", "builtin-word-problems", "--shared-shots", "--limit", 8, "--max-tokens", MAX_TOKENS]
            code, output, error = cli("check", url, "--against", against, *options, "--json", *flags)
        return code, json.loads(output)["reason"] if output else error

    return run


def test_the_healthy_server_passes_on_every_token(check):
    code, reason = check(serving())
    assert code == 0
    assert int(reason.partition("logprobs of ")[2].split()[0]) > 8 * MAX_TOKENS


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("place", PLACES)
def test_a_server_with_any_part_spoiled_does_not_pass(check, spoil, place):
    assert check(serving(SPOILS[spoil], PLACES[place]))[0] in (1, 3)


@pytest.mark.parametrize(
    ("spoil", "code", "reason"),
    [
        ("empty", 1, "8 answers end early"),
        ("ends after 4", 1, "8 answers end early"),
        ("null text", 3, "null in place of text"),
        ("null tops", 3, "no usable top logprobs"),
        ("text against tokens", 1, "not what its own tokens spell"),
    ],
)
def test_the_verdict_names_what_is_wrong(check, spoil, code, reason):
    verdict = check(serving(SPOILS[spoil], PLACES["questions"]))
    assert (verdict[0], reason in verdict[1]) == (code, True), verdict


@pytest.mark.parametrize("spoil", ["null tops", "minus infinity", "text against tokens"])
def test_two_servers_that_are_spoiled_alike_do_not_agree(check, spoil):
    assert check(serving(SPOILS[spoil]), reference=serving(SPOILS[spoil]))[0] == 3


def test_a_model_that_is_not_served_is_refused(check):
    code, error = check(serving(), "--model", "wrong")
    assert (code, "does not serve 'wrong'. It serves: mock" in error) == (2, True)


def test_a_busy_server_is_asked_again_a_few_times_and_that_is_counted(check, monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_RETRY_S", 0)
    refusals = iter([(429, "slow down"), (503, "loading")])

    def busy_twice(body, headers):
        return ("Question" in body["prompt"] and next(refusals, None)) or serving()(body, headers)

    code, reason = check(busy_twice)
    assert (code, "2 retries after HTTP 429 or 503" in reason) == (0, True)
    assert ask(lambda *_: (429, "no")).error == "HTTP 429: no (after 4 retries)"
    assert ask(lambda *_: (429, "no"), lambda client: client.complete("x", 2, retry=False)).retries == 0


@pytest.mark.parametrize(
    ("piece", "cause"),
    [(b": keep-alive\n\n", "no reply"), (line("") + b"\n\n", "no reply"), (line("a") + b"\n\n", "past")],
)
def test_a_stream_that_would_not_end_is_ended(piece, cause):
    pieces = [piece] * 2000 + [line("a", "stop")]
    timeout_s = 0.1 if cause == "no reply" else 600
    assert cause in paced(pieces, 0.002, lambda client: client.complete("x", 2), timeout_s=timeout_s).error


@pytest.mark.parametrize("reply", ["<html>Welcome</html>", "[]", '{"tokens": "many", "results": 1}', "null"])
def test_a_side_route_that_answers_something_else_counts_as_absent(reply, monkeypatch):
    async def fetch(*_):
        return reply

    monkeypatch.setattr(Client, "fetch", fetch)
    client = Client(Endpoint("", "mock"))
    assert asyncio.run(vocabulary(client)).special_tokens == 0
    assert asyncio.run(client.counters()) == {}


def test_metrics_that_cannot_be_read_are_left_out(monkeypatch):
    async def fetch(*_):
        return (
            'vllm:num_preemptions_total{engine="0"} NaN\n'
            'vllm:prefix_cache_hits_total{engine="0"} 3.0\n'
            'vllm:prefix_cache_hits_total{engine="1"} 4.0\n'
            "vllm:prefix_cache_hits_total_by_tier 100\n"
        )

    monkeypatch.setattr(Client, "fetch", fetch)
    assert asyncio.run(Client(Endpoint("", "mock")).counters()) == {"cached_tokens": 7}
