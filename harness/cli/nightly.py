"""Run one night: a sweep, judged against the last good night and a fixed one."""

import argparse
import os
from pathlib import Path

from rich.console import Console

from harness.config.help_text import sweep_help


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = sweep_help()
    parser.add_argument("overrides", nargs="*", help="as for sweep; the preset is experiment=nightly unless given")
    parser.add_argument("--config-dir", type=Path, help="a folder with your own experiment/, allocators/, backends/")
    parser.add_argument(
        "--vllm",
        default=os.getenv("NIGHTLY_VLLM"),
        metavar="VERSION_OR_WHEEL",
        help="a trial of this vLLM, in an environment of its own (default: $NIGHTLY_VLLM)",
    )
    parser.add_argument("--trial", action="store_true", help="judge against the nights, but never become one of them")
    parser.add_argument("--new-anchor", action="store_true", help="ignore earlier nights; if good, become the anchor")
    parser.add_argument(
        "--keep-nights", type=int, default=14, metavar="N", help="older nights keep only their figures (default: 14)"
    )


def run(args: argparse.Namespace) -> int:
    from harness.nightly.main import Request, run_night

    vllm = (args.vllm or "").strip() or None
    request = Request(tuple(args.overrides), args.config_dir, vllm, args.trial, args.new_anchor, args.keep_nights)
    return run_night(request, Console())
