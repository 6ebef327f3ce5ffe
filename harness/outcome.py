"""A judged sweep: all that a report is made from."""

from dataclasses import dataclass
from pathlib import Path

from harness.cell import Cell, Result
from harness.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.evidence import Exam
from harness.verdict.records import Rules, Verdict


@dataclass(frozen=True)
class JudgedCell:
    """`baseline_id` is None for a baseline. `overrides` are those of `kvharness sweep` that rerun this cell."""

    id: str
    cell: Cell
    baseline_id: str | None
    overrides: tuple[str, ...]
    directory: Path
    exam: Exam
    result: Result
    verdict: Verdict

    @property
    def is_baseline(self) -> bool:
        return self.baseline_id is None


@dataclass(frozen=True)
class JudgedRun:
    name: str
    started_at: str
    hardware: str
    command: str
    against: str | None
    rules: Rules
    notes: tuple[str, ...]
    cells: tuple[JudgedCell, ...]

    @property
    def exit_code(self) -> int:
        statuses = {cell.verdict.status for cell in self.cells}
        if "regression" in statuses:
            return EXIT_REGRESSION
        tested = any(not cell.is_baseline and cell.result.state == "measured" for cell in self.cells)
        return EXIT_OK if tested and not statuses & {"error", "inconclusive"} else EXIT_NO_VERDICT
