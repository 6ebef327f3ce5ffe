"""Runs a plan through workers: each baseline first, then the cells that share it."""

from contextlib import ExitStack, suppress
from functools import cache
from queue import Empty, Queue
from threading import Thread

from harness.config.parallelism import width
from harness.core.cell import Result
from harness.store.records import Manifest
from harness.sweep.plan import SweepPlan
from harness.sweep.progress import Progress
from harness.sweep.reuse import StoredResults, stored_result
from harness.sweep.workers.cluster import Submit, cluster
from harness.sweep.workers.jobs import JobFolder, job_folder, run_job
from harness.sweep.workers.placement import on_hardware, placed_manifest
from harness.sweep.workers.worker import JobSpec
from harness.util.credentials import blank
from harness.util.errors import UsageError
from harness.util.text import one_line

PHASE_POLL_S = 1
CAUSE_CHARS = 400


class Dispatcher:
    """Submits the jobs, and updates the manifest with the kind of hardware that each has landed on.

    A job is named by its entry's position, because the entry's id depends on that hardware.
    """

    def __init__(self, plan: SweepPlan, progress: Progress) -> None:
        self.plan = plan
        self.progress = progress
        self.entries = plan.manifest.entries
        self.placed: dict[int, str] = {}  # The kind of hardware, by position.
        self.stored_on = cache(lambda kind: StoredResults(on_hardware(plan, kind)))
        # Each job's position as it ends, with a result only if no worker stored one.
        self.ended: Queue[tuple[int, Result | None]] = Queue()
        self._place_stored()

    def manifest(self) -> Manifest:
        return placed_manifest(self.plan, self.placed)

    def run(self) -> None:
        for position in sorted(self.placed):
            self._announce(position, is_stored=True)
        if len(self.placed) == len(self.entries):
            return
        with ExitStack() as stack:
            jobs = stack.enter_context(job_folder(self.plan.run))
            JobSpec.of(self.plan).write(jobs.spec)
            submit: Submit = lambda position, _: run_job(jobs, position, {})  # noqa: E731
            if self.plan.config.cluster:
                submit = stack.enter_context(cluster(self.plan.config, jobs))
            stack.callback(self._save_placements, jobs)
            self._run_jobs(jobs, submit)

    def _place_stored(self) -> None:
        """Finds the entries that are complete on this hardware, or on an earlier sweep's."""
        kinds = [self.plan.manifest.hardware]
        with suppress(UsageError):
            kinds += [entry.hardware for entry in self.plan.run.manifest().entries if entry.hardware]
        for kind in dict.fromkeys(kinds):
            stored = self.stored_on(kind)
            unfinished: set[str] = set()
            for position, entry in enumerate(stored.plan.manifest.entries):
                if entry.baseline_id not in unfinished and stored.keeps_all(entry):
                    self.placed.setdefault(position, kind)
                else:
                    unfinished.add(entry.id)

    def _run_jobs(self, jobs: JobFolder, submit: Submit) -> None:
        waiting = [position for position in range(len(self.entries)) if position not in self.placed]
        running: set[int] = set()
        while waiting or running:
            unfinished = {self.entries[position].id for position in (*waiting, *running)}
            ready = [position for position in waiting if self.entries[position].baseline_id not in unfinished]
            free_slots = width(self.plan.config) - len(running)
            for position in ready[:free_slots]:
                waiting.remove(position)
                running.add(position)
                Thread(target=self._attend, args=(jobs, submit, position), daemon=True).start()
            self.progress.started(f"{len(running)} running")
            position, failure = self._next_ending(jobs)
            running.remove(position)
            self._finish(jobs, position, failure)

    def _attend(self, jobs: JobFolder, submit: Submit, position: int) -> None:
        entry = self.entries[position]
        failure = self.plan.result_without_launch(entry)
        try:
            if failure is None:
                self.progress.say(f"{entry.id}: waiting for a worker")
                submit(position, entry.cell)
        except Exception as error:  # Each Hydra launcher has errors of its own.
            cause = one_line(blank(str(error)), CAUSE_CHARS) or type(error).__name__
            failure = Result("error", f"its worker was lost: {cause}", log_tail=jobs.log_tail(position))
        self.ended.put((position, failure))

    def _next_ending(self, jobs: JobFolder) -> tuple[int, Result | None]:
        """Waits for a job to end, and meanwhile prints the workers' phases."""
        ending = None
        while ending is None:
            with suppress(Empty):
                ending = self.ended.get(timeout=PHASE_POLL_S)
            phases = list(jobs.take_phases())
            for phase in phases:
                self.progress.say(phase)
            if phases:  # A worker that keeps a crash has to find its cell in the manifest.
                self._save_placements(jobs)
        return ending

    def _save_placements(self, jobs: JobFolder) -> None:
        for position in range(len(self.entries)):
            if kind := jobs.placement(position):
                self.placed[position] = kind
        self.plan.run.save_manifest(self.manifest(), amend=True)

    def _finish(self, jobs: JobFolder, position: int, failure: Result | None) -> None:
        # A job that never started is listed with the hardware of another.
        known_kind = next(iter(self.placed.values()), self.plan.manifest.hardware)
        self.placed.setdefault(position, known_kind)
        self._save_placements(jobs)
        if failure:
            stored = self.stored_on(self.placed[position])
            stored.store_failure(stored.plan.manifest.entries[position], failure)
        self._announce(position, is_stored=False)

    def _announce(self, position: int, is_stored: bool) -> None:
        stored = self.stored_on(self.placed[position])
        for launch in stored.plan.launches(stored.plan.manifest.entries[position]):
            result = stored_result(launch.folder)
            self.progress.finished(launch.name, stored.status(launch, result), result, is_stored)
