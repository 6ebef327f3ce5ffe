"""Chooses block sizes for models that mix attention and SSM layers."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from math import gcd, lcm

from harness.kv.geometry import STRIDE_ALIGNMENT_BYTES
from harness.kv.packing import LayerShare, Lengths, anchor, by_kind, group_bytes, mean_blocks, pack, split_evenly

POLICIES = ("stock", "aggregate", "least-waste", "manual")
ALIGNMENT_BYTES = STRIDE_ALIGNMENT_BYTES
KERNEL_BLOCK_TOKENS = 16
TYPICAL_MAX_TOKENS = 8192


@dataclass(frozen=True)
class AttentionSize:
    """With `chunk_tokens` a layer keeps the current chunk only. A compressed one has `token_bytes` for each entry."""

    token_bytes: int
    window_tokens: int | None = None
    chunk_tokens: int | None = None
    entry_tokens: int = 1

    def needed_bytes(self, lengths: Lengths) -> Fraction:
        tokens = mean_blocks(LayerShare(1, 1, self.window_tokens, self.chunk_tokens), lengths)
        return self.token_bytes * tokens / self.entry_tokens


@dataclass(frozen=True)
class CacheShape:
    """Describes what one device caches: per attention layer a token's keys and values, per SSM layer a state."""

    attention: tuple[AttentionSize, ...]
    states_bytes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        sizes = [*self.states_bytes, *(layer.token_bytes for layer in self.attention)]
        windows = [layer.window_tokens for layer in self.attention if layer.window_tokens is not None]
        if not sizes or min(sizes + windows) < 1:
            raise ValueError("a cache needs at least one layer, and positive sizes")

    def needed_bytes(self, lengths: Lengths) -> Fraction:
        """Returns what a sequence would hold, on average, if nothing were rounded up."""
        paged = sum(layers * layer.needed_bytes(lengths) for layer, layers in Counter(self.attention).items())
        return paged + Fraction(sum(self.states_bytes))


