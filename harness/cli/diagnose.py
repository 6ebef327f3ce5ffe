"""Reduce a failing cell or command line, name the likely fault, and write a bundle for a bug report."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from harness.util.errors import EXIT_NO_VERDICT, EXIT_REGRESSION, UsageError
from harness.util.files import digest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("cell_dir", nargs="?", type=Path, metavar="CELL_DIR")
    source.add_argument("--serve", metavar="COMMAND", help='start from a command line: "ENV=1 vllm serve MODEL ..."')
    parser.add_argument("--out", type=Path, help="the bundle's folder (default: in the cell's, or under reports/)")
    parser.add_argument("--minutes", type=float, help="stop reducing after this long (default: 5, or 60 with a GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from harness.diagnose.bundle import in_words
    from harness.diagnose.case import case_of_cell
    from harness.diagnose.commands import parse_command
    from harness.diagnose.from_command import case_of_command
    from harness.diagnose.main import diagnose
    from harness.engine.build import gpus
    from harness.engine.launchers import Launchers

    minutes = (60 if gpus() else 5) if args.minutes is None else args.minutes
    if not minutes > 0:
        raise UsageError("--minutes must be above 0")
    if args.cell_dir:
        case = case_of_cell(args.cell_dir)
        find_case, out = (lambda _: case), args.out or args.cell_dir / "bundle"
    else:
        command = parse_command(args.serve)
        find_case = partial(case_of_command, command)
        out = args.out or Path("reports", f"bundle-{digest(command.shell())[:8]}")
    out.mkdir(parents=True, exist_ok=True)
    with Launchers() as launchers:
        summary = diagnose(find_case, out, launchers, minutes * 60, partial(print, file=sys.stderr))
    found = summary["status"] == "regression"
    if args.json:
        print(json.dumps(summary))
    else:
        print(f"{in_words(summary)}\nBundle:    {out}" if found else f"{summary['status']}: {summary['reason']}")
    return EXIT_REGRESSION if found else EXIT_NO_VERDICT
