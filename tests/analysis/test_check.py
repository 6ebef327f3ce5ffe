"""`check` on servers that lack vLLM's features. tests/sweep/test_sweep_engine.py has it on a real one."""

import json
import math
import re

import pytest

from harness.engine.server import free_port
from harness.evals.gsm8k import generate_problems
from tests.conftest import FIXTURES
from tests.mock_server import event, mock_server

ANSWERS = {row["question"]: row["answer"] for row in generate_problems()["test"]}
FEW_QUESTIONS = ("--dataset", "builtin-word-problems", "--shots", 0, "--limit", 2, "--max-tokens", 8)


def knowing(body, headers):
    if headers["Authorization"] != "Bearer sk-secret":
        return 401, "no key"
    if set(body) - {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options", "stop"}:
        return 400, "unknown field"
    question = body["prompt"].rpartition("Question: ")[2].removesuffix("\nAnswer:")
    return [event(ANSWERS.get(question, "four"), "stop")]


def failing_later(body, headers):
    return (500, "sk-secret") if "Question" in body["prompt"] else knowing(body, headers)


@pytest.fixture
def check(cli, monkeypatch):
    monkeypatch.setenv("KVHARNESS_API_KEY", "sk-secret")
    monkeypatch.setenv("KVHARNESS_AGAINST_KEY", "sk-secret")

    def run(url):
        with mock_server(knowing) as reference:
            options = ["--dataset", "builtin-word-problems", "--shared-shots", "--limit", 100, "--json"]
            code, output, error = cli("check", url, "--against", f"{reference}/v1/", *options)
        assert "sk-secret" not in output + error
        return code, json.loads(output)

    return run


@pytest.mark.parametrize(
    ("respond", "code", "status"),
    [(knowing, 0, "pass"), (lambda *_: [event("#### 0", "stop")], 1, "regression"), (failing_later, 3, "error")],
)
def test_a_plain_server_is_judged_on_accuracy_and_the_rest_is_named(check, respond, code, status):
    with mock_server(respond) as url:
        found, reply = check(url)
    assert (found, reply["status"]) == (code, status)
    assert any("divergence" in line for line in reply["not_used"])


def test_an_absent_server_is_an_error(check):
    code, reply = check(f"http://127.0.0.1:{free_port()}")
    assert (code, reply["status"]) == (3, "error")


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://user:password@127.0.0.1", "http://127.0.0.1:port"])
def test_a_bad_url_is_refused(cli, url):
    assert cli("check", url, "--against", "runs/none")[0] == 2


def test_a_key_goes_only_to_the_server_that_it_was_named_for(cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    monkeypatch.setenv("KVHARNESS_API_KEY", "sk-tested")
    seen = {"tested": set(), "reference": set()}

    def noting(side):
        def respond(body, headers):
            seen[side].add(headers["Authorization"])
            return [event("four", "stop")]

        return mock_server(respond)

    with noting("tested") as url, noting("reference") as reference:
        cli("check", url, "--against", reference, *FEW_QUESTIONS)
    assert seen == {"tested": {"Bearer sk-tested"}, "reference": {None}}


@pytest.mark.parametrize("flags", [["--max-tokens", 5], ["--dataset", "gsm8k"], ["--shots", 3]])
def test_a_flag_that_a_stored_run_would_ignore_is_refused(cli, flags):
    code, _, error = cli("check", f"http://127.0.0.1:{free_port()}", "--against", FIXTURES / "format-1", *flags)
    assert (code, f"leave out {flags[0]}" in error) == (2, True)


def test_flags_that_these_servers_leave_idle_are_refused(cli):
    with mock_server(lambda *_: [event("four", "stop")]) as url:
        for flags in (["--floor", url], ["--allow-reset"], ["--max-tokens", 5, "--gen-kwargs", "max_gen_toks=9"]):
            code, _, error = cli("check", url, "--against", url, *FEW_QUESTIONS, *flags)
            assert (code, flags[0] in error) == (2, True)


def counting_words(tokens_per_word, wrong_past=math.inf):
    """Serves 2,048 tokens, and answers otherwise past a length, as a block table that wraps would."""

    def respond(body, _):
        tokens = len(body["prompt"].split()) * tokens_per_word
        if tokens + body["max_tokens"] > 2048:
            return 400, "too long"
        top = {" red": -0.1, " blue": -9.0} if tokens < wrong_past else {" blue": -0.1, " red": -9.0}
        events = [event(next(iter(top)), top=top)] * body["max_tokens"]
        usage = {"prompt_tokens": tokens, "completion_tokens": len(events)}
        return [*events, event("", "length", usage=usage)]

    return mock_server(respond, max_model_len=2048)


@pytest.mark.parametrize("tokens_per_word", [1, 2])
def test_a_probe_comes_near_the_stated_length_and_the_longest_context_is_named(cli, tokens_per_word):
    def check(**damage):
        with counting_words(tokens_per_word, **damage) as url, counting_words(tokens_per_word) as reference:
            return json.loads(cli("check", url, "--against", reference, *FEW_QUESTIONS, "--json")[1])

    assert "probe longest/0" in check(wrong_past=1900)["reason"]
    sound = check()
    assert sound["status"] == "pass"
    assert re.fullmatch(r"contexts beyond (1,9|2,0)\d\d tokens.* takes 2,048", sound["not_covered"][-1])
