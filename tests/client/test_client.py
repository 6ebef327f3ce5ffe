import asyncio
import json
import threading
import time

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.client.http import Client, Endpoint
from harness.evals.timing import timed_request
from tests.mock_server import event, mock_server


def ask(respond, call=lambda client: client.complete("x", 2, logprobs=True), **options):
    async def run(url):
        async with Client(Endpoint(url, "mock", **options)) as client:
            return await call(client)

    with mock_server(respond) as url:
        return asyncio.run(run(url))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, "boom"), "HTTP 500: boom"),
        ([event("a")], "cut"),
        ([event("a"), {"error": {"message": "dead"}}], "dead"),
        ([event("a", "abort")], "abort"),
        ([event("", "length")], "no token"),
        ((200, "data: {nonsense\n\n"), "malformed"),
        (
            [
                {
                    "choices": [{"text": "a", "token_ids": [1], "finish_reason": "stop"}],
                    "usage": {"completion_tokens": 2},
                }
            ],
            "1 tokens arrived of 2",
        ),
    ],
)
def test_a_failed_request_is_an_error_and_no_answer(reply, cause):
    completion = ask(lambda *_: reply)
    assert cause in completion.error
    assert completion.text == ""


def test_a_silent_server_times_out():
    release = threading.Event()
    completion = ask(lambda *_: release.wait(1) or [], timeout_s=0.05)
    assert "no reply" in completion.error


def paced(pieces, pause_s, call, **options):
    """The result of `call` on a server that pauses before each piece of its reply."""

    async def respond(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            await asyncio.sleep(pause_s)
            await response.write(piece)
        return response

    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", respond)
        async with (
            TestServer(app, host="127.0.0.1") as server,
            Client(Endpoint(str(server.make_url("")), "mock", **options)) as client,
        ):
            return await call(client)

    return asyncio.run(run())


def line(*fields, **extra):
    return b"data: " + json.dumps(event(*fields, **extra), ensure_ascii=False).encode()


def test_events_may_be_cut_anywhere_and_the_last_needs_no_newline():
    reply = b": ping\r\n" + line("é") + b"\r\n\r\n" + line("漢", "stop")
    pieces = [reply[at : at + 1] for at in range(len(reply))]
    assert paced(pieces, 0.001, lambda client: client.complete("x", 2)).text == "é漢"


def test_the_timeout_is_for_silence_and_not_for_the_whole_answer():
    pieces = [line("a") + b"\n\n"] * 60 + [line("", "stop")]
    assert paced(pieces, 0.02, lambda client: client.complete("x", 60), timeout_s=1).text == "a" * 60
    assert "no reply" in paced(pieces, 0.2, lambda client: client.complete("x", 60), timeout_s=0.05).error


def test_an_endless_line_is_refused():
    assert "a line of more than" in paced([b"x" * 2**22], 0, lambda client: client.complete("x", 2)).error


def test_the_clients_own_wait_before_the_write_is_no_part_of_ttft(monkeypatch):
    skipped_s, clock, connect = [], time.perf_counter, aiohttp.TCPConnector.connect
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped_s))
    monkeypatch.setattr(aiohttp.TCPConnector, "connect", lambda *a, **k: skipped_s.append(1000) or connect(*a, **k))
    reply = [line("a", "length", usage={"completion_tokens": 1})]
    timed = paced(reply, 0, lambda client: timed_request(client, "x", 1, None))
    assert skipped_s and 0 < timed.ttft_ms < 1000 * skipped_s[0]


def test_an_empty_answer_is_an_answer():
    assert ask(lambda *_: [event("", "stop")]).error is None


def test_nan_is_flagged_and_never_stored():
    completion = ask(lambda *_: [event("a", "stop", {"a": None, "b": float("nan"), "c": -1.0})])
    assert (completion.nan, completion.steps[0].top) == (True, {})


def test_the_key_is_sent_and_never_kept():
    completion = ask(lambda _, headers: (401, headers["Authorization"]), api_key="sk-secret")
    assert completion.error == "HTTP 401: Bearer ***"


def test_only_real_tokens_are_timed_and_a_short_output_fails():
    stream = [event(""), event("a"), event("b", "length", usage={"completion_tokens": 2})]
    assert len(ask(lambda *_: stream, lambda client: timed_request(client, "x", 2, None)).itl_ms) == 1
    assert "not 3" in ask(lambda *_: stream, lambda client: timed_request(client, "x", 3, None)).error
