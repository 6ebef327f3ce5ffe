"""Rebuild the report of a stored run."""

import argparse

from rich.console import Console

from harness.api.runs import report
from harness.cli.flags import add_flags, call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    helps = {"run_dir": "a stored run", "out": "the report's folder; by default, where the sweep put it"}
    add_flags(parser, report, helps)


def run(args: argparse.Namespace) -> int:
    result = call(report, args)
    judged = result.judged

    from harness.report.terminal import print_summary

    print_summary(judged, Console(), result.report)
    return judged.exit_code
