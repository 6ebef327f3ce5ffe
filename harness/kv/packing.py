"""Decides which layers share a block of the pool, and what a sequence then holds.

A block belongs to one group of layers at a time. A sequence takes blocks for every group: one for a group
of SSM states, one per `block_tokens` for a group of attention layers.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

Lengths = Sequence[range]  # A mix of sequence lengths, in which every member counts once.


@dataclass(frozen=True)
class LayerShare:
    """Describes one layer's share of a block. An SSM layer has no `block_tokens`."""

    page_bytes: int
    block_tokens: int | None = None
    window_tokens: int | None = None
    chunk_tokens: int | None = None

    @property
    def kind(self) -> tuple[int | None, ...]:
        """Layers can share a block only if they take it and give it back at the same moments."""
        return self.block_tokens, self.window_tokens, self.chunk_tokens

    def blocks_summed(self, lengths: range) -> int:
        """Adds up the blocks that are held at each length."""
        if self.block_tokens is None:
            return len(lengths)
        taken = _quotients_summed(lengths, self.block_tokens - 1, self.block_tokens)
        if self.chunk_tokens:
            if self.chunk_tokens % self.block_tokens:
                raise ValueError(
                    f"a block of {self.block_tokens} tokens does not divide a chunk of {self.chunk_tokens}"
                )
            return taken - _quotients_summed(lengths, -1, self.chunk_tokens) * (self.chunk_tokens // self.block_tokens)
        if self.window_tokens is None:
            return taken
        return taken - _quotients_summed(lengths, -self.window_tokens, self.block_tokens)


def _quotients_summed(numbers: range, shift: int, divisor: int) -> int:
    """Sums max(0, n + shift) // divisor, without visiting each n."""

    def below(stop: int) -> int:
        whole, rest = divmod(max(0, stop + shift), divisor)
        return divisor * whole * (whole - 1) // 2 + whole * rest

    return below(numbers.stop) - below(numbers.start)


def mean_blocks(layer: LayerShare, lengths: Lengths) -> Fraction:
    return Fraction(sum(map(layer.blocks_summed, lengths)), sum(map(len, lengths)))


def group_bytes(layers: Sequence[LayerShare], group: Iterable[int]) -> int:
    return sum(layers[index].page_bytes for index in group)


def by_kind(layers: Sequence[LayerShare]) -> list[list[int]]:
    kinds = defaultdict(list)
    for index, layer in enumerate(layers):
        kinds[layer.kind].append(index)
    return list(kinds.values())


def anchor(layers: Sequence[LayerShare]) -> list[int]:
    """Returns the attention layers that reach back furthest. Their pages, side by side, make up a block."""
    kinds = [kind for kind in by_kind(layers) if layers[kind[0]].block_tokens]
    return max(kinds, key=lambda kind: layers[kind[0]].window_tokens or float("inf"), default=[])


def pack(layers: Sequence[LayerShare]) -> list[list[int]]:
    """Groups the layers' indices. The anchor stays whole, and every other kind is cut to fit the same block."""
    block_bytes = max(group_bytes(layers, anchor(layers)), *(layer.page_bytes for layer in layers))
    groups: list[list[int]] = []
    for kind in by_kind(layers):
        bins: list[list[int]] = []
        for index in sorted(kind, key=lambda index: -layers[index].page_bytes):
            fitting = next((b for b in bins if group_bytes(layers, [*b, index]) <= block_bytes), None)
            if fitting is None:
                bins.append([index])
            else:
                fitting.append(index)
        groups += map(sorted, bins)
    return groups


def split_evenly(kinds: Sequence[list[int]]) -> list[list[int]]:
    """Groups pages of one size as vLLM does, with as many layers as the rarest kind has, or nearly."""
    fewest, most = min(map(len, kinds)), max(map(len, kinds))
    width = most if 2 * most < 3 * fewest else fewest
    groups = []
    for kind in kinds:
        count = -(-len(kind) // width)
        groups += [kind[first::count] for first in range(count)]
    return groups
