"""Pairs cells with those of another run that have the same axes, whatever build made them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.core.cell import FEATURES, Cell
from harness.core.evidence import QuestionSet
from harness.util.errors import UsageError
from harness.verdict.protocol import protocol_differences

if TYPE_CHECKING:  # It imports scipy, which a refused config should not wait for.
    from harness.analysis.judged_run import JudgedCell

AXES = ("model", "platform", "dataset", "dtype", "kv_cache_dtype", "tp", "window", "window_layers")
KV_AXES = ("backend", "block_size", "block_policy", "padding", "layout", "allocator", *FEATURES, "flags")
TIE_BREAKERS = ("args", "env", "chunk_tokens", "max_model_len", "pool_tokens", "python")


def same_axes(one: Cell, other: Cell) -> bool:
    return all(getattr(one, axis) == getattr(other, axis) for axis in AXES + KV_AXES)


def require_same_protocol(earlier: "JudgedCell", exam: QuestionSet) -> None:
    if differences := protocol_differences(earlier.exam, exam):
        raise UsageError(
            f"the answers in {earlier.directory.parents[1]} cannot be paired with the new ones, "
            f"since the two runs differ in {', '.join(differences)}"
        )


def is_reference(cell: "JudgedCell") -> bool:
    """One that was broken, injected or unmeasured is not."""
    return cell.verdict.status in ("pass", "inconclusive") and not cell.cell.faulty


def find_earlier(cell: Cell, is_baseline: bool, others: Sequence["JudgedCell"]) -> "JudgedCell | None":
    """The most similar with the same axes, whatever became of it. One with an injected fault is the last resort."""
    alike = [
        other
        for other in others
        if other.is_baseline == is_baseline and same_axes(other.cell, cell) and not other.canary
    ]

    def likeness(other: "JudgedCell") -> list[bool]:
        same_settings = [getattr(other.cell, setting) == getattr(cell, setting) for setting in TIE_BREAKERS]
        return [not other.cell.faulty, *same_settings, other.cell.fault == cell.fault]

    return max(alike, key=likeness, default=None)


def find_twin(cell: Cell, is_baseline: bool, others: Sequence["JudgedCell"]) -> "JudgedCell | None":
    """As `find_earlier`, if that can be a reference."""
    earlier = find_earlier(cell, is_baseline, others)
    return earlier if earlier and is_reference(earlier) else None
