"""Runs a whole sweep: plans it, measures it, judges it and writes its report."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.analysis.failures import keep_failures
from harness.analysis.judged_run import JudgedRun
from harness.analysis.judging import judge_run
from harness.config.grid import Grid
from harness.config.parallelism import needs_workers, width
from harness.engine.launchers import Launchers
from harness.engine.stamps import stamps_remembered
from harness.report.figures import record
from harness.report.write import write_report
from harness.sweep.destination import Destination
from harness.sweep.plan import SweepPlan, make_plan
from harness.sweep.progress import ConsoleProgress
from harness.sweep.runner import Runner
from harness.sweep.workers.dispatch import Dispatcher
from harness.util.errors import EXIT_OK, UsageError

RESERVE_BYTES = 2**20


@contextmanager
def _reported_if_cut_short(plan: SweepPlan, report: Path) -> Iterator[None]:
    """Reports what is stored after an interrupt, or on a full disk, for which it reserves room."""
    reserve = report / ".reserve"
    try:
        reserve.write_bytes(bytes(RESERVE_BYTES))
        yield
    except (KeyboardInterrupt, OSError) as error:
        reserve.unlink(missing_ok=True)
        with suppress(OSError, UsageError):
            plan.run.redate(plan.manifest.started_at)
            judged = judge_run(plan.run)
            # A pass would be an earlier sweep's, whose cells this one had not yet looked at.
            if judged.exit_code != EXIT_OK:
                note = f"The sweep was cut short: {str(error) or 'interrupted'}."
                write_report(replace(judged, notes=(note, *judged.notes)), report)
        raise
    finally:
        reserve.unlink(missing_ok=True)


def _measure(plan: SweepPlan, report: Path, launchers: Launchers, progress: ConsoleProgress) -> None:
    progress.launches = plan.count_launches()
    progress.at_once = width(plan.config)
    dispatcher = None
    manifest = plan.manifest
    plan.store_inputs()
    if needs_workers(plan.config):
        dispatcher = Dispatcher(plan, progress)
        manifest = dispatcher.manifest()
    plan.run.save_manifest(manifest, remeasure=plan.config.remeasure)
    try:
        with _reported_if_cut_short(plan, report):
            if dispatcher:
                dispatcher.run()
            else:
                Runner(plan, launchers, progress).run(*manifest.entries)
    finally:
        progress.live_line.stop()
    plan.run.redate(plan.manifest.started_at)


def run_sweep(grid: Grid, console: Console, launchers: Launchers, command: str | None = None) -> JudgedRun:
    destination = Destination.of(grid.config)
    progress = ConsoleProgress(console)
    with stamps_remembered():
        plan = make_plan(grid, command or grid.command, progress.say)
    for note in plan.manifest.notes:
        console.print(Text(note, style="yellow"))

    with plan.run.locked():
        destination.write_no_verdict()
        if kept := keep_failures(plan.run):
            progress.say(f"The failures of the last run are kept in {kept}")
        _measure(plan, destination.report, launchers, progress)
        progress.say("Judging the cells and writing the report")
        judged = judge_run(plan.run)
        write_report(judged, destination.report)
        with suppress(OSError):  # This is only a cache: history judges a run that lacks it.
            record(plan.run, judged, destination.report)
    return judged
