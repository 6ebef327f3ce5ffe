"""Runs a plan through workers: each family's baseline first, then its cells."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from queue import Queue
from threading import Thread

from harness.config.parallelism import width
from harness.core.cell import Result
from harness.engine.launchers import Launchers
from harness.store.records import Entry
from harness.sweep.plan import SweepPlan, now
from harness.sweep.progress import Progress
from harness.sweep.runner import Runner
from harness.sweep.workers.cluster import Submit, cluster
from harness.sweep.workers.job_spec import write_brief
from harness.sweep.workers.jobs import JobFolder, job_folder, run_job
from harness.sweep.workers.placement import on_hardware, placed_manifest
from harness.util.credentials import blank
from harness.util.errors import UsageError


class Dispatcher:
    """The kind of hardware that a job landed on is known only once it has started. The manifest follows."""

    def __init__(self, plan: SweepPlan, progress: Progress) -> None:
        self.plan, self.progress, self.entries = plan, progress, plan.manifest.entries
        self.placed: dict[int, str] = {}
        self.runner = cache(lambda kind: Runner(on_hardware(plan, kind), Launchers(), progress))

    def _on(self, position: int, kind: str) -> tuple[Runner, Entry]:
        runner = self.runner(kind)
        return runner, runner.plan.manifest.entries[position]

    def _find_stored(self) -> None:
        kinds = [self.plan.manifest.hardware]
        with suppress(UsageError):
            kinds += [entry.hardware for entry in self.plan.run.manifest().entries if entry.hardware]
        for position in range(len(self.entries)):
            for kind in dict.fromkeys(kinds):
                runner, entry = self._on(position, kind)
                if position not in self.placed and runner.is_done(entry):
                    self.placed[position] = kind

    def execute(self) -> None:
        self.runner(self.plan.manifest.hardware).store_inputs()
        self._find_stored()
        self.plan.run.save_manifest(placed_manifest(self.plan, self.placed), remeasure=self.plan.config.remeasure)
        for position, kind in sorted(self.placed.items()):
            runner, entry = self._on(position, kind)
            runner.announce(entry, stored=True)
        if len(self.placed) == len(self.entries):
            return
        with ExitStack() as stack:
            jobs = stack.enter_context(job_folder(self.plan.run))
            write_brief(self.plan, jobs.brief)
            config = self.plan.config
            submit = stack.enter_context(cluster(config, jobs)) if config.cluster else None
            stack.callback(self._save_placements, jobs)
            for position, failure in self._run(jobs, submit or (lambda position, _: run_job(jobs, position, {}))):
                self._finish(jobs, position, failure)

    def _run(self, jobs: JobFolder, submit: Submit) -> Iterator[tuple[int, Result | None]]:
        """Each position as its job ends, with a result if no worker stored one."""
        waiting = deque(position for position in range(len(self.entries)) if position not in self.placed)
        ended: Queue[tuple[int, Result | None]] = Queue()
        running: set[int] = set()

        def attend(position: int) -> None:
            try:
                submit(position, self.entries[position].cell)
                ended.put((position, None))
            except Exception as error:  # Each launcher has errors of its own.
                text = " ".join(blank(str(error)).split())[:400] or type(error).__name__
                ended.put((position, Result("error", f"its worker was lost: {text}", log_tail=jobs.log_tail(position))))

        while waiting or running:
            unfinished = {self.entries[position].id for position in (*waiting, *running)}
            ready = [position for position in waiting if self.entries[position].baseline_id not in unfinished]
            for position in ready[: width(self.plan.config) - len(running)]:
                waiting.remove(position)
                running.add(position)
                if settled := self.plan.without_launch(self.entries[position].id):
                    ended.put((position, settled))
                else:
                    Thread(target=attend, args=(position,), daemon=True).start()
            self.progress.started(f"{len(running)} running")
            position, failure = ended.get()
            running.remove(position)
            yield position, failure

    def _save_placements(self, jobs: JobFolder) -> None:
        self.placed |= {at: kind for at in range(len(self.entries)) if (kind := jobs.placement(at))}
        self.plan.run.save_manifest(placed_manifest(self.plan, self.placed), amend=True)

    def _finish(self, jobs: JobFolder, position: int, failure: Result | None) -> None:
        """A job that never started is listed with the hardware of another."""
        self.placed.setdefault(position, next(iter(self.placed.values()), self.plan.manifest.hardware))
        self._save_placements(jobs)
        runner, entry = self._on(position, self.placed[position])
        if failure:
            runner.store_failure(entry, replace(failure, finished_at=now()))
        runner.announce(entry, stored=False)
