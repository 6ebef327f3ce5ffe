import asyncio
import threading

import pytest

from harness.measure.client import Client, Endpoint
from harness.measure.timing import timed_request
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


def test_an_empty_answer_is_an_answer():
    assert ask(lambda *_: [event("", "stop")]).error is None


def test_nan_is_flagged_and_never_stored():
    completion = ask(lambda *_: [event("a", "stop", {"a": None, "b": float("nan")})])
    assert (completion.nan, completion.steps[0].top) == (True, {})


def test_the_key_is_sent_and_never_kept():
    completion = ask(lambda _, headers: (401, headers["Authorization"]), api_key="sk-secret")
    assert completion.error == "HTTP 401: Bearer ***"


def test_only_real_tokens_are_timed_and_a_short_output_fails():
    stream = [event(""), event("a"), event("b", "length", usage={"completion_tokens": 2})]
    assert len(ask(lambda *_: stream, lambda client: timed_request(client, "x", 2, None)).itl_ms) == 1
    assert "not 3" in ask(lambda *_: stream, lambda client: timed_request(client, "x", 3, None)).error
