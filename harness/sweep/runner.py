"""Runs a plan: each family's baseline, its references, then its cells. Stored results are not run again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from harness.analysis.judging import Judge, JudgedBaseline
from harness.core.cell import Cell, Result
from harness.engine import logs
from harness.engine.devices import VISIBLE, driver
from harness.engine.launchers import Launchers
from harness.engine.oracle import run_transformers
from harness.engine.server import Timeouts
from harness.measure.session import ShouldStop, Workload, planned_waves
from harness.store.records import Entry
from harness.store.run import CellFolder
from harness.sweep.plan import SweepPlan, now
from harness.sweep.progress import Progress
from harness.sweep.reuse import borrow_baseline, is_current, stored_result
from harness.sweep.run_cell import run_cell
from harness.util.text import last_lines
from harness.verdict.stopping import Watch

__all__ = ["Progress", "Runner"]


def _never() -> ShouldStop:
    return lambda _: False


class Runner:
    """`confined`: this process holds the devices for its cell, so the cell's own list of them is spent."""

    def __init__(self, plan: SweepPlan, launchers: Launchers, progress: Progress, confined: bool = False) -> None:
        self.plan, self.launchers, self.progress, self.confined = plan, launchers, progress, confined
        self.run, self.rules = plan.run, plan.manifest.rules
        self.judge = Judge(self.run, self.rules)
        self.timeouts = Timeouts(plan.config.start_timeout_s, plan.config.request_timeout_s)
        self.standards: dict[str, JudgedBaseline] = {}

    def execute(self) -> None:
        self.store_inputs()
        self.run.save_manifest(self.plan.manifest, remeasure=self.plan.config.remeasure)
        for entry in self.plan.manifest.entries:
            self.measure(entry)

    def store_inputs(self) -> None:
        for exam_id, workload in self.plan.workloads.items():
            self.run.save_exam(exam_id, workload.exam)
        for twin_id, folder in self.plan.twin_folders.items():
            self.run.reference(twin_id).copy_from(folder)

    def measure(self, entry: Entry) -> None:
        if entry.baseline_id is None:
            self._baseline(entry)
        else:
            self._cell(entry)

    def is_done(self, entry: Entry) -> bool:
        if entry.baseline_id and not self.is_done(self.plan.manifest.baseline_of(entry)):
            return False
        return all(self._reusable(entry, cell, stored_result(folder)) for folder, cell in self._steps(entry))

    def announce(self, entry: Entry, stored: bool) -> None:
        for folder, _ in self._steps(entry):
            result = stored_result(folder)
            self.progress.finished(folder.path.name, self._status(entry, result), result, stored)

    def store_failure(self, entry: Entry, result: Result) -> None:
        """Into the first of the entry's steps that has no result to keep."""
        for folder, cell in self._steps(entry):
            if not self._reusable(entry, cell, stored_result(folder)):
                log_tail = last_lines(logs.read_log(folder.log)) or result.log_tail
                if not folder.log.exists():
                    folder.begin(cell)
                folder.save(replace(result, log_tail=log_tail))
                return

    def _steps(self, entry: Entry) -> list[tuple[CellFolder, Cell]]:
        """The entry itself, and the references that a measured baseline has."""
        steps = [(self.run.cell(entry.id), entry.cell)]
        if entry.floor_id and stored_result(steps[0][0]).state == "measured":
            steps.append((self.run.reference(entry.floor_id), self.plan.floors[entry.floor_id]))
            steps += [(self.run.reference(entry.transformers_id), entry.cell)] if entry.transformers_id else []
        return steps

    def _standard(self, entry: Entry) -> JudgedBaseline:
        baseline = self.plan.manifest.baseline_of(entry)
        standard = self.standards.get(baseline.id)
        if not (standard and standard.evidence):  # Another worker may have measured it since.
            standard = self.judge.standard(baseline, stored_result(self.run.cell(baseline.id)))
            self.standards[baseline.id] = standard
        return standard

    def _status(self, entry: Entry, result: Result) -> str:
        if entry.baseline_id is None:
            return result.state
        return self.judge.cell(entry, result, self._standard(entry)).status

    def _reusable(self, entry: Entry, cell: Cell, result: Result) -> bool:
        """A stopped cell is complete only while the alarm that stopped it stands."""
        if self.plan.config.remeasure and result.finished_at < self.plan.manifest.started_at:
            return False
        if entry.baseline_id and self.judge.missing_part(entry, result, self._standard(entry).evidence):
            return False
        if result.evidence.stopped_early and not (
            self.plan.config.early_stop and self._status(entry, result) == "regression"
        ):
            return False
        return is_current(cell, result)

    def _step(self, entry: Entry, folder: CellFolder, cell: Cell, produce: Callable[[], Result]) -> Result:
        name, result = folder.path.name, stored_result(folder)
        if not (stored := self._reusable(entry, cell, result)):
            self.progress.started(name)
            folder.begin(cell)
            try:
                result = self.plan.without_launch(entry.id) or produce()
                result = replace(result, finished_at=now(), driver=driver() if cell.platform == "gpu" else None)
                folder.save(result)
            except (KeyboardInterrupt, OSError) as error:
                with suppress(OSError):
                    reason = f"{str(error) or 'interrupted'}. The same command carries on"
                    self.store_failure(entry, Result("error", reason, finished_at=now()))
                raise
        self.progress.finished(name, self._status(entry, result), result, stored)
        return result

    def _launch(
        self, folder: CellFolder, cell: Cell, workload: Workload, watch: Callable[[], ShouldStop], retry: bool
    ) -> Result:
        """With `retry`, a crash is tried once more: only one that repeats is a regression."""
        if self.confined:
            cell = replace(cell, devices=None, env={name: v for name, v in cell.env.items() if name != VISIBLE})
        result = run_cell(cell, workload, watch(), self.launchers, folder.log, self.timeouts)
        if retry and result.crashes:
            again = run_cell(cell, workload, watch(), self.launchers, folder.log, self.timeouts)
            return replace(again, crashes=again.crashes and again.crashes + result.crashes)
        return result

    def _baseline(self, entry: Entry) -> None:
        if self.plan.config.reuse_baselines and not self.plan.config.remeasure:
            borrow_baseline(self.run, entry)
        workload, folder = self.plan.workloads[entry.exam_id], self.run.cell(entry.id)
        job = (folder, entry.cell, workload, _never, entry.passed_before)
        result = self._step(entry, folder, entry.cell, lambda: self._launch(*job))
        if result.state == "measured" and entry.floor_id:
            calm = workload.for_floor(result.evidence)
            place, cell = self.run.reference(entry.floor_id), self.plan.floors[entry.floor_id]
            self._step(entry, place, cell, lambda: self._launch(place, cell, calm, _never, retry=False))
        if result.state == "measured" and entry.transformers_id:
            oracle = self.run.reference(entry.transformers_id)
            task = (entry.cell, workload.exam.questions, result.evidence, oracle.log, self.timeouts.start_s)
            self._step(entry, oracle, entry.cell, lambda: run_transformers(*task))

    def _cell(self, entry: Entry) -> None:
        folder = self.run.cell(entry.id)

        def produce() -> Result:
            standard = self._standard(entry)
            references = [(standard.evidence, standard.floor)] if standard.evidence else []
            for twin in entry.twins.values():
                evidence = self.run.reference(twin.id).load().evidence
                references.append((evidence, self.judge.twin_floor(twin, standard.floor)))
            watched = references if self.plan.config.early_stop else []

            def watch() -> ShouldStop:
                watches = [Watch(reference, floor, self.rules) for reference, floor in watched]
                return lambda news: any(stop(news) for stop in watches)

            waves = planned_waves(references[0][0]) if references else ()
            workload = replace(self.plan.workloads[entry.exam_id], waves=waves)
            return self._launch(folder, entry.cell, workload, watch, entry.passed_before)

        self._step(entry, folder, entry.cell, produce)
