"""Sets a cell before a change beside the same cell after it, and tells whether the change fixed it."""

from dataclasses import dataclass, replace

from harness.analysis.gate import gate_verdict
from harness.analysis.judged_run import JudgedCell, JudgedRun, engine_failed
from harness.analysis.judging import is_verified, same_measurement
from harness.analysis.totals import without_logprobs
from harness.store.records import EarlierOutcome
from harness.store.run import RunFolder
from harness.verdict.paired import paired_scores
from harness.verdict.records import PairedScore, Rules, Verdict

EARLIER_RUNS = ("against", "anchor")


def _failed_checks(cell: JudgedCell) -> tuple[str, ...]:
    """Names what raised the alarm. An earlier run counts only if nothing else did, as for a slowdown."""
    verdict = cell.verdict
    alarmed = [each.reference for each in verdict.comparisons if each.status == "regression"]
    checks = [reference for reference in alarmed if reference not in EARLIER_RUNS] or alarmed
    if "probes" in verdict.detectors and verdict.status == "regression":
        checks.append("probes")
    if engine_failed(cell.tracer):
        checks.append("tracer")
    return tuple(dict.fromkeys(checks))


def outcome_of(cell: JudgedCell, copy_id: str) -> EarlierOutcome:
    return EarlierOutcome(
        id=copy_id,
        command=cell.command,
        hardware=cell.hardware,
        status=cell.verdict.status,
        reason=cell.verdict.reason,
        questions=len(cell.question_set.questions),
        broken=cell.broken,
        fault=cell.cell.fault,
        reused=cell.reused,
        traced=cell.checks.tracer and cell.checks.evaluation,
        failed_checks=_failed_checks(cell),
    )


def checks_not_repeated(cell: JudgedCell) -> list[str]:
    """Lists what caught the cell in the earlier run, and what it has not passed in this one."""
    if cell.before is None:
        return []
    passed = [each.reference for each in cell.verdict.comparisons if each.status == "pass"]
    if cell.result.evidence.conditions or is_verified(cell.tracer):  # A tracer takes the probes' place.
        passed.append("probes")
    if cell.gate and gate_verdict(cell.gate, cell).status == "pass":
        passed.append("threshold")
    return [check for check in cell.before.failed_checks if check not in passed]


def is_fixed(cell: JudgedCell) -> bool:
    if cell.before is None or not cell.before.broken:
        return False
    return cell.verdict.status == "pass" and not cell.cell.faulty and not checks_not_repeated(cell)


@dataclass(frozen=True)
class CellChange:
    """Pairs two cells. A side is None if its run lacks the cell, and `cell` is the later one that exists."""

    cell: JudgedCell
    verdict: Verdict
    before: JudgedCell | None
    after: JudgedCell | None

    @property
    def fixed(self) -> bool:
        return self.after is not None and is_fixed(self.after)

    @property
    def is_one_measurement(self) -> bool:
        if not (self.before and self.after):
            return False
        return same_measurement(without_logprobs(self.before.result), without_logprobs(self.after.result))

    def questions_asked(self, side: JudgedCell) -> int:
        if side is self.before and self.after and self.after.before:
            return self.after.before.questions
        return len(side.question_set.questions)

    def paired_scores(self) -> tuple[PairedScore, ...]:
        """Gives figures and no verdict, so a broken side counts too."""
        if not (self.before and self.after):
            return ()
        scores, _ = paired_scores(self.before.result.evidence, self.after.result.evidence, Rules())
        return scores


def _earlier_cell(cell: JudgedCell, outcome: EarlierOutcome) -> JudgedCell:
    """Rebuilds the cell of the `against` run from its copy in this run."""
    folder = RunFolder(cell.directory.parent.parent).reference(outcome.id)
    result = without_logprobs(folder.load())
    tracer = None
    if outcome.traced:
        tracer = folder.tracer.summary()
    elif not cell.checks.evaluation:
        tracer = result
    return JudgedCell(
        id=outcome.id,
        cell=replace(cell.cell, fault=outcome.fault),
        baseline_id=cell.baseline_id,
        overrides=(),
        directory=folder.path,
        question_set=cell.question_set,
        result=result,
        verdict=Verdict(outcome.status, outcome.reason),
        hardware=outcome.hardware,
        reused=outcome.reused,
        tracer=tracer,
        command=outcome.command,
    )


def changes_in(run: JudgedRun) -> list[CellChange]:
    """Pairs the cells of a sweep with `against=`, but for its canary."""
    changes = []
    for cell in run.cells:
        if not cell.canary:
            before = _earlier_cell(cell, cell.before) if cell.before else None
            changes.append(CellChange(cell, cell.verdict, before, cell))
    return changes
