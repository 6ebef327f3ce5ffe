"""Run a grid of engine configurations against their baseline, and write the report."""

import argparse
from pathlib import Path

from rich.console import Console

from harness.api.result import ListResult, Result
from harness.api.runs import RunResult
from harness.api.sweep import sweep
from harness.config.help_text import sweep_help


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = sweep_help()
    add = parser.add_argument
    add("overrides", nargs="*", help="Hydra overrides, such as backend=a,b block_size=16,128")
    add("--from", dest="from_file", type=Path, metavar="FILE", help="a config or list file of vLLM's accuracy tests")
    add("--dry-run", action="store_true", help="list the cells and their commands; start nothing")
    add("--check", action="store_true", help="a dry run that also asks the engine's backends what they refuse")
    add("--config-dir", type=Path, help="a folder with your own experiment/, allocators/, backends/")
    add("-m", "--multirun", action="store_true", help="accepted as in Hydra; always on")


def _print_cells(planned: Result) -> None:
    for row in planned.details["cells"]:
        print(f"{row['cell']} (dataset {row['dataset']})")
        print(f"    {row['command']}")
        if row["unsupported"]:
            print(f"    unsupported: {row['unsupported']}")
        elif row["not_checked"]:
            print(f"    not checked: {row['not_checked']}")
    print(planned.reason)


def print_result(result: Result) -> None:
    if isinstance(result, RunResult):
        from harness.report.terminal import print_summary

        print_summary(result.judged, Console())
        print(f"Report: {result.report}")
    elif isinstance(result, ListResult):
        for name, of_file in result.results.items():
            print(f"\n== {name}")
            print_result(of_file)
        print(f"\n{result.reason}")
    else:
        _print_cells(result)


def run(args: argparse.Namespace) -> int:
    from_file = getattr(args, "from_file", None)
    result = sweep(
        *args.overrides, config_dir=args.config_dir, dry_run=args.dry_run, check=args.check, from_file=from_file
    )
    print_result(result)
    return result.exit_code
