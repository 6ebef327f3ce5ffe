"""Check a KV cache exactly, in seconds, with a tracer model: each cell of a grid, or a server that is running."""

import argparse
import json
from pathlib import Path

from harness.api.verdicts import VerdictResult
from harness.api.verify import CONCURRENCY, TIMEOUT_S, URL_BUNDLE, verify
from harness.cli.sweep import print_result
from harness.cli.verdict_options import print_verdicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`kvharness sweep --help` lists the overrides."
    add = parser.add_argument
    add("overrides", nargs="*", help="a sweep's axes, such as backend=a,b block_size=16,128")
    add("--minutes", type=float, help="go on drawing requests for this long a cell, or until one is wrong")
    add("--seed", type=int, help="of the workload (default: 0)")
    add("--dry-run", action="store_true", help="list the cells; start nothing")
    add("--check", action="store_true", help="a dry run that also asks the engine's backends what they refuse")
    add("--config-dir", type=Path, help="a folder with your own experiment/, allocators/, backends/")
    add("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("a server that is already running").add_argument
    add("--url", help="its key, if any, is read from OPENAI_API_KEY")
    add("--tracer", metavar="DIR", help="the folder that it serves, written by `kvharness tracer`")
    add("--model", help="the served name, where it has several")
    add("--out", metavar="DIR", help=f"for a failure's replay script (default: {URL_BUNDLE})")
    add("--concurrency", type=int, help=f"the most requests at once (default: {CONCURRENCY})")
    add("--timeout", type=float, metavar="SECONDS", help=f"the longest wait for a token (default: {TIMEOUT_S:g})")
    add("--allow-reset", action="store_true", help="preempt through vLLM's development route: disturbs other users")


def run(args: argparse.Namespace) -> int:
    result = verify(
        *args.overrides,
        minutes=args.minutes,
        seed=args.seed,
        config_dir=args.config_dir,
        dry_run=args.dry_run,
        check=args.check,
        quiet=args.json,
        url=args.url,
        tracer=args.tracer,
        out=args.out,
        concurrency=args.concurrency,
        timeout=args.timeout,
        allow_reset=args.allow_reset,
        **({"model": args.model} if args.model else {}),
    )
    if isinstance(result, VerdictResult):
        print_verdicts(result, args.json)
    elif args.json:
        folders = {"report": result.report and str(result.report), "run_dir": result.run_dir and str(result.run_dir)}
        print(json.dumps(result.details | folders))
    else:
        print_result(result)
    return result.exit_code
