"""Run a grid of engine configurations against their baseline, and write the report."""

import argparse
from pathlib import Path

from rich.console import Console

from harness.errors import EXIT_OK


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", help="Hydra overrides, such as backend=a,b block_size=16,128")
    parser.add_argument("--dry-run", action="store_true", help="list the cells and their commands; start nothing")
    parser.add_argument("--config-dir", type=Path, help="a folder with your own experiment/, allocators/, backends/")
    parser.add_argument("-m", "--multirun", action="store_true", help="accepted as in Hydra; always on")


def run(args: argparse.Namespace) -> int:
    from harness.engine.command import serve_command
    from harness.sweep.families import families
    from harness.sweep.identity import label
    from harness.sweep.overrides import expand

    grid = expand(args.overrides, args.config_dir)
    found = families(grid)
    if args.dry_run:
        for family in found:
            cells = [("baseline", family.baseline.cell), ("noise floor", family.floor)]
            for name, cell in cells + [(label(member.cell), member.cell) for member in family.members]:
                print(f"{name} (dataset {cell.dataset})\n    {serve_command(cell).shell()}")
        print(f"{sum(len(family.members) for family in found)} cell(s), {len(found)} baseline(s)")
        return EXIT_OK

    from harness.report.terminal import print_summary
    from harness.sweep.main import report_folder, run_sweep

    console = Console()
    typed = [*args.overrides, *([f"--config-dir={args.config_dir}"] if args.config_dir else [])]
    judged = run_sweep(grid.config, found, typed, console)
    print_summary(judged, console)
    print(f"Report: {report_folder(grid.config) / 'index.html'}")
    return judged.exit_code
