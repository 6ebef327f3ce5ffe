"""Rebuild the report of a stored run."""

import argparse
from pathlib import Path

from rich.console import Console

from harness.api.runs import rebuild_report, report_destination
from harness.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, help="the report's folder (default: where the sweep put it)")


def refused(args: argparse.Namespace, error: UsageError) -> None:
    report_destination(args.run_dir, args.out).withdraw(error)


def run(args: argparse.Namespace) -> int:
    destination = report_destination(args.run_dir, args.out)
    judged = rebuild_report(destination)

    from harness.report.terminal import print_summary

    print_summary(judged, Console())
    print(f"Report: {destination.report / 'index.html'}")
    return judged.exit_code
