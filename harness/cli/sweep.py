"""Run a grid of engine configurations against their baseline, and write the report."""

import argparse

from rich.console import Console

from harness.api.result import ListResult, Result
from harness.api.runs import RunResult
from harness.api.sweep import sweep
from harness.cli.flags import add_flags, call, show
from harness.config.help_text import sweep_help

HELP = {
    "overrides": "Hydra overrides, such as backend=a,b block_size=16,128",
    "from_file": "a config or list file of vLLM's accuracy tests",
    "dry_run": "list the cells and their commands; start nothing",
    "check": "a dry run that also asks the engine's backends what they refuse",
    "config_dir": "a folder with your own experiment/, allocators/, backends/",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = sweep_help()
    add_flags(parser, sweep, HELP)
    parser.add_argument("-m", "--multirun", action="store_true", help="accepted as in Hydra; always on")


def _print_cells(planned: Result) -> None:
    for row in planned.details["cells"]:
        estimate = f", about {row['minutes']:g} min" if row.get("minutes") else ""
        show(f"{row['cell']} (dataset {row['dataset']}{estimate})")
        show(f"    {row['command']}")
        if row["unsupported"]:
            show(f"    unsupported: {row['unsupported']}")
        elif row["not_checked"]:
            show(f"    not checked: {row['not_checked']}")
    show(planned.reason)


def print_result(result: Result) -> None:
    if isinstance(result, RunResult):
        from harness.report.terminal import print_summary

        print_summary(result.judged, Console(), result.report)
    elif isinstance(result, ListResult):
        for name, of_file in result.results.items():
            show(f"\n== {name}")
            print_result(of_file)
        show(f"\n{result.reason}")
    else:
        _print_cells(result)


def run(args: argparse.Namespace) -> int:
    result = call(sweep, args)
    print_result(result)
    return result.exit_code
