"""Reduce a failing cell or command line, name the likely fault, and write a bundle for a bug report."""

import argparse
import json
from pathlib import Path

from harness.api.diagnose import diagnose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("cell_dir", nargs="?", type=Path, metavar="CELL_DIR")
    source.add_argument("--serve", metavar="COMMAND", help='start from a command line: "ENV=1 vllm serve MODEL ..."')
    parser.add_argument("--out", type=Path, help="the bundle's folder (default: in the cell's, or under reports/)")
    parser.add_argument("--minutes", type=float, help="stop reducing after this long (default: 5, or 60 with a GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    result = diagnose(args.cell_dir, serve=args.serve, out=args.out, minutes=args.minutes)
    if args.json:
        print(json.dumps(result.details))
    elif "bundle" in result.details:
        from harness.diagnose.words import in_words

        print(in_words(result.details))
        print(f"Bundle:    {result.details['bundle']}")
    else:
        print(f"{result.status}: {result.reason}")
    return result.exit_code
