"""Derives page bytes, capacity, kernel blocks and strides.

A layout names five axes from outermost to innermost: Layer, Block, Head, slot (N) and a slot's
Content. Cache groups overlay one another, since a block belongs to one group at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

LAYOUTS = ("LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC")
PADDINGS = ("none", "align", "double")
ALIGN_BYTES = 4096
STRIDE_ALIGNMENT_BYTES = 16
REFUSAL_MARK = "refused by design: "


class Unsupported(Exception):
    """Refuses a combination by design. The harness finds the mark in the server's log."""

    def __init__(self, reason: str) -> None:
        super().__init__(REFUSAL_MARK + reason.removeprefix(REFUSAL_MARK))


@dataclass(frozen=True)
class Page:
    """Describes one block's bytes in one layer. A slot is a token's key and value for one head, or a whole state."""

    heads: int
    slots: int
    slot_bytes: int
    padded_bytes: int | None = None
    kernel_blocks: int = 1
    interleave: bool = False  # Under a block-outermost layout, layers may take turns by kernel block.
    spread_padding: bool = False  # Each kernel block is followed by its share of the padding.

    def __post_init__(self) -> None:
        if min(self.heads, self.slots, self.slot_bytes, self.kernel_blocks) < 1:
            raise ValueError(f"a page needs positive dimensions: {self}")
        if self.allocated_bytes < self.content_bytes:
            raise ValueError(f"{self.content_bytes} bytes cannot be padded to {self.padded_bytes}")
        if self.slots % self.kernel_blocks:
            raise Unsupported(f"{self.slots} slots do not split into {self.kernel_blocks} kernel blocks")
        if not self.padded or self.kernel_blocks == 1:
            return
        way_out = f"Use padding=none or block_size={self.slots // self.kernel_blocks}"
        if not self.spread_padding:
            raise Unsupported(
                f"a padded page cannot be split into {self.kernel_blocks} kernel blocks: the padding follows "
                f"only the last of them, so no single stride reaches them all. {way_out}"
            )
        if self.allocated_bytes % (self.kernel_blocks * STRIDE_ALIGNMENT_BYTES):
            raise Unsupported(
                f"a page padded to {self.allocated_bytes} bytes does not divide into {self.kernel_blocks} "
                f"aligned kernel blocks. {way_out}"
            )

    @property
    def content_bytes(self) -> int:
        return self.heads * self.slots * self.slot_bytes

    @property
    def allocated_bytes(self) -> int:
        return self.content_bytes if self.padded_bytes is None else self.padded_bytes

    @property
    def padded(self) -> bool:
        return self.allocated_bytes > self.content_bytes


@dataclass(frozen=True)
class Stack:
    """Holds the layers of one cache group whose pages have the same shape."""

    layers: tuple[str, ...]
    page: Page


@dataclass(frozen=True)
class LayerView:
    """Says where a layer lies in the buffer. The axes are kernel block, head, slot and byte."""

    offset_bytes: int
    shape: tuple[int, int, int, int]
    strides_bytes: tuple[int, int, int, int]


@dataclass(frozen=True)
class Pool:
    blocks: int
    block_bytes: int
    views: dict[str, LayerView]

    @property
    def total_bytes(self) -> int:
        return self.blocks * self.block_bytes


def padded_bytes(page_bytes: int, padding: str) -> int:
    """Returns a page's size under a padding mode. `align` takes the next boundary, so an aligned page grows too."""
    sizes = (page_bytes, (page_bytes // ALIGN_BYTES + 1) * ALIGN_BYTES, 2 * page_bytes)
    return dict(zip(PADDINGS, sizes, strict=True))[padding]


def derive(groups: Sequence[Sequence[Stack]], layout: str, budget_bytes: int) -> Pool:
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout}; valid: {', '.join(LAYOUTS)}")
    block_bytes = max(sum(len(s.layers) * s.page.allocated_bytes for s in group) for group in groups)
    blocks = budget_bytes // block_bytes
    if blocks < 1:
        raise ValueError(f"a budget of {budget_bytes} bytes holds no block of {block_bytes} bytes")
    views = {}
    for group in groups:
        start_bytes = 0
        for stack in group:
            page = stack.page
            sizes = {
                "L": len(stack.layers),
                "B": blocks * page.kernel_blocks,
                "H": page.heads,
                "N": page.slots // page.kernel_blocks,
                "C": page.slot_bytes,
            }
            strides = _strides_bytes(page, sizes, layout, block_bytes)
            for index, layer in enumerate(stack.layers):
                views[layer] = LayerView(
                    offset_bytes=start_bytes + index * strides["L"],
                    shape=(sizes["B"], sizes["H"], sizes["N"], sizes["C"]),
                    strides_bytes=(strides["B"], strides["H"], strides["N"], strides["C"]),
                )
            stack_bytes = sizes["L"] * page.allocated_bytes
            start_bytes += stack_bytes // page.kernel_blocks if layout[0] == "B" else stack_bytes * blocks
    return Pool(blocks, block_bytes, views)


def _strides_bytes(page: Page, sizes: dict[str, int], layout: str, block_bytes: int) -> dict[str, int]:
    page_axis = max(layout.index("L"), layout.index("B"))
    scattered = page.heads > 1 and layout.index("H") < page_axis
    if page.padded and scattered:
        raise Unsupported(f"layout {layout} scatters a page's heads, so a page has no end to pad")
    interleaved = layout[0] == "B" and block_bytes != page.allocated_bytes
    if page.interleave and block_bytes % (page.kernel_blocks * STRIDE_ALIGNMENT_BYTES) == 0:
        interleaved = False
    if page.kernel_blocks > 1 and (scattered or interleaved):
        raise Unsupported(
            f"layout {layout} does not keep a layer's pages whole and back to back, so they cannot be split "
            "into kernel blocks. Use layout=LBHNC, or a block size that the kernel takes whole"
        )
    strides, step = {}, 1
    for position, axis in reversed(list(enumerate(layout))):
        if position == page_axis and page.padded:
            step = page.allocated_bytes // page.kernel_blocks
        if position == 0 and axis == "B":
            step = block_bytes // page.kernel_blocks
        strides[axis] = step
        step *= sizes[axis]
    return strides
