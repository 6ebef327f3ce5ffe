"""Judge one stored run or cell against another, or two outputs of lm-eval --log_samples, question by question."""

import argparse
from pathlib import Path

from harness.api.compare import compare
from harness.cli.verdict_options import add_verdict_options, print_verdicts
from harness.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE")
    parser.add_argument("new", type=Path, metavar="NEW")
    add_verdict_options(parser)
    parser.add_argument("--markdown", action="store_true", help="print the block for a pull request")


def run(args: argparse.Namespace) -> int:
    if args.markdown and args.json:
        raise UsageError("give --markdown or --json, not both")
    result = compare(args.base, args.new, margin=args.margin, require=args.require)
    if args.markdown:
        print(result.markdown, end="")
    else:
        print_verdicts(result, args.json)
    return result.exit_code
