"""Runs whole sessions against a stand-in for the scheduler, which takes its logits from the oracle."""

import asyncio
import tempfile
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.night_server import StandInServer
from harness.client.http import Client, Endpoint
from harness.core.evidence import Geometry, GroupGeometry
from harness.kinds.attention import AttentionLayer
from harness.plugin.pool import kept_ids
from harness.tracer import choices
from harness.tracer import conditions as c
from harness.tracer.limits import Effort, Limits
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.verdict.tracer import judge_trace
from tests.tracer.server import with_mistake

SPEC = TracerSpec((AttentionLayer(2, 2, 16, 16),), max_tokens=256)
ORACLE = Tracer(SPEC)
EFFORT = Effort(drawn_cost=600, decode_steps=4, long_decode_steps=24, fill_prompt_tokens=64, abandoned_chunks=0)


def geometry_of(block=16, **changes):
    usual = Geometry(
        blocks=640 // block,
        chunk_tokens=32,
        max_model_tokens=128,
        max_requests=8,
        prefix_caching=True,
        groups=(GroupGeometry("FullAttentionSpec", 1, block_tokens=block),),
    )
    return replace(usual, **changes)


def check(geometry, server_class=StandInServer, served=ORACLE, oracle=ORACLE, seed=0, preempt=None):
    async def run(socket):
        def logits(sequence, positions):
            return served.exact(sequence, positions).logits

        server = server_class(geometry, kept_ids(geometry.blocks, 64), served.spec.tag, logits)
        runner = await server.start(socket)
        stepping = asyncio.create_task(server.run())
        try:
            async with Client(Endpoint(f"unix:{socket}", "tracer", timeout_s=60)) as client:
                sender = Sender(client, oracle, Limits.of(geometry, oracle, preempt))
                return await Session(sender, geometry, seed, EFFORT).run()
        finally:
            stepping.cancel()
            await runner.cleanup()

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(run(f"{folder}/socket"))


geometries = st.builds(
    geometry_of,
    block=st.sampled_from([8, 16, 48]),
    chunk_tokens=st.sampled_from([17, 32, 256]),
    max_model_tokens=st.sampled_from([64, 100, 200]),
    max_requests=st.sampled_from([1, 4, 8]),
    prefix_caching=st.booleans(),
    cuda_graphs=st.sampled_from(["off", "full", "piecewise", "full_decode_only", "full_and_piecewise"]),
    graph_sizes=st.just((1, 2, 4, 8, 16)),
)


@settings(max_examples=10)
@given(geometries, st.integers(0, 2**31))
def test_a_right_server_passes_with_every_condition_that_its_settings_call_for(geometry, seed):
    trace = check(geometry, seed=seed)
    verdict = judge_trace(trace)
    assert verdict.status == "pass", verdict.reason
    assert c.PREEMPTED in trace.coverage.required


class NeverPreempts(StandInServer):
    def reset(self, preempt):
        pass


def test_a_preemption_that_never_happened_is_no_pass():
    verdict = judge_trace(check(geometry_of(), NeverPreempts, preempt=True))
    assert (verdict.status, verdict.lacks) == ("inconclusive", "conditions")
    assert verdict.reason.endswith(f"never happened: {c.PREEMPTED}")
    assert judge_trace(check(geometry_of(), NeverPreempts, preempt=False)).status == "pass"


class SkipsOneGraph(StandInServer):
    def graph(self, tokens, width):
        return ("none", tokens) if 2 < tokens <= 4 else super().graph(tokens, width)


def test_a_captured_graph_that_never_ran_is_no_pass():
    trace = check(geometry_of(cuda_graphs="full_decode_only", graph_sizes=(1, 2, 4, 8)), SkipsOneGraph)
    assert judge_trace(trace).reason.endswith("never happened: graph of size 4")
    assert {c.PADDED, c.SHRINKING_IN_GRAPH, c.EAGER} < set(trace.coverage.required)


