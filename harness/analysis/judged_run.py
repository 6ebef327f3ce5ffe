"""Holds a judged sweep, which is all that a report is made from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.analysis.proofs import Proof, not_mirrored, proofs_of, untested_in_run
from harness.analysis.totals import Differences, GateVerdict, Totals, differences, judge_gate, totals_of
from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, QuestionSet
from harness.core.known_failure import KnownFailure
from harness.store.records import Checks, EarlierOutcome, Gate
from harness.store.run import CellFolder
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.verdict.floor import Floor
from harness.verdict.records import Rules, Status, Verdict


def exit_code_of(status: Status) -> int:
    return {"pass": EXIT_OK, "regression": EXIT_REGRESSION}.get(status, EXIT_NO_VERDICT)


def engine_failed(result: Result | None) -> bool:
    """Tells whether an engine crashed or failed a request, as opposed to never having run as asked."""
    if result is None or result.state != "error":
        return False
    return bool(result.crashes or result.evidence.failures or (result.trace and result.trace.failures))


@dataclass(frozen=True)
class JudgedCell:
    """Holds a cell with its verdict. `overrides` are those of `kvharness sweep` that run it again.

    Unless it is a baseline, `result` keeps few of its logprobs. `CellFolder(directory).load()` has all.
    """

    id: str
    cell: Cell
    baseline_id: str | None
    overrides: tuple[str, ...]
    directory: Path
    question_set: QuestionSet
    result: Result
    verdict: Verdict
    hardware: str = ""
    known_failure: KnownFailure | None = None  # The listed failure that explains it, or that it is rid of.
    canary: bool = False
    floor: Floor | None = None  # Its baseline's.
    reused: bool = False  # An earlier sweep measured it, so its timings are from another day.
    missing: str | None = None  # What its stored evidence lacks.
    tracer: Result | None = None  # Of the engine that served its tracer.
    before: EarlierOutcome | None = None  # The same cell in the `against` run.
    gate: Gate | None = None  # The run's.
    command: str = ""  # The run's.

    @property
    def checks(self) -> Checks:
        """Says which checks the cell has. Without an evaluation, `result` is the tracer's."""
        evaluation = bool(self.question_set.questions)
        return Checks(tracer=self.tracer is not None or not evaluation, evaluation=evaluation)

    @property
    def tracer_folder(self) -> CellFolder:
        folder = CellFolder(self.directory)
        return folder.tracer if self.checks.evaluation else folder

    @property
    def proofs(self) -> list[Proof]:
        return proofs_of(self.cell, self.result, self.tracer)

    @property
    def untested(self) -> tuple[str, ...]:
        """Names what the cell or its model has and its tracer lacks."""
        return not_mirrored(self.tracer)

    @cached_property
    def totals(self) -> Totals:
        return totals_of(self.result.evidence)

    @property
    def gate_verdict(self) -> GateVerdict | None:
        if self.gate is None:
            return None
        questions = len(self.question_set.questions)
        return judge_gate(self.gate, self.cell.model, self.totals.answers, questions, self.result.evidence.acceptance)

    def differences(self, baseline: Evidence) -> Differences:
        return differences(baseline.samples, self.result.evidence.samples)

    @property
    def is_baseline(self) -> bool:
        return self.baseline_id is None and self.checks.evaluation

    @property
    def broken(self) -> bool:
        """Tells whether it regressed, crashed or failed a request."""
        if self.verdict.status == "regression":
            return True
        return engine_failed(self.result) or engine_failed(self.tracer)

    @property
    def excused(self) -> bool:
        """Tells whether this is a canary that was caught, or a listed failure that still fails.

        An error is excused only where an engine crashed: a lost worker says nothing about the cell.
        """
        status = self.verdict.status
        if self.canary:
            return status == "regression"
        if self.known_failure is None:
            return False
        if status == "error":
            errors = [check for check in (self.result, self.tracer) if check and check.state == "error"]
            return bool(errors) and all(check.crashes for check in errors)
        return status in ("regression", "inconclusive")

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
    untested_changes: tuple[str, ...] = ()

    @cached_property
    def untested(self) -> tuple[str, ...]:
        """Says, in a sentence each, what the user named and no cell tested."""
        tried = []
        for cell in self.cells:
            if not (cell.is_baseline or cell.canary or cell.known_failure):
                tried.append((cell.cell, cell.result))
        listed = [cell.cell for cell in self.cells if cell.known_failure]
        return untested_in_run(self.command, tried, listed) + self.untested_changes

    @property
    def status(self) -> Status:
        counted = [cell for cell in self.cells if not cell.excused]
        statuses = {cell.verdict.status for cell in counted}
        if "regression" in statuses:
            return "regression"
        if "error" in statuses:
            return "error"
        any_passed = any(cell.verdict.status == "pass" and not cell.is_baseline for cell in counted)
        if "inconclusive" in statuses or self.untested or not any_passed:
            return "inconclusive"
        return "pass"

    @property
    def exit_code(self) -> int:
        return exit_code_of(self.status)
