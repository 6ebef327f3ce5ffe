"""Pairs cells with those of another run that have the same axes, whatever build made them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.core.cell import Cell
from harness.core.evidence import QuestionSet
from harness.util.errors import UsageError
from harness.verdict.protocol import protocol_differences

if TYPE_CHECKING:  # It imports scipy, which a refused config should not wait for.
    from harness.analysis.judged_run import JudgedCell

AXES = ("model", "platform", "dataset", "dtype", "kv_cache_dtype", "tp", "window", "window_layers")
KV_AXES = ("backend", "block_size", "block_policy", "padding", "layout", "allocator", "runner")
TIE_BREAKERS = ("args", "env", "chunk_tokens", "max_model_len", "pool_tokens", "python")


def same_axes(one: Cell, other: Cell) -> bool:
    return all(getattr(one, axis) == getattr(other, axis) for axis in AXES + KV_AXES)


def comparable_twin(
    cell: Cell, is_baseline: bool, exam: QuestionSet, others: Sequence["JudgedCell"]
) -> "JudgedCell | None":
    """As `find_twin`, but a twin that was asked in another way is refused."""
    twin = find_twin(cell, is_baseline, others)
    if twin and (differences := protocol_differences(twin.exam, exam)):
        raise UsageError(
            f"the answers in {twin.directory.parents[1]} cannot be paired with the new ones, "
            f"since the two runs differ in {', '.join(differences)}"
        )
    return twin


def find_twin(cell: Cell, is_baseline: bool, others: Sequence["JudgedCell"]) -> "JudgedCell | None":
    """A cell that was broken, injected or unmeasured in the other run is no reference."""
    alike = [
        other
        for other in others
        if other.is_baseline == is_baseline and same_axes(other.cell, cell) and not other.cell.faulty
    ]

    def likeness(other: "JudgedCell") -> list[bool]:
        return [getattr(other.cell, setting) == getattr(cell, setting) for setting in TIE_BREAKERS]

    twin = max(alike, key=likeness, default=None)
    return twin if twin and twin.verdict.status in ("pass", "inconclusive") else None
