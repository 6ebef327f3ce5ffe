"""Run a known bug, broken and fixed, side by side. With no name, list the cases."""

import argparse
import shlex
import textwrap

from rich.console import Console

from harness.core.faults import FAULTS
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION, UsageError, choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("overrides", nargs="*", help="as for sweep, such as experiment=collapse")


def refused(args: argparse.Namespace, error: BaseException) -> None:
    from harness.sweep.destination import withdraw_refused

    if args.name is None:
        return
    has_preset = any(line.lower().lstrip("+").startswith("experiment=") for line in args.overrides)
    own_name = [] if has_preset else [f"name=reproduce-{args.name.strip().lower()}"]
    withdraw_refused([*own_name, *args.overrides], None, error)


def _overrides(args: argparse.Namespace) -> list[str]:
    try:
        name = choose("case", args.name, FAULTS)

        from harness.config.override_line import parse_override
        from harness.config.reproduction import reproduction_overrides

        return reproduction_overrides(name, [str(parse_override(line).input_line) for line in args.overrides])
    except BaseException as error:
        refused(args, error)
        raise


def run(args: argparse.Namespace) -> int:
    if args.name is None:
        for name, kind in FAULTS.items():
            print(name, textwrap.indent(textwrap.fill(kind.mechanism, 100), "    "), sep="\n")
        return EXIT_OK
    overrides = _overrides(args)

    from harness.config.baselines import families
    from harness.config.named_inputs import check_named_inputs
    from harness.sweep.destination import Destination, expand_for_sweep, report_withdrawn

    console = Console()
    grid = expand_for_sweep(overrides)
    with report_withdrawn(Destination.of(grid.config)):
        planned = families(grid)
        if len(grid.points) != 2:
            raise UsageError("reproduce runs one configuration, broken and fixed; use sweep for a grid")
        check_named_inputs(grid.config, planned)

        from harness.report.side_by_side import print_side_by_side
        from harness.sweep.main import report_folder, run_sweep

        judged = run_sweep(grid.config, planned, overrides, console)
    broken, fixed = sorted((c for c in judged.cells if not c.is_baseline), key=lambda c: not c.cell.faulty)
    print_side_by_side(broken, fixed, console)
    print(f"Report: {report_folder(grid.config) / 'index.html'}")
    if fixed.verdict.status == "regression":
        return EXIT_REGRESSION
    if (broken.verdict.status, fixed.verdict.status) != ("regression", "pass"):
        print("Not reproduced: that takes the broken engine caught and the fixed one passing.")
        return EXIT_NO_VERDICT
    print(f"Reproduced. Next: kvharness diagnose {shlex.quote(str(broken.directory))}")
    return EXIT_OK
