"""Runs a plan through workers: each baseline first, then the cells that share it."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from queue import Empty, Queue
from threading import Thread

from harness.config.parallelism import width
from harness.core.cell import Result
from harness.engine.launchers import Launchers
from harness.store.records import Entry
from harness.sweep.plan import SweepPlan, now
from harness.sweep.progress import Progress, Say, quiet
from harness.sweep.runner import Runner
from harness.sweep.workers.cluster import Submit, cluster
from harness.sweep.workers.job_spec import write_brief
from harness.sweep.workers.jobs import JobFolder, job_folder, run_job
from harness.sweep.workers.placement import on_hardware, placed_manifest
from harness.util.credentials import blank
from harness.util.errors import UsageError

PHASE_POLL_S = 1


class Dispatcher:
    """The kind of hardware that a job landed on is known only once it has started. The manifest follows.

    A job is named by its entry's position in the plan, because the entry's id depends on that hardware.
    """

    def __init__(self, plan: SweepPlan, progress: Progress, say: Say = quiet) -> None:
        self.plan = plan
        self.progress = progress
        self.say = say
        self.entries = plan.manifest.entries
        self.placed: dict[int, str] = {}  # The kind of hardware, by position.
        # These runners only read and store results. They start no engine.
        self.runner_for = cache(lambda kind: Runner(on_hardware(plan, kind), Launchers(), progress))

    def execute(self) -> None:
        config = self.plan.config
        self.runner_for(self.plan.manifest.hardware).store_inputs()
        self._find_stored()
        self.plan.run.save_manifest(placed_manifest(self.plan, self.placed), remeasure=config.remeasure)
        for position in sorted(self.placed):
            runner, entry = self._as_placed(position)
            runner.announce(entry, stored=True)
        if len(self.placed) == len(self.entries):
            return
        with ExitStack() as stack:
            jobs = stack.enter_context(job_folder(self.plan.run))
            write_brief(self.plan, jobs.brief)
            submit = stack.enter_context(cluster(config, jobs)) if config.cluster else None
            stack.callback(self._save_placements, jobs)
            self._run_jobs(jobs, submit or (lambda position, _: run_job(jobs, position, {})))

    def _as_placed(self, position: int) -> tuple[Runner, Entry]:
        runner = self.runner_for(self.placed[position])
        return runner, runner.plan.manifest.entries[position]

    def _find_stored(self) -> None:
        kinds = [self.plan.manifest.hardware]
        with suppress(UsageError):
            kinds += [entry.hardware for entry in self.plan.run.manifest().entries if entry.hardware]
        for kind in dict.fromkeys(kinds):
            runner = self.runner_for(kind)
            unfinished: set[str] = set()
            for position, entry in enumerate(runner.plan.manifest.entries):
                if entry.baseline_id not in unfinished and runner.is_done(entry):
                    self.placed.setdefault(position, kind)
                else:
                    unfinished.add(entry.id)

    def _run_jobs(self, jobs: JobFolder, submit: Submit) -> None:
        waiting = [position for position in range(len(self.entries)) if position not in self.placed]
        running: set[int] = set()
        ended: Queue[tuple[int, Result | None]] = Queue()  # With a result only if no worker stored one.

        def attend(position: int) -> None:
            try:
                submit(position, self.entries[position].cell)
                ended.put((position, None))
            except Exception as error:  # Each Hydra launcher has errors of its own.
                cause = " ".join(blank(str(error)).split())[:400] or type(error).__name__
                ended.put(
                    (position, Result("error", f"its worker was lost: {cause}", log_tail=jobs.log_tail(position)))
                )

        while waiting or running:
            unfinished = {self.entries[position].id for position in (*waiting, *running)}
            ready = [position for position in waiting if self.entries[position].baseline_id not in unfinished]
            for position in ready[: width(self.plan.config) - len(running)]:
                waiting.remove(position)
                running.add(position)
                if result := self.plan.without_launch(self.entries[position].id):
                    ended.put((position, result))
                else:
                    self.say(f"{self.entries[position].id}: waiting for a worker")
                    Thread(target=attend, args=(position,), daemon=True).start()
            self.progress.started(f"{len(running)} running")
            ending = None
            while ending is None:
                with suppress(Empty):
                    ending = ended.get(timeout=PHASE_POLL_S)
                for phase in jobs.take_phases():
                    self.say(phase)
            position, failure = ending
            running.remove(position)
            self._finish(jobs, position, failure)

    def _save_placements(self, jobs: JobFolder) -> None:
        for position in range(len(self.entries)):
            if kind := jobs.placement(position):
                self.placed[position] = kind
        self.plan.run.save_manifest(placed_manifest(self.plan, self.placed), amend=True)

    def _finish(self, jobs: JobFolder, position: int, failure: Result | None) -> None:
        """A job that never started is listed with the hardware of another."""
        self.placed.setdefault(position, next(iter(self.placed.values()), self.plan.manifest.hardware))
        self._save_placements(jobs)
        runner, entry = self._as_placed(position)
        if failure:
            runner.store_failure(entry, replace(failure, finished_at=now()))
        runner.announce(entry, stored=False)
