"""Decides which stored results stand for a new measurement, beyond what their names say."""

from dataclasses import replace
from pathlib import Path

from harness.analysis.judging import Judge, JudgedBaseline, tracer_comparison
from harness.core.cell import Cell, Result
from harness.engine.logs import read_log
from harness.store.records import Entry
from harness.store.run import NOT_RUN, CellFolder, RunFolder
from harness.sweep.plan import Launch, SweepPlan, now
from harness.util.errors import UsageError
from harness.util.text import last_lines


def stored_result(folder: CellFolder) -> Result:
    try:
        return folder.load()
    except UsageError:  # A damaged cell is measured again.
        return NOT_RUN


def _cached_revision(cell: Cell) -> str | None:
    """Returns the commit that the hub's local cache now holds under the model's name."""
    if Path(cell.model).is_absolute() or any(arg.startswith("--revision") for arg in cell.args):
        return None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(cell.model, "config.json")
    if not isinstance(config, str):
        return None
    return Path(config).parent.name


def is_current(cell: Cell, result: Result) -> bool:
    """Rules out an error, an older model, and a refusal that may have been for want of a GPU."""
    if result.state != "measured":
        return result.state == "unsupported" and result.seconds > 0
    geometry = result.evidence.geometry
    if not (geometry and geometry.model_revision):
        return True
    return _cached_revision(cell) in (None, geometry.model_revision)


def tracer_stands_for_cell(tracer: Result) -> bool:
    """Says whether this tracer ran with all that its cell has, so that the cell needs no probes."""
    return tracer.trace is not None and not tracer.trace.not_mirrored


class StoredResults:
    """Knows what a run's folder already holds of a plan."""

    def __init__(self, plan: SweepPlan) -> None:
        self.plan = plan
        self.run = plan.run
        self.judge = Judge(plan.run, plan.manifest.rules)
        self._baselines: dict[str, JudgedBaseline] = {}
        self._kept: dict[CellFolder, str] = {}  # The status of each result that is reused.

    def keeps(self, launch: Launch) -> bool:
        """Says whether the launch's stored result stands, so that it need not run."""
        if launch.folder in self._kept:
            return True
        result = stored_result(launch.folder)
        if self.plan.config.remeasure and result.finished_at < self.plan.manifest.started_at:
            return False
        if not is_current(launch.cell, result) or not self._is_complete(launch, result):
            return False
        status = self.status(launch, result)
        # A cell that was stopped early is complete only while the alarm that stopped it stands.
        would_stop_again = self.plan.config.early_stop and status == "regression"
        if result.evidence.stopped_early and not would_stop_again:
            return False
        self._kept[launch.folder] = status
        return True

    def keeps_all(self, entry: Entry) -> bool:
        return all(self.keeps(launch) for launch in self.plan.launches(entry))

    def status(self, launch: Launch, result: Result) -> str:
        if launch.folder in self._kept:
            return self._kept[launch.folder]
        if launch.role == "tracer":
            return tracer_comparison(result).status
        if launch.role == "cell":
            return self.judge.cell(launch.entry, result, self.baseline_of(launch.entry)).status
        return result.state

    def baseline_of(self, entry: Entry) -> JudgedBaseline:
        baseline = self.plan.manifest.baseline_of(entry)
        judged = self._baselines.get(baseline.id)
        if not (judged and judged.evidence):  # Another worker may have measured it since.
            judged = self.judge.baseline(baseline, stored_result(self.run.cell(baseline.id)))
            self._baselines[baseline.id] = judged
        return judged

    def needs_probes(self, baseline: Entry) -> bool:
        """Says whether any cell is to be compared with this baseline on the probes."""
        if self.plan.config.probes.enabled is not None:
            return self.plan.config.probes.enabled
        for entry in self.plan.manifest.entries:
            if baseline.id not in (entry.id, entry.baseline_id) or entry.id in self.plan.refusals:
                continue
            if not entry.checks.tracer:
                return True
            tracer = stored_result(self.run.tracer(entry))
            if tracer_stands_for_cell(tracer):
                continue
            # An engine that refused the tracer, or died of it, will do so with the model too.
            engine_failed = tracer.command and not tracer.trace
            if not engine_failed or stored_result(self.run.cell(entry.id)).evidence.waves:
                return True
        return False

    def _is_complete(self, launch: Launch, result: Result) -> bool:
        entry = launch.entry
        if launch.role == "cell":
            return not self.judge.missing_part(entry, result, self.baseline_of(entry).evidence)
        if launch.role in ("tracer", "transformers") or result.state != "measured":
            return True
        return bool(result.evidence.waves) or not self.needs_probes(entry)

    def borrow_baseline(self, entry: Entry) -> None:
        """Copies this very baseline, with its tracer and references, from a run beside this one."""
        if not self.plan.config.reuse_baselines or self.plan.config.remeasure:
            return
        if stored_result(self.run.cell(entry.id)).state == "measured":
            return
        for path in sorted(self.run.path.parent.iterdir(), reverse=True):
            other = RunFolder(path)
            baseline = stored_result(other.cell(entry.id))
            if baseline.state != "measured" or not is_current(entry.cell, baseline):
                continue
            for theirs in replace(self.plan, run=other).launches(entry):
                if stored_result(theirs.folder).state == "measured":
                    ours = CellFolder(self.run.path / theirs.folder.path.relative_to(path))
                    ours.copy_from(theirs.folder)
            return

    def store_failure(self, entry: Entry, failure: Result) -> None:
        """Stores why an entry was not measured, in its tracer and its next unfinished launch."""
        for launch in self.plan.launches(entry):
            folder = launch.folder
            finished_at = stored_result(folder).finished_at
            if finished_at >= self.plan.manifest.started_at or self.keeps(launch):
                continue
            if finished_at or not folder.log.exists():  # No log there is of this launch.
                folder.begin(launch.cell)
            log_tail = last_lines(read_log(folder.log)) or failure.log_tail
            folder.save(replace(failure, log_tail=log_tail, finished_at=now()))
            if launch.role != "tracer":
                return
