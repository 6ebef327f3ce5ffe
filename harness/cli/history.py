"""Plot each cell over stored runs, and name the first bad run and what changed in it."""

import argparse
import json

from harness.api.history import history
from harness.cli.flags import add_flags, add_json_flag, call, show

HELP = {
    "runs_dirs": "a run, or a folder with runs up to two levels below it (default: runs)",
    "out": "the page's folder",
    "since": "a date: leave out earlier runs, and so accept the steps in them",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, history, HELP)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    result = call(history, args)
    if args.json:
        print(json.dumps(result.details))
    else:
        show(result.text)
        show(f"Page: {result.report}")
    return result.exit_code
