"""Holds what the test of a checkout came to, and judges it."""

import re
from dataclasses import dataclass
from typing import Literal

from harness.analysis.judged_run import JudgedCell
from harness.checkout.changes import Change, Target
from harness.checkout.repository import Checkout
from harness.report.cells import failure_text, trace_of
from harness.util.text import count
from harness.verdict.records import Status

NUMBERS = re.compile(r"\b[0-9a-f]+\b")  # Lines, processes and snapshots, in which two equal failures differ.
# What became of a cell, once it was held against the base.
Finding = Literal["pass", "known failure", "new failure", "failure", "already there", "no verdict", "cannot run"]


def _is_same_failure(cell: JudgedCell, on_base: JudgedCell) -> bool:
    """Says whether the base fails in the same way, and no later in the same workload."""
    if not on_base.broken or (cell.excused, cell.verdict.status) != (on_base.excused, on_base.verdict.status):
        return False
    trace = trace_of(cell)
    base_trace = trace_of(on_base)
    if trace and base_trace:
        return base_trace.requests <= trace.requests
    causes = {NUMBERS.sub("", each.result.reason) for each in (cell, on_base)}
    return trace is base_trace and len(causes) == 1


def finding_of(cell: JudgedCell, on_base: JudgedCell | None) -> Finding:
    """Judges a cell that did not pass. `on_base` is None if the base does not have what the cell names."""
    if cell.broken:
        if on_base is None or not _is_same_failure(cell, on_base):
            return "new failure"
        return "known failure" if cell.excused else "already there"
    if on_base is None or not (on_base.verdict.status == "pass" or on_base.excused):
        return "cannot run"
    return "new failure" if cell.verdict.status == "unsupported" else "no verdict"


@dataclass(frozen=True)
class CellRun:
    name: str
    overrides: tuple[str, ...]
    judged: JudgedCell
    finding: Finding

    @property
    def agreed(self) -> bool:
        return self.finding in ("pass", "known failure")

    @property
    def is_red(self) -> bool:
        return self.finding in ("new failure", "failure")


@dataclass(frozen=True)
class Outcome:
    checkout: Checkout
    changes: tuple[Change, ...] = ()
    cells: tuple[CellRun, ...] = ()
    ran: frozenset[Target] = frozenset()

    @property
    def failure(self) -> CellRun | None:
        return next((cell for cell in self.cells if cell.is_red), None)

    @property
    def unreached(self) -> list[Change]:
        return [change for change in self.changes if self.ran.isdisjoint(change.deciding)]

    def changed_lines(self, ran: bool) -> dict[str, list[int]]:
        """Lists by file the first line of each changed statement that ran, or of each that did not."""
        lines: dict[str, list[int]] = {}
        for change in self.changes:
            for target in change.targets:
                if target.is_changed and (target in self.ran) == ran:
                    lines.setdefault(target.file, []).append(target.statement.lines[0])
        return {file: sorted(set(numbers)) for file, numbers in lines.items()}

    @property
    def gaps(self) -> list[str]:
        """Says, in a sentence each, what keeps a change without a new failure from passing."""
        if self.failure:
            return []
        gaps = []
        for cell in self.cells:
            if cell.finding == "already there":
                gaps.append(f"The cell {cell.name} fails on the base too, which could hide a new failure")
            if cell.finding == "no verdict":
                gaps.append(f"The cell {cell.name} gave no verdict: {failure_text(cell.judged)}")
        for change in self.unreached:
            gaps.append(f"No cell that passed ran the change to {change.name}")
        for name in self.checkout.changed_compiled:
            gaps.append(f"Nothing shows that the change to {name} ran, since compiled code is not measured")
        return gaps

    @property
    def status(self) -> Status:
        if self.failure:
            return "regression"
        return "inconclusive" if self.gaps else "pass"

    @property
    def reason(self) -> str:
        if failure := self.failure:
            return f"A {failure.finding} in the cell {failure.name}: {failure_text(failure.judged)}"
        if gaps := self.gaps:
            return gaps[0] + f", and {len(gaps) - 1} more" * (len(gaps) > 1)
        if not self.changes:
            return "The change has no executable line that an engine imports"
        agreed = sum(cell.agreed for cell in self.cells)
        return f"Every changed function ran and agreed with the oracle, in {count(agreed, 'cell')}"
