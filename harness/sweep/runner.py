"""Runs a plan, one engine at a time: each baseline, its references, then its cells. Stored results are kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from harness.analysis.judging import Judge, JudgedBaseline, is_lossy, tracer_comparison
from harness.checks.evaluation import run_cell
from harness.checks.tracer import run_tracer
from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, ProbeBatchResult, Sample
from harness.engine import logs
from harness.engine.devices import VISIBLE, driver
from harness.engine.launchers import Launchers
from harness.engine.oracle import run_transformers
from harness.engine.server import Timeouts
from harness.evals.session import Workload, planned_waves
from harness.store.records import Entry
from harness.store.run import CellFolder
from harness.sweep.plan import SweepPlan, now
from harness.sweep.progress import Progress, Say, quiet
from harness.sweep.reuse import borrow_baseline, is_current, stored_result
from harness.util.text import last_lines
from harness.verdict.floor import Floor
from harness.verdict.stopping import Watch


@dataclass(frozen=True)
class _Step:
    """One launch of an engine for an entry, with the folder that holds its result."""

    entry: Entry
    folder: CellFolder
    cell: Cell
    measure: Callable[["_Step"], Result]
    status: Callable[[Result], str] = lambda result: result.state
    is_complete: Callable[[Result], bool] = lambda _: True

    @property
    def precedes_its_cell(self) -> bool:
        return self.folder.path.parent.name == self.entry.id

    @property
    def name(self) -> str:
        return f"{self.entry.id} (tracer)" if self.precedes_its_cell else self.folder.path.name


def _tracer_status(result: Result) -> str:
    return tracer_comparison(result).status


class Runner:
    """`confined`: CUDA_VISIBLE_DEVICES is already set for this worker, so `cell.devices` is ignored."""

    def __init__(
        self, plan: SweepPlan, launchers: Launchers, progress: Progress, confined: bool = False, say: Say = quiet
    ) -> None:
        self.plan = plan
        self.launchers = launchers
        self.progress = progress
        self.confined = confined
        self.say = say
        self.run = plan.run
        self.judge = Judge(plan.run, plan.manifest.rules)
        self.timeouts = Timeouts(plan.config.start_timeout_s, plan.config.request_timeout_s)
        self._baselines: dict[str, JudgedBaseline] = {}
        self._kept: dict[CellFolder, str] = {}  # The status of each stored result that is not measured again.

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
        if entry.is_baseline and self.plan.config.reuse_baselines and not self.plan.config.remeasure:
            borrow_baseline(self.run, entry)
        for step in self._steps(entry):
            result = stored_result(step.folder)
            stored = self._keep(step, result)
            if not stored:
                result = self._measure_and_store(step)
            self._report(step, result, stored)

    def is_done(self, entry: Entry) -> bool:
        if entry.baseline_id and not self.is_done(self.plan.manifest.baseline_of(entry)):
            return False
        return all(self._is_kept(step) for step in self._steps(entry))

    def announce(self, entry: Entry, stored: bool) -> None:
        for step in self._steps(entry):
            self._report(step, stored_result(step.folder), stored)

    def store_failure(self, entry: Entry, result: Result) -> None:
        """Into the first of the entry's steps that has no result to keep. A tracer's holds for its cell too."""
        for step in self._steps(entry):
            if not self._is_kept(step):
                log_tail = last_lines(logs.read_log(step.folder.log)) or result.log_tail
                if not step.folder.log.exists():
                    step.folder.begin(step.cell)
                step.folder.save(replace(result, log_tail=log_tail))
                if not step.precedes_its_cell:
                    return

    def _steps(self, entry: Entry) -> Iterator[_Step]:
        """Every launch that an entry needs. Lazy: whether a step exists may depend on how the earlier ones ended."""
        folder = self.run.cell(entry.id)
        if entry.tracer_only:
            yield _Step(entry, folder, entry.cell, self._measure_tracer, _tracer_status)
            return
        if entry.traced:
            yield _Step(entry, folder.tracer, entry.cell, self._measure_tracer, _tracer_status)
        if entry.baseline_id:
            status = partial(self._cell_status, entry)
            yield _Step(entry, folder, entry.cell, self._measure_cell, status, partial(self._answered_all, entry))
            return
        yield _Step(entry, folder, entry.cell, self._measure_baseline)
        if folder.summary().state != "measured":
            return
        if entry.floor_id:
            floor_cell = self.plan.floors[entry.floor_id]
            yield _Step(entry, self.run.reference(entry.floor_id), floor_cell, self._measure_floor)
        if entry.transformers_id:
            yield _Step(entry, self.run.reference(entry.transformers_id), entry.cell, self._measure_transformers)

    def _is_kept(self, step: _Step) -> bool:
        return step.folder in self._kept or self._keep(step, stored_result(step.folder))

    def _keep(self, step: _Step, result: Result) -> bool:
        """Whether this stored result stands for a new measurement. If so, its status is remembered."""
        self._kept.pop(step.folder, None)
        if self.plan.config.remeasure and result.finished_at < self.plan.manifest.started_at:
            return False
        if not (is_current(step.cell, result) and step.is_complete(result)):
            return False
        status = step.status(result)
        # A cell that was stopped early is complete only while the alarm that stopped it stands.
        if result.evidence.stopped_early and not (self.plan.config.early_stop and status == "regression"):
            return False
        self._kept[step.folder] = status
        return True

    def _report(self, step: _Step, result: Result, stored: bool) -> None:
        status = self._kept.get(step.folder) or step.status(result)
        self.progress.finished(step.name, status, result, stored)

    def _measure_and_store(self, step: _Step) -> Result:
        self.progress.started(step.name)
        step.folder.begin(step.cell)
        try:
            result = self.plan.without_launch(step.entry.id) or step.measure(step)
            result = replace(result, finished_at=now(), driver=driver() if step.cell.platform == "gpu" else None)
            step.folder.save(result)
        except (KeyboardInterrupt, OSError) as error:
            with suppress(OSError):
                reason = f"{str(error) or 'interrupted'}. The same command carries on"
                self.store_failure(step.entry, Result("error", reason, finished_at=now()))
            raise
        return result

    def _baseline_of(self, entry: Entry) -> JudgedBaseline:
        baseline = self.plan.manifest.baseline_of(entry)
        judged = self._baselines.get(baseline.id)
        if not (judged and judged.evidence):  # Another worker may have measured it since.
            judged = self.judge.standard(baseline, stored_result(self.run.cell(baseline.id)))
            self._baselines[baseline.id] = judged
        return judged

    def _cell_status(self, entry: Entry, result: Result) -> str:
        return self.judge.cell(entry, result, self._baseline_of(entry)).status

    def _answered_all(self, entry: Entry, result: Result) -> bool:
        return not self.judge.missing_part(entry, result, self._baseline_of(entry).evidence)

    def _workload(self, entry: Entry) -> Workload:
        """Left to itself, a sweep spares a cell the probes where its tracer has run.

        The baseline still answers them, for cells that have no tracer and for `check` and `diagnose`.
        """
        workload = self.plan.workloads[entry.exam_id]
        if workload.probes.enabled is not None:
            return workload
        probes = replace(workload.probes, enabled=True)
        if entry.traced and self.run.cell(entry.id).tracer.summary().trace:
            probes = replace(probes, enabled=entry.is_baseline, max_tour_tokens=0)
        return replace(workload, probes=probes)

    def _measure_tracer(self, step: _Step) -> Result:
        def attempt() -> Result:
            cell = self._on_own_devices(step.cell)
            on_phase = partial(self._say_phase, step)
            return run_tracer(cell, self.plan.config.tracer, self.launchers, step.folder, self.timeouts, on_phase)

        return _retrying_a_crash(attempt) if step.entry.tracer_only and step.entry.passed_before else attempt()

    def _measure_baseline(self, step: _Step) -> Result:
        return self._launch(step, self._workload(step.entry), retry=step.entry.passed_before)

    def _measure_floor(self, step: _Step) -> Result:
        baseline = self.run.cell(step.entry.id).load().evidence
        return self._launch(step, self._workload(step.entry).for_floor(baseline))

    def _measure_transformers(self, step: _Step) -> Result:
        self.say(f"{step.folder.path.name}: scoring the baseline's answers")
        baseline = self.run.cell(step.entry.id).load().evidence
        questions = self.plan.workloads[step.entry.exam_id].exam.questions
        return run_transformers(step.cell, questions, baseline, step.folder.log, self.timeouts.start_s)

    def _measure_cell(self, step: _Step) -> Result:
        baseline = self._baseline_of(step.entry)
        references = [(baseline.evidence, baseline.floor)] if baseline.evidence else []
        for twin in step.entry.twins.values():
            evidence = self.run.reference(twin.id).load().evidence
            references.append((evidence, self.judge.twin_floor(twin, baseline.floor)))
        workload = self._workload(step.entry)
        if references:
            first_reference, _ = references[0]
            workload = replace(workload, waves=planned_waves(first_reference))
        stops_early = self.plan.config.early_stop and not is_lossy(step.cell, baseline.evidence)
        stop_against = references if stops_early else []
        return self._launch(step, workload, stop_against, retry=step.entry.passed_before)

    def _launch(
        self,
        step: _Step,
        workload: Workload,
        stop_against: Sequence[tuple[Evidence, Floor]] = (),
        retry: bool = False,
    ) -> Result:
        """Stops at the first alarm against one of `stop_against`. With `retry`, a crash is tried once more."""
        cell = self._on_own_devices(step.cell)
        workload = replace(workload, on_phase=partial(self._say_phase, step))

        def attempt() -> Result:
            watches = [Watch(reference, floor, self.plan.manifest.rules) for reference, floor in stop_against]

            def should_stop(answer: Sample | ProbeBatchResult) -> bool:
                return any(watch(answer) for watch in watches)

            return run_cell(cell, workload, should_stop, self.launchers, step.folder.log, self.timeouts)

        return _retrying_a_crash(attempt) if retry else attempt()

    def _on_own_devices(self, cell: Cell) -> Cell:
        if not self.confined:
            return cell
        env = {name: value for name, value in cell.env.items() if name != VISIBLE}
        return replace(cell, devices=None, env=env)

    def _say_phase(self, step: _Step, phase: str) -> None:
        self.say(f"{step.name}: {phase}")


def _retrying_a_crash(attempt: Callable[[], Result]) -> Result:
    """Only a crash that repeats is a regression."""
    first = attempt()
    if not first.crashes:
        return first
    second = attempt()
    return replace(second, crashes=first.crashes + second.crashes) if second.crashes else second
