"""A whole sweep, from overrides to its report."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.engine.launchers import Launchers
from harness.outcome import JudgedRun
from harness.report.write import write_report
from harness.sweep.families import Family
from harness.sweep.judging import judge_run
from harness.sweep.plan import make_plan
from harness.sweep.progress import ConsoleProgress
from harness.sweep.runner import Runner
from harness.sweep.schema import SweepConfig


def report_folder(config: SweepConfig) -> Path:
    return Path(config.reports_dir, config.name).expanduser()


def run_sweep(
    config: SweepConfig,
    families: Sequence[Family],
    overrides: Sequence[str],
    console: Console,
    launchers: Launchers | None = None,
) -> JudgedRun:
    """Pass `launchers` to share vLLM's imports between several sweeps."""
    plan = make_plan(config, families, overrides)
    for note in plan.manifest.notes:
        console.print(Text(note, style="yellow"))
    progress = ConsoleProgress(plan.manifest, console)
    with ExitStack() as stack:
        stack.enter_context(plan.run.locked())
        report_folder(config).mkdir(parents=True, exist_ok=True)
        # An interrupted sweep must not leave the last one's status for CI to read.
        (report_folder(config) / "status.json").unlink(missing_ok=True)
        stack.callback(progress.status.stop)
        Runner(plan, launchers or stack.enter_context(Launchers(config.fork)), progress).execute()
        judged = judge_run(plan.run)
        write_report(judged, report_folder(config))
    return judged
