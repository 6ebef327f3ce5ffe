"""Run a known bug, broken and fixed, side by side. With no name, list the cases."""

import argparse
import shlex
import textwrap

from rich.console import Console

from harness.api.reproduce import reproduce, reproduction_exit_code
from harness.cli.flags import show
from harness.core.faults import FAULTS
from harness.util.errors import EXIT_OK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("overrides", nargs="*", help="as for sweep, such as experiment=collapse")


def run(args: argparse.Namespace) -> int:
    if args.name is None:
        for name, kind in FAULTS.items():
            show(name)
            show(textwrap.indent(textwrap.fill(kind.mechanism, 100), "    "))
        return EXIT_OK
    result = reproduce(args.name, args.overrides)

    from harness.report.side_by_side import print_side_by_side

    cells = [cell for cell in result.judged.cells if not cell.is_baseline]
    fixed, broken = sorted(cells, key=lambda judged: judged.cell.faulty)
    print_side_by_side(broken, fixed, Console())
    show(f"Report: {result.report}")
    exit_code = reproduction_exit_code(broken, fixed)
    if exit_code != EXIT_OK:
        show("Not reproduced: that takes the broken engine caught and the fixed one passing.")
        return exit_code
    show(f"Reproduced. Next: kvharness diagnose {shlex.quote(str(broken.directory))}")
    return EXIT_OK
