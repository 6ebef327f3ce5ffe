"""A whole sweep, from overrides to its report."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.analysis.failures import keep_failures
from harness.analysis.judged_run import JudgedRun
from harness.analysis.judging import judge_run
from harness.config.grid import Grid
from harness.config.parallelism import needs_workers, width
from harness.config.schema import SweepConfig
from harness.engine.launchers import Launchers
from harness.engine.stamps import stamps_remembered
from harness.report.figures import record
from harness.report.unfinished import mark_unfinished
from harness.report.write import write_report
from harness.sweep.destination import Destination, report_withdrawn
from harness.sweep.plan import SweepPlan, make_plan
from harness.sweep.progress import ConsoleProgress, Say
from harness.sweep.runner import Runner
from harness.sweep.workers.dispatch import Dispatcher
from harness.util.errors import EXIT_OK, UsageError

RESERVE_BYTES = 2**20


def report_folder(config: SweepConfig) -> Path:
    return Destination.of(config).report


def _index_stamp(plan: SweepPlan) -> tuple[int, int] | None:
    """Changes when the sweep writes its run.json."""
    path = plan.run.path / plan.run.index
    if not path.exists():
        return None
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns


def _report_cut_short(plan: SweepPlan, error: BaseException) -> None:
    plan.run.redate(plan.manifest.started_at)
    judged = judge_run(plan.run)
    if judged.exit_code != EXIT_OK:  # A pass would be an earlier sweep's, whose cells this one had not yet looked at.
        note = f"The sweep was cut short: {str(error) or 'interrupted'}."
        write_report(replace(judged, notes=(note, *judged.notes)), report_folder(plan.config))


@contextmanager
def _reported_if_cut_short(plan: SweepPlan) -> Iterator[None]:
    """Holds back some of the disk, so that a full one can still be reported."""
    folder = report_folder(plan.config)
    reserve = folder / ".reserve"
    earlier_index = _index_stamp(plan)
    mark_unfinished(folder, plan.manifest.name, plan.manifest.started_at)
    try:
        reserve.write_bytes(bytes(RESERVE_BYTES))
        yield
    except (KeyboardInterrupt, OSError) as error:
        reserve.unlink(missing_ok=True)
        with suppress(OSError, UsageError):
            if _index_stamp(plan) != earlier_index:
                _report_cut_short(plan, error)
        raise
    finally:
        reserve.unlink(missing_ok=True)


def _measure(plan: SweepPlan, console: Console, launchers: Launchers | None, say: Say) -> None:
    progress = ConsoleProgress(plan.manifest, console, width(plan.config))
    with _reported_if_cut_short(plan), ExitStack() as stack:
        stack.callback(progress.status.stop)
        if needs_workers(plan.config):
            Dispatcher(plan, progress, say).execute()
        else:
            launchers = launchers or stack.enter_context(Launchers(plan.config.fork))
            Runner(plan, launchers, progress, say=say).execute()
    plan.run.redate(plan.manifest.started_at)


def run_sweep(
    grid: Grid,
    console: Console,
    launchers: Launchers | None = None,
) -> JudgedRun:
    """Pass `launchers` to share vLLM's imports between several sweeps of one build."""
    config = grid.config

    def say(phase: str) -> None:
        console.print(Text(phase, style="dim"), soft_wrap=True)  # Flushes, also into a pipe.

    with report_withdrawn(Destination.of(config)):
        with stamps_remembered():
            plan = make_plan(grid, say)
        for note in plan.manifest.notes:
            console.print(Text(note, style="yellow"))
        with plan.run.locked():
            if kept := keep_failures(plan.run):
                say(f"The failures of the last run are kept in {kept}")
            _measure(plan, console, launchers, say)
            say("Judging the cells and writing the report")
            judged = judge_run(plan.run)
            write_report(judged, report_folder(config))
            with suppress(OSError):  # Only a cache: history judges a run that lacks it.
                record(plan.run, judged, report_folder(config))
    return judged
