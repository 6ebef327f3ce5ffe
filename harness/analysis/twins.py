"""Finds the cell of another run that has the same axes, whatever build made it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.core.cell import FEATURES, Cell

if TYPE_CHECKING:  # It imports scipy, which a refused config should not wait for.
    from harness.analysis.judged_run import JudgedCell

AXES = ("model", "platform", "dataset", "dtype", "kv_cache_dtype", "tp", "window", "window_layers")
KV_AXES = ("backend", "block_size", "block_policy", "padding", "layout", "allocator", *FEATURES, "flags", "pp", "dcp")
TIE_BREAKERS = ("args", "env", "chunk_tokens", "max_model_len", "pool_tokens", "python")


def same_axes(one: Cell, other: Cell) -> bool:
    """Tells whether two cells agree in every axis, on their prefill servers too."""
    for ours, theirs in ((one, other), (one.prefill or one, other.prefill or other)):
        if any(getattr(ours, axis) != getattr(theirs, axis) for axis in AXES + KV_AXES):
            return False
    return True


def is_reference(cell: "JudgedCell") -> bool:
    """Tells whether the cell was measured in full, without an alarm or an injected fault."""
    return cell.verdict.status in ("pass", "inconclusive") and not (cell.cell.faulty or cell.missing)


def find_earlier(cell: Cell, is_baseline: bool, others: Sequence["JudgedCell"]) -> "JudgedCell | None":
    """Returns the most similar cell with the same axes. One with an injected fault is the last resort."""
    alike = []
    for other in others:
        if other.is_baseline == is_baseline and not other.canary and same_axes(other.cell, cell):
            alike.append(other)

    def likeness(other: "JudgedCell") -> list[bool]:
        same_settings = [getattr(other.cell, name) == getattr(cell, name) for name in TIE_BREAKERS]
        return [not other.cell.faulty, *same_settings, other.cell.fault == cell.fault]

    return max(alike, key=likeness, default=None)
