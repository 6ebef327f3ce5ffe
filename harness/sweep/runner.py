"""Runs the two checks of a plan's cells, one cell at a time. Stored results are kept."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness.analysis.judging import is_lossy
from harness.checks.evaluation import run_evaluation
from harness.checks.tracer import run_tracer
from harness.checks.turns import Standby, Turns
from harness.core.cell import Cell, Result
from harness.core.evidence import BASELINE, Evidence, ProbeBatchResult, Sample
from harness.engine.devices import VISIBLE, driver
from harness.engine.launchers import Launchers
from harness.engine.oracle import run_transformers
from harness.engine.server import Timeouts
from harness.evals.session import EvalWorkload, planned_batches
from harness.store.failures import keep_cells
from harness.store.records import Entry
from harness.sweep.budget import BudgetSpent, time_limit
from harness.sweep.new_version import VersionCheck
from harness.sweep.plan import Launch, SweepPlan, now
from harness.sweep.progress import Progress
from harness.sweep.reuse import StoredResults, stored_result, tracer_stands_for_cell
from harness.verdict.divergence import Watch
from harness.verdict.floor import Floor


def _without_devices(cell: Cell) -> Cell:
    env = {name: value for name, value in cell.env.items() if name != VISIBLE}
    prefill = cell.prefill and _without_devices(cell.prefill)
    return replace(cell, devices=None, env=env, prefill=prefill)


class Runner:
    """Launches engines. A `confined` runner's process already sees only its own devices."""

    def __init__(self, plan: SweepPlan, launchers: Launchers, progress: Progress, confined: bool = False) -> None:
        self.plan = plan
        self.launchers = launchers
        self.progress = progress
        self.confined = confined
        self.stored = StoredResults(plan)
        self.timeouts = Timeouts(plan.config.start_timeout_s, plan.config.request_timeout_s)
        self.version_check = VersionCheck(launchers, self.timeouts)
        self.standby = Standby(launchers, self.timeouts)

    def run(self, *entries: Entry) -> None:
        """Runs all tracers first: they are quick, and they show which cells need probes."""
        for entry in entries:
            if entry.is_baseline:
                self.stored.borrow_baseline(entry)
            if entry.checks.tracer:
                self._reuse_or_launch(self.plan.tracer_launch(entry))
        try:
            for entry in entries:
                self.standby.stop_all(but=None if entry.is_baseline else BASELINE)
                for launch in self.plan.evaluation_launches(entry):
                    self._reuse_or_launch(launch)
        finally:
            self.standby.stop_all()

    def _reuse_or_launch(self, launch: Launch) -> None:
        is_kept = self.stored.keeps(launch)
        if is_kept:
            result = launch.folder.summary()
        else:
            self.progress.started(launch.name)
            result = self._launch_and_store(launch)
        self.progress.finished(launch.name, self.stored.status(launch, result), result, is_kept)

    def _launch_and_store(self, launch: Launch) -> Result:
        launch.folder.begin(launch.cell)
        try:
            result = self.plan.result_without_launch(launch.entry)
            result = result or self._launch_within_budget(launch)
            result = replace(result, finished_at=now())
            if launch.cell.platform == "gpu":
                result = replace(result, driver=driver())
            launch.folder.save(result)
        except (KeyboardInterrupt, OSError) as error:
            with suppress(OSError):
                reason = f"{str(error) or 'interrupted'}. The same command carries on"
                launch.folder.save(launch.error(reason))
            raise
        return result

    def _launch_within_budget(self, launch: Launch) -> Result:
        try:
            with time_limit(self.plan.seconds_left()):
                return self._launch_retrying_a_crash(launch)
        except BudgetSpent:
            return launch.error(f"stopped: {self.plan.spent_budget}")

    def _launch_retrying_a_crash(self, launch: Launch) -> Result:
        """Tries once more if a cell that passed before crashes. Only a repeated crash counts."""
        first = self._launch(launch)
        if not (first.crashes and launch.entry.passed_before) or launch.role == "floor":
            return first
        launch.folder.save(replace(first, finished_at=now()))
        keep_cells(self.plan.run, [launch.entry.id])
        launch.folder.begin(launch.cell)
        second = self._launch(launch)
        if second.crashes:
            return replace(second, crashes=first.crashes + second.crashes)
        return second

    def _launch(self, launch: Launch) -> Result:
        if self.confined:
            launch = replace(launch, cell=_without_devices(launch.cell))
        say = partial(self._say, launch)
        if problem := self.version_check.problem(launch.cell, launch.folder, say):
            return Result("error", problem)
        if launch.role == "tracer":
            settings = self.plan.config.tracer
            if launch.entry.known_failures:  # A failure that is excused must not hide a later one.
                settings = replace(settings, full_map=True)
            return run_tracer(launch.cell, settings, self.launchers, launch.folder, self.timeouts, say)
        if launch.role == "baseline":
            return self._evaluate(launch, self._workload(launch.entry), [])
        if launch.role == "cell":
            return self._evaluate_cell(launch)

        baseline = self.plan.run.cell(launch.entry.id).load().evidence
        workload = self._workload(launch.entry)
        if launch.role == "floor":
            return self._evaluate(launch, workload.for_floor(baseline), [])
        self._say(launch, "scoring the baseline's answers")
        questions = workload.question_set.questions
        return run_transformers(launch.cell, questions, baseline, launch.folder.log, self.timeouts.start_s)

    def _workload(self, entry: Entry) -> EvalWorkload:
        """Adds the probes where no tracer stands for a cell, unless the user has decided."""
        workload = self.plan.workloads[entry.exam_id]
        if workload.probes.enabled is not None:
            return workload
        tracer = stored_result(self.plan.run.tracer(entry))
        traced = entry.checks.tracer and tracer_stands_for_cell(tracer)
        probes = replace(workload.probes, enabled=not traced)
        # A traced baseline answers for its cells alone, and need not fill its own pool.
        if entry.is_baseline and traced:
            probes = replace(probes, enabled=self.stored.needs_probes(entry), max_tour_tokens=0)
        return replace(workload, probes=probes)

    def _evaluate_cell(self, launch: Launch) -> Result:
        baseline = self.stored.baseline_of(launch.entry)
        references = []
        if baseline.evidence:
            references.append((baseline.evidence, baseline.floor))
        for twin in launch.entry.twins.values():
            evidence = self.plan.run.reference(twin.id).load().evidence
            references.append((evidence, self.stored.judge.twin_floor(twin, baseline.floor)))

        workload = self._workload(launch.entry)
        if references:
            first_reference, _ = references[0]
            workload = replace(workload, batches=planned_batches(first_reference))
        if not self.plan.config.early_stop or is_lossy(launch.cell, baseline.evidence):
            references = []
        return self._evaluate(launch, workload, references)

    def _evaluate(self, launch: Launch, workload: EvalWorkload, references: list[tuple[Evidence, Floor]]) -> Result:
        """Evaluates the real model, and stops at the first alarm against any reference."""
        rules = self.plan.manifest.rules
        watches = [Watch(evidence, floor, rules) for evidence, floor in references]

        def should_stop(answer: Sample | ProbeBatchResult) -> bool:
            return any(watch(answer) for watch in watches)

        workload = replace(workload, on_phase=partial(self._say, launch))
        log = launch.folder.log
        turns = self._turns(launch)
        return run_evaluation(launch.cell, workload, should_stop, self.launchers, log, self.timeouts, turns)

    def _turns(self, launch: Launch) -> Turns | None:
        """Prepares the launch's timings, against its baseline and against a twin that can be started again."""
        entry = launch.entry
        settings = self.plan.config.timing
        if launch.role == "floor" or not settings.concurrency:
            return None
        references = {}
        if entry.baseline_id and not entry.canary and self.stored.baseline_of(entry).evidence:
            references[BASELINE] = self.plan.manifest.baseline_of(entry).cell
        if entry.twin and entry.twin.restartable and entry.twin.same_hardware:
            twin = self.plan.run.reference(entry.twin.id).configuration()
            references[entry.twin.id] = replace(twin, devices=entry.cell.devices)
        if self.confined:
            references = {name: _without_devices(cell) for name, cell in references.items()}
        say = partial(self._say, launch)
        folder = launch.folder.path
        return Turns(launch.cell, references, settings, self.standby, folder, say, entry.is_baseline)

    def _say(self, launch: Launch, phase: str) -> None:
        self.progress.say(f"{launch.name}: {phase}")
