"""What a failing check leaves behind, on scripted engines."""

import asyncio
import json
import subprocess
import sys
from bisect import bisect_left

import pytest

from harness.cases import replay, verification
from harness.cases.verification import MAX_RESTARTS, Engines, check_server, keep_failure
from harness.client.http import Client
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from tests.cases.scripted import crashes_on_a_long_chunk, in_late_decode, never
from tests.cases.scripted_engine import scripted_engine


@pytest.fixture
def verify(small_tracer, script_engines, tmp_path, monkeypatch):
    """Returns the trace and the number of restarts. The limits in time are lifted, so that a slow machine passes."""
    monkeypatch.setattr(verification, "RESTARTS_S", 3600)

    async def check(player):
        async with Client(player.endpoint) as client:
            session = Session(Sender(client, player.tracer, player.limits), player.geometry, 0, small_tracer.effort)
            return await check_server(session, reduce_s=3600)

    def run(is_wrong):
        started = script_engines(is_wrong)
        engines = Engines(None, tmp_path / "replay")
        with engines.start_tracer(small_tracer) as player:
            checked = asyncio.run(check(player))
        return keep_failure(checked, tmp_path / "replay", (small_tracer, engines)), len(started) - 1

    return run


@pytest.fixture
def replay_smallest(small_tracer, tmp_path):
    """Plays the first attempt alone, on a fresh engine."""

    def run(is_wrong):
        case = json.loads((tmp_path / "replay" / "case.json").read_text())
        with scripted_engine(small_tracer.command, is_wrong) as (endpoint, _):
            return replay.main(case | {"attempts": case["attempts"][:1]}, endpoint.url)

    return run


def test_a_lone_request_is_confirmed_with_one_restart(verify, replay_smallest, small_tracer):
    trace, restarts = verify(in_late_decode)
    assert (restarts, trace.smallest_step) == (1, ("decode", 65))
    assert trace.smallest.endswith("alone, is wrong at a context of 65")
    assert replay_smallest(never) == 0
    with scripted_engine(small_tracer.command, in_late_decode) as (endpoint, _):
        assert subprocess.run([sys.executable, "-I", "replay/replay.py", endpoint.url]).returncode == 1


def test_the_smallest_case_is_marked_where_the_map_is_wrong(verify):
    trace, _ = verify(lambda step: True)
    phase, context = trace.smallest_step
    assert trace.smallest.startswith("a prompt of 1 token, alone")
    column = bisect_left(trace.error_map.contexts, context)
    assert any((row[column] or 0) > trace.bound for row in getattr(trace.error_map, phase))


def test_the_smallest_case_keeps_what_has_to_come_before_it(verify, replay_smallest):
    def past_block_30(step):
        return step.taken_blocks > 30

    trace, restarts = verify(past_block_30)
    assert (restarts, "after 3 earlier requests" in trace.smallest) == (2, True), trace.smallest
    assert replay_smallest(past_block_30) == 1


def test_a_crash_names_the_requests_in_flight_is_reduced_and_replays(verify, replay_smallest, tmp_path):
    trace, restarts = verify(crashes_on_a_long_chunk)
    assert trace.smallest == "a prompt of 41 tokens, alone, ends the engine"
    assert restarts <= MAX_RESTARTS
    assert trace.in_flight[0].startswith("a prompt of 49 tokens")
    assert trace.in_flight[0] in (tmp_path / "replay" / "README.md").read_text()
    assert (replay_smallest(crashes_on_a_long_chunk), replay_smallest(never)) == (1, 0)


def test_an_interrupted_reduction_still_leaves_a_replay(verify, replay_smallest, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verification, "smallest_on_a_fresh_engine", interrupt)
    with pytest.raises(KeyboardInterrupt):
        verify(crashes_on_a_long_chunk)
    assert replay_smallest(crashes_on_a_long_chunk) == 1
