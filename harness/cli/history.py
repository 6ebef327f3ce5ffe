"""Plot each cell over stored runs, and name the first bad run and what changed in it."""

import argparse
import json
from pathlib import Path

from harness.api.history import REPORT_DIR, RUNS_DIR, history, refuse_history
from harness.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs_dirs",
        nargs="*",
        type=Path,
        default=[RUNS_DIR],
        metavar="RUNS_DIR",
        help="a run, or a folder with runs up to two levels below it (default: runs)",
    )
    parser.add_argument("--out", type=Path, default=REPORT_DIR, help="the page's folder (default: %(default)s)")
    parser.add_argument("--since", metavar="DATE", help="leave out earlier runs, and so accept the steps in them")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def refused(args: argparse.Namespace, error: UsageError) -> None:
    refuse_history(args.out, error)


def run(args: argparse.Namespace) -> int:
    result = history(*args.runs_dirs, out=args.out, since=args.since)
    if args.json:
        print(json.dumps(result.details))
    else:
        print(result.text)
        print(f"Page: {result.report}")
    return result.exit_code
