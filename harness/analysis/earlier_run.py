"""Pairs a run's cells with those of an `against` or `anchor` run, and tells which of them were fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis.judged_run import JudgedCell, JudgedRun, engine_failed
from harness.analysis.judging import is_verified, judge_run, same_measurement
from harness.analysis.totals import without_logprobs
from harness.analysis.twins import find_earlier, is_reference
from harness.core.evidence import QuestionSet
from harness.store.records import EarlierOutcome, Entry, Twin
from harness.store.run import CellFolder, RunFolder
from harness.util.errors import UsageError
from harness.util.files import digest
from harness.verdict.paired import paired_scores
from harness.verdict.records import PairedScore, Rules, Verdict
from harness.verdict.soundness import protocol_differences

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
    if cell.gate_verdict and cell.gate_verdict.status == "pass":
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


class EarlierRun:
    """Collects the folders that the new run needs of this one. `key` is `against` or `anchor`."""

    def __init__(self, key: str, run: RunFolder) -> None:
        self.key = key
        self.run = run
        self.place = str(run.path)
        self.judged = judge_run(run)
        self.cells = {cell.id: cell for cell in self.judged.cells}
        self.entries = {entry.id: entry for entry in run.manifest().entries}
        # Both are keyed by the id that the copy gets among the new run's references.
        self.folders_to_copy: dict[str, CellFolder] = {}
        self.twin_hardware: dict[str, str] = {}

    def _copy_id(self, folder: CellFolder, measured_with: JudgedCell) -> str:
        copy_id = f"{self.key}-{folder.path.name}-{digest(measured_with.result.finished_at)[:4]}"
        if folder.path.is_dir():  # The earlier sweep may not have got that far.
            self.folders_to_copy[copy_id] = folder
        return copy_id

    def _floor_copy_id(self, baseline: JudgedCell) -> str | None:
        floor_id = self.entries[baseline.id].floor_id
        if not floor_id or "noise floor" in baseline.verdict.detectors:
            return None
        folder = self.run.reference(floor_id)
        return self._copy_id(folder, baseline) if folder.path.is_dir() else None

    def _outcome(self, earlier: JudgedCell) -> EarlierOutcome:
        folder = self.run.cell(earlier.id)
        copy_id = self._copy_id(folder, earlier)
        if folder.tracer.path.is_dir():
            self.folders_to_copy[f"{copy_id}/{folder.tracer.path.name}"] = folder.tracer
        return outcome_of(earlier, copy_id)

    def pair(self, entry: Entry, earlier: JudgedCell, questions: QuestionSet, hardware: str) -> Entry:
        """Records the earlier cell in the entry, and makes it the twin if it can be a reference."""
        if differences := protocol_differences(earlier.question_set, questions):
            raise UsageError(
                f"the answers in {self.place} cannot be paired with the new ones, "
                f"since the two runs differ in {', '.join(differences)}"
            )
        if self.key == "against":
            entry = replace(entry, before=self._outcome(earlier))
        if not is_reference(earlier):
            return entry
        baseline = self.cells[earlier.baseline_id or earlier.id]
        twin = Twin(
            id=self._copy_id(self.run.cell(earlier.id), earlier),
            passed=earlier.verdict.status == "pass",
            same_hardware=earlier.hardware == hardware,
            baseline_id=self._copy_id(self.run.cell(baseline.id), baseline),
            floor_id=self._floor_copy_id(baseline),
        )
        self.twin_hardware[twin.id] = earlier.hardware
        if self.key == "against":
            return replace(entry, twin=twin)
        return replace(entry, anchor=twin)

    def with_twin(self, entry: Entry, questions: QuestionSet, hardware: str) -> Entry:
        """Pairs the entry with the most similar cell. A canary has to be caught as a new cell would be."""
        earlier = find_earlier(entry.cell, entry.is_baseline, self.judged.cells)
        if entry.canary or earlier is None or (self.key == "anchor" and not is_reference(earlier)):
            return entry
        return self.pair(entry, earlier, questions, hardware)

    def notes(self, entries: Sequence[Entry]) -> list[str]:
        """Names the entries that are not judged against this run."""
        broken = []
        unmatched = []
        for entry in entries:
            if entry.canary or self.key in entry.twins:
                continue
            if self.key == "against" and entry.before and entry.before.broken:
                broken.append(entry.id)
            else:
                unmatched.append(entry.id)
        notes = []
        if broken:
            notes.append(f"Broken in {self.place}, so judged by this run alone: {', '.join(broken)}.")
        if unmatched:
            notes.append(f"No healthy twin in {self.place}, so not judged against it: {', '.join(unmatched)}.")
        return notes


def open_earlier_run(key: str, place: str, new_run: RunFolder) -> EarlierRun:
    run = RunFolder(Path(place).expanduser())
    if run.path.resolve() == new_run.path.resolve():
        raise UsageError(f"{key}={place} is this run's own folder; give the new run another name=")
    return EarlierRun(key, run)
