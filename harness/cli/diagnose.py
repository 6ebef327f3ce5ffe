"""Reduce a failing cell or command line, name the likely fault, and write a bundle for a bug report."""

import argparse
import json

from harness.api.diagnose import diagnose
from harness.cli.flags import add_flags, add_json_flag, call, show

HELP = {
    "cell_dir": "the folder of a failing cell",
    "serve": 'start from a command line instead: "ENV=1 vllm serve MODEL ..."',
    "out": "the bundle's folder; by default in the cell's, or under reports/",
    "minutes": "stop reducing after this long; by default 5, or 60 with a GPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, diagnose, HELP)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    result = call(diagnose, args)
    if args.json:
        print(json.dumps(result.details))
    elif "bundle" in result.details:
        from harness.diagnose.main import in_words

        show(in_words(result.details))
        show(f"Bundle:    {result.details['bundle']}")
    else:
        show(f"{result.status}: {result.reason}")
    return result.exit_code
