"""A judged sweep: all that a report is made from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.analysis.proofs import Proof, proofs_of
from harness.analysis.totals import Differences, Totals, differences, totals_of
from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, QuestionSet
from harness.core.gate import Gate
from harness.core.known_failure import KnownFailure
from harness.store.records import NO_QUESTIONS, Checks
from harness.store.run import CellFolder
from harness.store.snapshot import Snapshot
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.verdict.floor import Floor
from harness.verdict.records import Rules, Verdict


@dataclass(frozen=True)
class JudgedCell:
    """`baseline_id` is None for a baseline. `overrides` are those of `kvharness sweep` that rerun this cell."""

    id: str
    cell: Cell
    baseline_id: str | None
    overrides: tuple[str, ...]
    directory: Path
    exam: QuestionSet
    result: Result
    verdict: Verdict
    hardware: str = ""
    known_failure: KnownFailure | None = None
    canary: bool = False
    floor: Floor | None = None  # Its baseline's.
    reused: bool = False  # Measured by an earlier sweep, so its timings are from another day.
    missing: str | None = None  # What its stored evidence lacks.
    tracer: Result | None = None  # Of the engine that served its tracer.
    before: Snapshot | None = None  # The same cell in the `against` run.
    gate: Gate | None = None  # The run's.

    @property
    def checks(self) -> Checks:
        """Says which checks the cell has. Without an evaluation, `result` is the tracer's and there is no baseline."""
        evaluation = self.exam.dataset != NO_QUESTIONS
        return Checks(tracer=self.tracer is not None or not evaluation, evaluation=evaluation)

    @property
    def tracer_folder(self) -> CellFolder:
        folder = CellFolder(self.directory)
        return folder.tracer if self.checks.evaluation else folder

    @property
    def tracer_only(self) -> bool:
        return not self.checks.evaluation

    @property
    def proofs(self) -> list[Proof]:
        """That its features were active."""
        return proofs_of(self.cell, self.result, self.tracer)

    @cached_property
    def totals(self) -> Totals:
        return totals_of(self.result.evidence)

    def differences(self, baseline: Evidence) -> Differences:
        """From the answers of its baseline."""
        if baseline is vars(self).get("_baseline"):
            return vars(self)["_differences"]
        return differences(baseline.samples, self.result.evidence.samples)

    def remember(self, totals: Totals, from_baseline: Differences, baseline: Evidence | None = None) -> None:
        """Spares a report from loading the evidence again. `from_baseline` holds for that `baseline` alone."""
        vars(self).update(totals=totals, _differences=from_baseline, _baseline=baseline)

    @property
    def is_baseline(self) -> bool:
        return self.baseline_id is None and self.checks.evaluation

    @property
    def excused(self) -> bool:
        """A canary that was caught, or a listed failure that still fails. Neither counts against the run.

        An error is excused only where the engine itself crashed: a lost worker says nothing about the cell.
        """
        status = self.verdict.status
        if self.canary:
            return status == "regression"
        crashed = status == "error" and self.result.crashes > 0
        return self.known_failure is not None and (crashed or status in ("regression", "inconclusive"))

    @property
    def recovered(self) -> bool:
        return self.known_failure is not None and self.verdict.status == "pass"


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
    anchor: str | None = None

    @property
    def exit_code(self) -> int:
        counted = [cell for cell in self.cells if not cell.excused]
        statuses = {cell.verdict.status for cell in counted}
        if "regression" in statuses:
            return EXIT_REGRESSION
        tested = any(not cell.is_baseline and cell.result.state == "measured" for cell in counted)
        return EXIT_OK if tested and not statuses & {"error", "inconclusive"} else EXIT_NO_VERDICT
