"""Judge one stored run against another, or two outputs of lm-eval --log_samples, question by question."""

import argparse
from pathlib import Path

from harness.api.compare import compare
from harness.cli.verdict_options import add_verdict_options, print_verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE")
    parser.add_argument("new", type=Path, metavar="NEW")
    add_verdict_options(parser)


def run(args: argparse.Namespace) -> int:
    result = compare(args.base, args.new, margin=args.margin, require=args.require)
    print_verdicts(result, args.json)
    return result.exit_code
