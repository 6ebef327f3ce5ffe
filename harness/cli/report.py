"""Rebuild the report of a stored run."""

import argparse
from pathlib import Path

from rich.console import Console

from harness.api.runs import report
from harness.cli.flags import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, help="the report's folder (default: where the sweep put it)")


def run(args: argparse.Namespace) -> int:
    result = report(args.run_dir, args.out)
    judged = result.judged

    from harness.report.terminal import print_summary

    print_summary(judged, Console())
    show(f"Report: {result.report}")
    return judged.exit_code
