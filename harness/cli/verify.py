"""Check a KV cache exactly, in seconds, with a tracer model: each cell of a grid, or a server that is running."""

import argparse
import json

from harness.api.verdicts import VerdictResult
from harness.api.verify import verify
from harness.cli import sweep
from harness.cli.flags import add_flags, add_json_flag, call
from harness.cli.verdicts import print_verdicts

HELP = {
    "minutes": "go on drawing requests for this long a cell, or until one is wrong",
    "seed": "of the workload",
    "url": "a server that is already running; its key, if any, is read from KVHARNESS_API_KEY",
    "tracer": "with --url: the folder that it serves, written by `kvharness tracer`",
    "out": "with --url: the folder for a failure's replay script",
    "concurrency": "with --url: the most requests at once",
    "timeout": "with --url: the longest wait for a token",
    "allow_reset": "with --url: preempt through vLLM's development route, which disturbs other users",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`kvharness sweep --help` lists the overrides."
    add_flags(parser, verify, sweep.HELP | HELP)
    parser.add_argument("--model", help="with --url: the served name, where it has several")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    served_name = {"model": args.model} if args.model else {}
    result = call(verify, args, quiet=args.json, **served_name)
    if isinstance(result, VerdictResult):
        print_verdicts(result, args.json)
    elif args.json:
        folders = {"report": result.report and str(result.report), "run_dir": result.run_dir and str(result.run_dir)}
        print(json.dumps(result.details | folders))
    else:
        sweep.print_result(result)
    return result.exit_code
