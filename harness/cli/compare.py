"""Judge one stored run or cell against another, or two outputs of lm-eval --log_samples, question by question."""

import argparse

from harness.api.compare import compare
from harness.cli.flags import add_flags, add_json_flag, call, show
from harness.cli.verdicts import VERDICT_HELP, print_verdicts
from harness.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, compare, VERDICT_HELP | {"base": "the reference", "new": "what is judged"})
    add_json_flag(parser)
    parser.add_argument("--markdown", action="store_true", help="print the block for a pull request")


def run(args: argparse.Namespace) -> int:
    if args.markdown and args.json:
        raise UsageError("give --markdown or --json, not both")
    result = call(compare, args)
    if args.markdown:
        show(result.markdown.removesuffix("\n"))
    else:
        print_verdicts(result, args.json)
    return result.exit_code
