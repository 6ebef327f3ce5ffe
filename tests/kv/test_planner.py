from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kv import planner
from harness.kv.geometry import Page, Stack, Unsupported, derive
from harness.kv.packing import LayerShare
from harness.kv.planner import AttentionSize, CacheShape, calculate_optimal_block_size

windows = st.sampled_from([None, None, 24, 100])
attention = st.lists(st.builds(AttentionSize, st.integers(1, 300), windows), min_size=1, max_size=6).map(tuple)
states = st.lists(st.integers(1, 20_000), min_size=1, max_size=6).map(tuple)
hybrids = st.builds(CacheShape, attention, states)
kernels = st.sampled_from([1, 6, 16, 64])
spans = st.builds(lambda first, count: range(first, first + count), st.integers(1, 600), st.integers(1, 40))
mixes = st.lists(spans, min_size=1, max_size=3)
quick = settings(deadline=None, max_examples=60)


def is_workable(shape, block_tokens, kernel_tokens):
    reach = max(layer.window_tokens or 10**9 for layer in shape.attention)
    lasting = [layer for layer in shape.attention if (layer.window_tokens or 10**9) == reach]
    return (
        block_tokens % kernel_tokens == 0
        and all(block_tokens * layer.token_bytes % 16 == 0 for layer in shape.attention)
        and block_tokens * sum(layer.token_bytes for layer in lasting) >= max(shape.states_bytes)
    )


@quick
@given(hybrids, kernels)
def test_the_optimal_block_is_workable_and_no_smaller_one_is(shape, kernel_tokens):
    optimal = calculate_optimal_block_size(shape, kernel_tokens)
    assert is_workable(shape, optimal, kernel_tokens)
    assert not any(is_workable(shape, smaller, kernel_tokens) for smaller in range(1, optimal))


@quick
@given(hybrids, mixes)
def test_least_waste_is_beaten_by_no_policy_and_no_manual_size(shape, lengths):
    sizes = range(16, 1200, 16)
    rivals = [planner.stock(shape), planner.aggregate(shape), *(planner.manual(shape, size) for size in sizes)]
    best = planner.least_waste(shape, lengths)
    assert 0 <= best.waste_bytes(lengths) <= min(rival.waste_bytes(lengths) for rival in rivals)
    assert best.packed or best.reason


@quick
@given(hybrids, mixes, st.sampled_from([16, 48, 160]))
def test_waste_is_what_counting_token_by_token_gives(shape, lengths, block_tokens):
    plan = planner.manual(shape, block_tokens)

    def kept(length, window_tokens):
        return range(length)[-(window_tokens or length) :]

    def waste_bytes(length):
        firsts = [plan.layers[group[0]] for group in plan.groups]
        blocks = sum(
            len({token // block_tokens for token in kept(length, layer.window_tokens)}) if layer.block_tokens else 1
            for layer in firsts
        )
        paged = sum(len(kept(length, layer.window_tokens)) * layer.token_bytes for layer in shape.attention)
        return blocks * plan.block_bytes - paged - sum(shape.states_bytes)

    counted = [waste_bytes(length) for span in lengths for length in span]
    assert plan.waste_bytes(lengths) == Fraction(sum(counted), len(counted))


@quick
@given(hybrids, st.sampled_from([16, 48, 160]), st.booleans())
def test_a_group_stays_inside_its_block_with_aligned_pages_that_never_overlap(shape, block_tokens, split):
    plan = planner.manual(shape, block_tokens)
    assert sorted(index for group in plan.groups for index in group) == list(range(len(plan.layers)))

    def stack(index):
        layer = plan.layers[index]
        slots, pieces = (block_tokens, block_tokens // 16 if split else 1) if layer.block_tokens else (1, 1)
        return Stack((str(index),), Page(1, slots, layer.page_bytes // slots, None, pieces, interleave=True))

    groups = [[stack(index) for index in group] for group in plan.groups]
    if split and plan.block_bytes % block_tokens:
        with pytest.raises(Unsupported):
            derive(groups, "BLHNC", 3 * plan.block_bytes)
        return
    pool = derive(groups, "BLHNC", 3 * plan.block_bytes)
    assert (pool.blocks, pool.block_bytes) == (3, plan.block_bytes)
    for group in plan.groups:
        assert len({plan.layers[index].kind for index in group}) == 1
        pieces = []
        for view in (pool.views[str(index)] for index in group):
            per_block = view.shape[0] // 3
            for piece in range(per_block, 2 * per_block):
                start = view.offset_bytes + piece * view.strides_bytes[0]
                pieces.append((start, start + view.shape[2] * view.shape[3]))
        assert all(start % 16 == 0 for start, _ in pieces)
        assert all(plan.block_bytes <= start < end <= 2 * plan.block_bytes for start, end in pieces)
        assert all(first[1] <= second[0] for first, second in combinations(sorted(pieces), 2))


@quick
@given(attention, kernels)
def test_a_uniform_model_keeps_its_block_size(layers, kernel_tokens):
    shape = CacheShape(layers)
    assert calculate_optimal_block_size(shape, kernel_tokens) == kernel_tokens
    for plan in (planner.aggregate(shape, kernel_tokens), planner.least_waste(shape, [range(1, 99)], kernel_tokens)):
        assert (plan.block_tokens, plan.packed) == (kernel_tokens, False)
        assert "no SSM state" in plan.reason


@pytest.mark.parametrize(
    ("layers", "state_bytes", "reason"),
    [
        ((), 4096, "no attention layer"),
        ((AttentionSize(64),), 64_000, "only one attention layer"),
        ((AttentionSize(64), AttentionSize(64, 128), AttentionSize(64, 128)), 64_000, "only one attention layer"),
        ((AttentionSize(64),) * 4, 1000, "already fits one page"),
        ((AttentionSize(64), AttentionSize(1)), 2000, "no smaller block"),
    ],
)
def test_aggregate_falls_back_to_vllm_and_says_why(layers, state_bytes, reason):
    shape = CacheShape(layers, (state_bytes,) * 3)
    plan, stock = planner.aggregate(shape), planner.stock(shape)
    assert (plan.block_tokens, plan.groups, plan.packed) == (stock.block_tokens, stock.groups, False)
    assert reason in plan.reason


def test_capacity_leaves_out_the_placeholder_block():
    plan = planner.manual(CacheShape((AttentionSize(64),) * 2, (2048,)), 16)
    two_blocks_and_a_state = [range(17, 18)]
    assert [plan.sequences(blocks * 2048, two_blocks_and_a_state) for blocks in (0, 6, 7)] == [0, 1, 2]


@pytest.mark.parametrize("text", ["", "0", "9-3", "1-2-3", "1k", "-5", "1,,2"])
def test_bad_lengths_are_refused(text):
    with pytest.raises(ValueError, match="neither a length"):
        planner.parse_lengths(text)


@quick
@given(spans, st.sampled_from([1, 4, 16]), st.sampled_from([16, 48]))
def test_a_chunked_layer_holds_the_blocks_of_its_last_chunk(lengths, block_tokens, chunk_tokens):
    def blocks(length):
        last_chunk = (length - 1) // chunk_tokens
        return len({token // block_tokens for token in range(length) if token // chunk_tokens == last_chunk})

    layer = LayerShare(1, block_tokens, chunk_tokens=chunk_tokens)
    assert layer.blocks_summed(lengths) == sum(map(blocks, lengths))
