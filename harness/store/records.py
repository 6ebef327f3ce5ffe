"""The records that index a stored run. Bump FORMAT, and add a migration and a fixture, to change their meaning."""

from dataclasses import dataclass

from harness.cell import Cell
from harness.verdict.records import Rules

FORMAT = 1


@dataclass(frozen=True)
class Twin:
    """The cell with the same axes in the `against` run. A copy of it lies among the references."""

    id: str
    passed: bool
    same_hardware: bool


@dataclass(frozen=True)
class Entry:
    """`baseline_id` is None for a baseline, which alone has `floor_id` and `transformers_id`."""

    id: str
    cell: Cell
    exam_id: str
    overrides: tuple[str, ...] = ()
    baseline_id: str | None = None
    floor_id: str | None = None
    transformers_id: str | None = None
    twin: Twin | None = None


@dataclass(frozen=True)
class Manifest:
    name: str
    started_at: str
    hardware: str
    command: str
    rules: Rules
    entries: tuple[Entry, ...]
    against: str | None = None
    notes: tuple[str, ...] = ()
    reports_dir: str = "reports"
    format: int = FORMAT
