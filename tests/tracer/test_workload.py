"""Holds the workload to its properties for any limits and seed, without a server."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.trace import TracerRequest
from harness.kinds.attention import AttentionLayer
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.plugin.pool import kept_ids
from harness.tracer import conditions as c
from harness.tracer.draws import Draws
from harness.tracer.limits import OPTIONS, Effort, Limits
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.workload import Workload

TRACER = Tracer(TracerSpec((AttentionLayer(1, 1, 8, 8),)))
seeds = st.integers(0, 2**31)


@st.composite
def limits(draw):
    max_tokens = draw(st.sampled_from([5, 8, 40, 64, 100, 384, 2048]))
    plain = Limits(
        max_tokens=max_tokens,
        max_requests=draw(st.sampled_from([1, 2, 16, 64])),
        block_tokens=draw(st.sampled_from([(), (1,), (16,), (48, 16), (544,)])),
        pool_tokens=draw(st.sampled_from([None, 2 * max_tokens])),
        window=draw(st.sampled_from([None, 32])),
        echoes=draw(st.booleans()),
        caches_prefixes=draw(st.booleans()),
        takes_salts=draw(st.booleans()),
        can_preempt=draw(st.booleans()),
        options=draw(st.sampled_from([(), OPTIONS, ("temperature", "n")])),
    )
    if draw(st.booleans()):
        return plain
    pair = draw(st.booleans())
    return replace(
        plain,
        is_ours=True,
        follows_cues=not pair,
        can_pause=not pair,
        can_sleep=draw(st.booleans()),
        takes_salts=True,
        chunk_tokens=draw(st.sampled_from([16, 256])),
        draft_tokens=draw(st.sampled_from([0, 0, 0, 0, 1])),
        adapters=draw(st.booleans()),
        connector=c.NIXL if pair else draw(st.sampled_from([None, "OffloadingConnector"])),
        pair=pair,
        can_lose_loads=pair,
        cascade=draw(st.booleans()),
        graphs=draw(st.sampled_from(["off", "full_decode_only", "full_and_piecewise"])),
        graph_sizes=(1, 2, 4, 8, 16),
    )


def rounds_of(limits, seed):
    """Draws a whole check in which no condition ever occurs, and every answer is zeros."""
    draws = Draws(seed, limits, Effort().scaled(0.3), TRACER)
    workload = Workload(draws)
    rounds = []
    for part in (
        workload.fixed_rounds(lambda: False),
        workload.drawn_rounds(lambda: c.all_pairs(limits)),
        workload.closing_rounds(),
        workload.repeated_rounds(lambda: c.required(limits)),
    ):
        for drawn in part:
            rounds.append(drawn)
            draws.remember(drawn.requests, [(0,) * request.max_tokens for request in drawn.requests])
    return rounds


@settings(max_examples=60)
@given(limits(), seeds)
def test_every_round_is_one_that_the_server_takes(limits, seed):
    for drawn in rounds_of(limits, seed):
        assert drawn.requests
        assert limits.can_preempt or not drawn.preempt_after
        assert limits.is_ours or not (drawn.together or drawn.reset_before or drawn.calls or drawn.exhaust_after)
        for request in drawn.requests:
            assert request.prompt and request.max_tokens > 0
            assert len(request.prompt) + request.max_tokens <= limits.max_tokens
            assert min(request.prompt) >= 0 and max(request.prompt) < VOCABULARY_SIZE
            assert request.options.changed().keys() <= set(limits.options)
            assert request.options.has_top_logprobs or not request.echo
            assert not (request.cancel_after and request.options.changed().keys() & {"stop", "stream", "n"})
            assert limits.echoes or not request.echo
            assert limits.takes_salts or not request.salt
            assert limits.adapters or not request.adapter
            assert limits.pair or request.transit == "deliver"
            assert not (request.echo and drawn.preempt_after), "a preemption may discard a prompt's logprobs"
            assert not (request.echo and request.transit != "deliver"), "an echoed prompt is not transferred"
            assert not (drawn.together and request.after_tokens), "it would wait for a paused lead"


@settings(max_examples=10)
@given(limits(), seeds)
def test_the_seed_decides_the_workload(limits, seed):
    assert rounds_of(limits, seed) == rounds_of(limits, seed) != rounds_of(limits, seed + 1)


def test_a_pair_is_asked_for_prompt_logprobs_only_once():
    pair = Limits(2048, block_tokens=(16,), chunk_tokens=256, is_ours=True, connector=c.NIXL, pair=True)
    assert sum(request.echo for drawn in rounds_of(pair, 0) for request in drawn.requests) == 1


def test_remembered_prefixes_are_bounded_and_outlast_a_pool_fill():
    prefixes = CachedPrefixes(max_tokens=2048)
    oldest = TracerRequest(tuple(range(64)), 1)
    prefixes.add(oldest, (), 0)
    for number in range(5000):
        prefixes.add(TracerRequest((7,) * 2000, 1, salt=str(number)), (), 0)
        prefixes.forget_oldest()
    assert len(prefixes.by_start) < 2000
    assert prefixes.explain(prefixes.add(oldest, (), 48))
    assert not prefixes.explain(prefixes.add(replace(oldest, salt="other"), (), 48))


def test_two_requests_with_the_same_false_hit_do_not_explain_each_other():
    prefixes = CachedPrefixes(max_tokens=2048)
    twins = [prefixes.add(TracerRequest(tuple(range(64)), 1), (), 32) for _ in range(2)]
    assert not any(map(prefixes.explain, twins))


@settings(max_examples=50)
@given(st.integers(2, 3_000_000), st.integers(64, 9000))
def test_a_narrowed_pool_is_small_and_reaches_across_every_power_of_two(blocks, wanted):
    ids = kept_ids(blocks, wanted)
    kept = set(ids)
    assert len(kept) == len(ids) <= 3 * wanted + 200
    assert len(ids) >= min(wanted // 2, blocks - 1)
    assert (min(ids), max(ids), ids[-1]) == (1, blocks - 1, blocks - 1)
    for bits in range(wanted.bit_length(), (blocks - 2).bit_length()):
        assert {2**bits - 1, 2**bits, 2**bits + 1} <= kept