@dataclass(frozen=True)
class Plan:
    """`layers` lists attention first. In a `packed` plan a state may span several layers' pages.

    `stated_block_bytes` is vLLM's own figure, where the plan came from vLLM: it may be more than the widest group.
    """

    shape: CacheShape
    block_tokens: int
    layers: tuple[LayerShare, ...]
    groups: list[list[int]]
    packed: bool = False
    reason: str = ""
    stated_block_bytes: int | None = None

    @property
    def block_bytes(self) -> int:
        return self.stated_block_bytes or max(group_bytes(self.layers, group) for group in self.groups)

    @property
    def state_blocks(self) -> int:
        return sum(self.layers[group[0]].block_tokens is None for group in self.groups)

    @property
    def state_padding_bytes(self) -> int:
        return self.state_blocks * self.block_bytes - sum(self.shape.states_bytes)

    def blocks(self, lengths: Lengths) -> Fraction:
        return sum((mean_blocks(self.layers[group[0]], lengths) for group in self.groups), Fraction())

    def waste_bytes(self, lengths: Lengths) -> Fraction:
        return self.blocks(lengths) * self.block_bytes - self.shape.needed_bytes(lengths)

    def sequences(self, budget_bytes: int, lengths: Lengths) -> int:
        """vLLM keeps one block of the pool as a placeholder."""
        return max(0, budget_bytes // self.block_bytes - 1) // self.blocks(lengths)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def typical_lengths(max_model_tokens: int) -> Lengths:
    return (range(1, min(max_model_tokens, TYPICAL_MAX_TOKENS) + 1),)


def parse_lengths(text: str) -> Lengths:
    """`100,500-2000` is the length 100 and every length from 500 to 2000."""
    lengths = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        if len(ends) > 2 or not all(end.isdecimal() for end in ends) or not 0 < int(ends[0]) <= int(ends[-1]) < 2**31:
            raise ValueError(f"'{part}' is neither a length in tokens nor a range such as 1-8192")
        lengths.append(range(int(ends[0]), int(ends[-1]) + 1))
    return tuple(lengths)


def stock(shape: CacheShape, kernel_block_tokens: int = KERNEL_BLOCK_TOKENS) -> Plan:
    """Follows vLLM's rule: it grows the block until one layer's page holds a state, and gives all pages that size."""
    token_bytes = max((layer.token_bytes for layer in shape.attention), default=0)
    state_bytes = max(shape.states_bytes, default=1)
    block_tokens = kernel_block_tokens
    if token_bytes:
        block_tokens = round_up(-(-state_bytes // token_bytes), kernel_block_tokens)
    layers = _layers(shape, block_tokens, state_alignment_bytes=1)
    if not shape.states_bytes and len(by_kind(layers)) == 1:
        return Plan(shape, block_tokens, layers, by_kind(layers))
    page_bytes = max(layer.page_bytes for layer in layers)
    alike = defaultdict(list)
    for index, layer in enumerate(layers):
        alike[layer].append(index)
    widened = tuple(_widened(layer, page_bytes) for layer in layers)
    return Plan(shape, block_tokens, widened, split_evenly(list(alike.values())))


def _widened(layer: LayerShare, page_bytes: int) -> LayerShare:
    """A narrower attention layer takes more tokens per block if they fill the page exactly."""
    if layer.block_tokens and page_bytes % layer.page_bytes == 0:
        return LayerShare(page_bytes, layer.block_tokens * page_bytes // layer.page_bytes, layer.window_tokens)
    return replace(layer, page_bytes=page_bytes)


def _layers(
    shape: CacheShape, block_tokens: int, state_alignment_bytes: int = ALIGNMENT_BYTES
) -> tuple[LayerShare, ...]:
    attention = [LayerShare(a.token_bytes * block_tokens, block_tokens, a.window_tokens) for a in shape.attention]
    return (*attention, *(LayerShare(round_up(size, state_alignment_bytes)) for size in shape.states_bytes))


def _packed(shape: CacheShape, block_tokens: int) -> Plan:
    layers = _layers(shape, block_tokens)
    if group_bytes(layers, anchor(layers)) < max(shape.states_bytes):
        # A state now sets the block's width, which has to divide evenly among its kernel blocks.
        layers = _layers(shape, block_tokens, lcm(ALIGNMENT_BYTES, block_tokens))
    return Plan(shape, block_tokens, layers, pack(layers), packed=True)


def _step_tokens(shape: CacheShape, kernel_block_tokens: int) -> int:
    """Returns the smallest run of kernel blocks that leaves every layer's page aligned."""
    token_bytes = gcd(ALIGNMENT_BYTES, *(layer.token_bytes for layer in shape.attention))
    return lcm(kernel_block_tokens, ALIGNMENT_BYTES // token_bytes)


def obstacle_of(shape: CacheShape) -> str:
    if not shape.states_bytes:
        return "the model has no SSM state, so its block size stays as it is"
    return "" if shape.attention else "the model has no attention layer, so no block holds tokens"


def calculate_optimal_block_size(shape: CacheShape, kernel_block_tokens: int = KERNEL_BLOCK_TOKENS) -> int:
    """Returns the smallest aligned multiple of the kernel's block that holds a state over all attention layers.

    Layers with a shorter window than others give their blocks back earlier, and so do not count.
    """
    if obstacle_of(shape):
        return kernel_block_tokens
    one_token = _layers(shape, 1)
    token_bytes = group_bytes(one_token, anchor(one_token))
    return round_up(-(-max(shape.states_bytes) // token_bytes), _step_tokens(shape, kernel_block_tokens))


def aggregate(shape: CacheShape, kernel_block_tokens: int = KERNEL_BLOCK_TOKENS) -> Plan:
    fallback = stock(shape, kernel_block_tokens)
    if obstacle := obstacle_of(shape):
        return replace(fallback, reason=obstacle)
    block_tokens = calculate_optimal_block_size(shape, kernel_block_tokens)
    if block_tokens < fallback.block_tokens:
        return _packed(shape, block_tokens)
    if fallback.block_tokens == kernel_block_tokens:
        return replace(fallback, reason="a state already fits one page of the smallest block")
    if len(anchor(_layers(shape, 1))) == 1:
        return replace(fallback, reason="a state has only one attention layer's page to span")
    return replace(fallback, reason="all attention layers together need no smaller block than one alone")


def least_waste(shape: CacheShape, lengths: Lengths, kernel_block_tokens: int = KERNEL_BLOCK_TOKENS) -> Plan:
    """Finds the block that wastes least on unfilled pages and state padding together. Stock wins a tie.

    It may be below the aggregate size: pages that nearly fill a state's width can cost less than padding each state.
    """
    reason = obstacle_of(shape)
    best = replace(stock(shape, kernel_block_tokens), reason=reason or "no other block size wastes less")
    if reason:
        return best
    least_bytes = best.waste_bytes(lengths)
    step_tokens = _step_tokens(shape, kernel_block_tokens)
    for block_tokens in count(step_tokens, step_tokens):
        plan = _packed(shape, block_tokens)
        # The states take at least one block, so from here on their padding alone loses.
        if group_bytes(plan.layers, anchor(plan.layers)) - sum(shape.states_bytes) >= least_bytes:
            break
        if (waste_bytes := plan.waste_bytes(lengths)) < least_bytes:
            best, least_bytes = plan, waste_bytes
    return best


def manual(shape: CacheShape, block_tokens: int, kernel_block_tokens: int = KERNEL_BLOCK_TOKENS) -> Plan:
    step_tokens = _step_tokens(shape, kernel_block_tokens)
    if block_tokens < 1 or block_tokens % step_tokens:
        raise ValueError(f"block size {block_tokens} is not a positive multiple of {step_tokens} tokens")
    if obstacle_of(shape):
        return stock(shape, block_tokens)
    plan = _packed(shape, block_tokens)
    if block_tokens < calculate_optimal_block_size(shape, kernel_block_tokens):
        return replace(plan, reason="a state is larger than these pages together, so they leave every block part empty")
    return plan
