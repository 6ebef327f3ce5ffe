"""Gives the entries of a new run their twins in an `against` or `anchor` run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis.before_after import outcome_of
from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import judge_run
from harness.analysis.twins import find_earlier, is_reference
from harness.core.evidence import QuestionSet
from harness.store.records import EarlierOutcome, Entry, Twin
from harness.store.run import CellFolder, RunFolder
from harness.util.errors import UsageError
from harness.util.files import digest
from harness.verdict.protocol import protocol_differences


class EarlierRun:
    """Collects the folders that the new run needs of this one. `key` is `against` or `anchor`."""

    def __init__(self, key: str, run: RunFolder) -> None:
        self.key = key
        self.run = run
        self.place = str(run.path)
        self.judged = judge_run(run)
        self.cells = {cell.id: cell for cell in self.judged.cells}
        self.floor_ids = {entry.id: entry.floor_id for entry in run.manifest().entries}
        # Both are keyed by the id that the copy gets among the new run's references.
        self.folders_to_copy: dict[str, CellFolder] = {}
        self.twin_hardware: dict[str, str] = {}

    def _copy_id(self, folder: CellFolder, measured_with: JudgedCell) -> str:
        copy_id = f"{self.key}-{folder.path.name}-{digest(measured_with.result.finished_at)[:4]}"
        if folder.path.is_dir():  # The earlier sweep may not have got that far.
            self.folders_to_copy[copy_id] = folder
        return copy_id

    def _floor_copy_id(self, baseline: JudgedCell) -> str | None:
        floor_id = self.floor_ids[baseline.id]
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
