"""Run a grid of engine configurations against their baseline, and write the report."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from harness.util.errors import EXIT_OK, UsageError

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedRun
    from harness.config.baselines import BaselineGroup
    from harness.config.grid import Grid
    from harness.config.schema import SweepConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", help="Hydra overrides, such as backend=a,b block_size=16,128")
    add("--dry-run", action="store_true", help="list the cells and their commands; start nothing")
    add("--check", action="store_true", help="a dry run that also asks the engine's backends what they refuse")
    add("--config-dir", type=Path, help="a folder with your own experiment/, allocators/, backends/")
    add("-m", "--multirun", action="store_true", help="accepted as in Hydra; always on")


def _list_cells(config: "SweepConfig", found: Sequence["BaselineGroup"], check: bool) -> None:
    from harness.engine.command import serve_command
    from harness.engine.preflight import BackendAnswer, ask_backends
    from harness.sweep.identity import label

    named = []
    for family in found:
        named += [("baseline", family.baseline.cell), ("noise floor", family.floor)]
        named += [(label(member.cell), member.cell) for member in family.members]
    cells = [cell for _, cell in named]
    answers = ask_backends(cells, config.compute_capability) if check else [BackendAnswer()] * len(cells)
    for (name, cell), answer in zip(named, answers, strict=True):
        print(f"{name} (dataset {cell.dataset})\n    {serve_command(cell).shell()}")
        if answer.refusal or answer.unknown:
            print(f"    unsupported: {answer.refusal}" if answer.refusal else f"    not checked: {answer.unknown}")
    print(f"{sum(len(family.members) for family in found)} cell(s), {len(found)} baseline(s)")


def _checked_families(grid: "Grid") -> Sequence["BaselineGroup"]:
    from harness.config.baselines import families
    from harness.config.named_inputs import check_named_inputs
    from harness.config.parallelism import needs_workers

    planned = families(grid)
    needs_workers(grid.config)  # Refuses settings that no worker could serve.
    check_named_inputs(grid.config, planned)
    return planned


def _sweep(grid: "Grid", typed: Sequence[str], console: Console) -> "JudgedRun":
    from harness.config.parallelism import needs_workers
    from harness.engine.command import serve_command
    from harness.engine.launchers import Launchers

    planned = _checked_families(grid)
    with Launchers(grid.config.fork) as launchers:
        if not needs_workers(grid.config):  # vLLM's imports then overlap ours.
            launchers.launcher_for(serve_command(planned[0].baseline.cell))

        from harness.sweep.main import run_sweep

        return run_sweep(grid.config, planned, typed, console, launchers)


def refused(args: argparse.Namespace, error: UsageError) -> None:
    from harness.sweep.destination import withdraw_refused

    if not (args.dry_run or args.check):
        withdraw_refused(args.overrides, args.config_dir, error)


def run(args: argparse.Namespace) -> int:
    from harness.config.grid import expand
    from harness.sweep.destination import Destination, expand_for_sweep, report_withdrawn

    if args.dry_run or args.check:
        grid = expand(args.overrides, args.config_dir)
        _list_cells(grid.config, _checked_families(grid), args.check)
        return EXIT_OK

    console = Console()
    typed = [*args.overrides, *([f"--config-dir={args.config_dir}"] if args.config_dir else [])]
    grid = expand_for_sweep(args.overrides, args.config_dir)
    destination = Destination.of(grid.config)
    with report_withdrawn(destination):
        judged = _sweep(grid, typed, console)

    from harness.report.terminal import print_summary

    print_summary(judged, console)
    print(f"Report: {destination.report / 'index.html'}")
    return judged.exit_code
