"""Rebuild the report of a stored run."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from harness.util.errors import UsageError

if TYPE_CHECKING:
    from harness.sweep.destination import Destination

UNFINISHED = "No verdict: the report has not been rebuilt yet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, help="the report's folder (default: where the sweep put it)")


def _destination(args: argparse.Namespace) -> "Destination":
    from harness.store.records import Manifest
    from harness.store.run import RunFolder
    from harness.sweep.destination import Destination

    reports_dir = Manifest.reports_dir
    with suppress(UsageError):
        reports_dir = RunFolder(args.run_dir).reports_dir()
    return Destination(args.run_dir, args.out or Path(reports_dir, args.run_dir.resolve().name).expanduser())


def refused(args: argparse.Namespace, error: UsageError) -> None:
    _destination(args).withdraw(error)


def run(args: argparse.Namespace) -> int:
    from harness.store.run import RunFolder
    from harness.sweep.destination import report_withdrawn

    folder = RunFolder(args.run_dir)
    destination = _destination(args)
    with report_withdrawn(destination, UNFINISHED):
        folder.manifest()  # Refuses a damaged index before the slow imports.

        from harness.analysis.judging import judge_run
        from harness.report.terminal import print_summary
        from harness.report.write import write_report

        judged = judge_run(folder)
        write_report(judged, destination.report)
    print_summary(judged, Console())
    print(f"Report: {destination.report / 'index.html'}")
    return judged.exit_code