@pytest.mark.parametrize(
    "answers", [lambda steps: [], lambda steps: [None], lambda steps: [[]], lambda steps: [steps, []]]
)
def test_a_worker_that_reports_no_steps_gives_no_verdict(answers):
    class Silent(StandInServer):
        def take_steps(self):
            return answers(super().take_steps()[0])

    verdict = judge_trace(check(geometry_of(), Silent))
    assert (verdict.status, verdict.lacks) == ("inconclusive", "counters")


class HashForgetsThePrefix(StandInServer):
    def block_hash(self, parent, tokens):
        return hash(tuple(tokens))


def test_a_false_prefix_hit_is_a_regression_though_the_logits_are_right():
    trace = check(geometry_of(), HashForgetsThePrefix)
    assert (judge_trace(trace).status, trace.wrong_steps) == ("regression", 0)
    assert "no request had put there" in trace.false_hits[0]


class ForgetsABlock(StandInServer):
    def reset(self, preempt):
        super().reset(preempt)
        if preempt:
            self.free.popitem()


def test_a_block_that_is_never_freed_is_a_regression(monkeypatch):
    monkeypatch.setattr("harness.tracer.session.LEAK_RETRY_S", 0)
    verdict = judge_trace(check(geometry_of(), ForgetsABlock))
    assert (verdict.status, verdict.reason) == ("regression", "blocks were still held after every request had ended")


def test_a_huge_pool_is_filled_to_its_last_block_with_few_requests():
    trace = check(geometry_of(blocks=1_000_000))
    assert judge_trace(trace).status == "pass"
    assert all(trace.coverage.counts[each] for each in (c.HIGH_IDS, c.LAST_BLOCK, c.EVICTED, c.POOL_FILLED))
    assert trace.requests < 400
    assert "of the pool's 1,000,000 blocks" in trace.notes[0]


def test_no_answer_is_computed_twice():
    class Counting(Tracer):
        def exact(self, sequence, positions):
            asked.append((sequence[: positions[-1] + 1].tobytes(), positions.tobytes()))
            return super().exact(sequence, positions)

    asked = []
    oracle = Counting(SPEC)
    requests = sum(check(geometry_of(blocks=1_000_000), oracle=oracle).requests for _ in range(2))
    assert len(set(asked)) == len(asked) < requests * 0.7


def test_a_prefill_that_is_only_sampled_is_reported(monkeypatch):
    monkeypatch.setattr(choices, "MAX_ECHO_SCORES", 2000)
    assert "Of the longest prefill, 110 tokens, one position in 7 was checked." in check(geometry_of()).notes


def workers(tp=1, pp=1, dcp=1):
    ranks = []
    for rank in range(tp * pp):
        layers = (rank // tp,) if pp > 1 else (0, 1)
        ranks.append(geometry_of(16 // dcp, blocks=40, tp=tp, pp=pp, dcp=dcp, rank=rank, layer_indices=layers))
    return replace(ranks[0], peers=tuple(ranks[1:]))


def sharpen_second_head(scores, positions, age):
    scores[1] *= 2


def lose_odd_tokens(scores, positions, age):
    scores -= 1000 * (positions % 2)


@pytest.mark.parametrize(
    ("deployment", "mistake", "words"),
    [
        ({"tp": 2}, sharpen_second_head, "rank 1, layer 1, KV head 1"),
        ({"tp": 2, "pp": 2}, sharpen_second_head, "rank 3, layer 1"),
        ({"tp": 4}, sharpen_second_head, "ranks 2, 3, layer 1"),
        ({"tp": 2, "dcp": 2}, lose_odd_tokens, "rank 1, layer 1, KV heads 0, 1"),
    ],
)
def test_a_failure_names_its_rank(deployment, mistake, words):
    class SpansRanks(StandInServer):
        def __init__(self, *args):
            super().__init__(*args)
            self.block = 16

    spec = replace(SPEC, layers=SPEC.layers * 2)
    trace = check(workers(**deployment), SpansRanks, with_mistake(spec, 1, mistake), Tracer(spec))
    assert words in judge_trace(trace).reason
