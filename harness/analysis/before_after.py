"""One cell before and after a change, and whether that change fixed it."""

from dataclasses import dataclass
from functools import cached_property

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import is_verified
from harness.core.cell import Result
from harness.core.evidence import Evidence
from harness.store.run import CellFolder, RunFolder
from harness.store.snapshot import Snapshot
from harness.verdict.floor import unmeasured_floor
from harness.verdict.judge import compare
from harness.verdict.records import PairedScore, Rules, Verdict

EARLIER_RUNS = ("against", "anchor")


def _has_failed(result: Result | None) -> bool:
    """By the engine's own doing, and not because it never ran or was other than asked for."""
    if result is None or result.state != "error":
        return False
    return bool(result.crashes or result.evidence.failures or (result.trace and result.trace.failures))


def _failed_checks(cell: JudgedCell, verdict: Verdict) -> tuple[str, ...]:
    """An earlier run counts only if it alone raised the alarm, as it does for a slowdown."""
    alarmed = [comparison.reference for comparison in verdict.comparisons if comparison.status == "regression"]
    checks = [reference for reference in alarmed if reference not in EARLIER_RUNS] or alarmed
    if "probes" in verdict.detectors and verdict.status == "regression":
        checks.append("probes")
    if _has_failed(cell.tracer):
        checks.append("tracer")
    return tuple(dict.fromkeys(checks))


def snapshot_of(run: JudgedRun, cell: JudgedCell, verdict: Verdict) -> Snapshot:
    return Snapshot(
        id=cell.id,
        command=run.command,
        hardware=cell.hardware,
        status=verdict.status,
        reason=verdict.reason,
        questions=len(cell.exam.questions),
        broken=verdict.status == "regression" or _has_failed(cell.result) or _has_failed(cell.tracer),
        fault=cell.cell.fault,
        reused=cell.reused,
        traced=cell.tracer is not None and not cell.tracer_only,
        failed_checks=_failed_checks(cell, verdict),
    )


def checks_not_repeated(before: Snapshot, verdict: Verdict, cell: JudgedCell) -> list[str]:
    """What caught the earlier cell, and this one has not passed."""
    passed = [comparison.reference for comparison in verdict.comparisons if comparison.status == "pass"]
    if cell.result.evidence.conditions or is_verified(cell.tracer):  # A tracer takes the probes' place.
        passed.append("probes")
    return [check for check in before.failed_checks if check not in passed]


def is_fixed(before: Snapshot | None, verdict: Verdict, cell: JudgedCell) -> bool:
    if before is None or not before.broken or verdict.status != "pass" or cell.cell.faulty:
        return False
    return not checks_not_repeated(before, verdict, cell)


@dataclass(frozen=True)
class Side:
    """Its files are read when they are first asked for."""

    snapshot: Snapshot
    folder: CellFolder

    @cached_property
    def result(self) -> Result:
        return self.folder.load()

    @cached_property
    def tracer(self) -> Result | None:
        """Of the engine that served its tracer before the real model."""
        return self.folder.tracer.summary() if self.snapshot.traced else None


def side_of(run: JudgedRun, cell: JudgedCell, verdict: Verdict) -> Side:
    return Side(snapshot_of(run, cell, verdict), CellFolder(cell.directory.absolute()))


@dataclass(frozen=True)
class Change:
    """A side is None if its run lacks the cell. `cell` is the later one, if there is one."""

    cell: JudgedCell
    verdict: Verdict
    before: Side | None
    after: Side | None

    @property
    def fixed(self) -> bool:
        return self.before is not None and is_fixed(self.before.snapshot, self.verdict, self.cell)

    def paired_scores(self) -> tuple[PairedScore, ...]:
        """Figures alone, so they may come from a broken side."""
        if not (self.before and self.after):
            return ()
        before = Evidence(samples=self.before.result.evidence.samples)
        after = Evidence(samples=self.after.result.evidence.samples)
        return compare("before", before, after, unmeasured_floor(before), Rules()).scores


def changes_in(run: JudgedRun) -> list[Change]:
    """Of a sweep with `against=`, from the copies in its own folder. The canary is left out."""
    changes = []
    for cell in run.cells:
        if cell.canary:
            continue
        folder = RunFolder(cell.directory.absolute().parent.parent)
        before = Side(cell.before, folder.reference(cell.before.id)) if cell.before else None
        changes.append(Change(cell, cell.verdict, before, side_of(run, cell, cell.verdict)))
    return changes
