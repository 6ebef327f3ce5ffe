"""The handover between a prefill and a decode server, and the counts of several workers."""

import asyncio
import json
import os
import threading

from harness.client import http
from harness.client.http import Client, Endpoint, least_counts
from harness.client.stream import Stream
from tests.mock_server import event, mock_server

HANDOVER = {"do_remote_prefill": True, "remote_engine_id": "p", "remote_block_ids": [[3]]}
COMPUTED = (200, json.dumps({"kv_transfer_params": HANDOVER}))


def through_pair(call, prefill_reply=COMPUTED):
    """Returns the call's result, and the bodies that the prefill and the decode server got."""
    at_prefill, at_decode = [], []

    async def run(endpoint):
        async with Client(endpoint) as client:
            return await call(client)

    with (
        mock_server(lambda body, _: at_prefill.append(body) or prefill_reply) as prefill,
        mock_server(lambda body, _: at_decode.append(body) or [event("a", "stop")]) as decode,
    ):
        return asyncio.run(run(Endpoint(decode, "mock", prefill=Endpoint(prefill, "mock")))), at_prefill, at_decode


def test_a_prompt_is_computed_for_one_token_and_handed_over():
    sent = []
    answer, (first,), (second,) = through_pair(
        lambda client: client.complete("x", 9, on_sent=sent.append, cache_salt="salt", min_tokens=5)
    )
    assert answer.text == "a"
    assert (first["max_tokens"], first["stream"], "min_tokens" in first) == (1, False, False)
    assert (second["max_tokens"], second["kv_transfer_params"]) == (9, HANDOVER)
    assert first["cache_salt"] == second["cache_salt"] == "salt"
    assert len(sent) == 1


def test_a_failed_prefill_fails_the_request():
    answer, _, at_decode = through_pair(lambda client: client.complete("x", 2), (500, "boom"))
    assert answer.error == "the prefill server failed: HTTP 500: boom"
    assert at_decode == []


def test_a_lost_load_names_another_engine_and_then_frees_the_real_blocks():
    _, _, (lost, release) = through_pair(lambda client: client.send({"prompt": "x"}, Stream(2, False), transit="lose"))
    assert lost["kv_transfer_params"]["remote_engine_id"] != "p"
    assert release["kv_transfer_params"] == HANDOVER


def test_a_call_to_a_dead_engine_is_given_up(monkeypatch):
    monkeypatch.setattr(http, "HEALTH_CHECK_S", 0.01)
    given_up = threading.Event()
    routes = {"/collective_rpc": lambda _: (given_up.wait(60), (200, '{"results": ["late"]}'))[1]}

    async def call(url):
        async with Client(Endpoint(url, "mock", pid=os.getpid())) as client:
            return await client.call_workers("anything")

    with mock_server(lambda *_: [], other_routes=routes) as url:  # Its /health answers 404.
        answers = asyncio.run(call(url))
        given_up.set()
    assert answers == []


def test_a_condition_counts_only_as_often_as_every_worker_met_it():
    assert least_counts([{"replays": 4, "fills": 2}, {"replays": 0}]) == {"replays": 0}
    assert least_counts([{"replays": 4}, None]) == {}
