"""Running sweeps from a benchmark, and printing its table."""

from collections.abc import Iterable, Sequence

from rich.console import Console

from harness.analysis.judged_run import JudgedRun
from harness.config.baselines import families
from harness.config.grid import expand
from harness.engine.launchers import Launchers
from harness.sweep.main import run_sweep


def sweep(overrides: Sequence[str], launchers: Launchers) -> JudgedRun:
    grid = expand(overrides)
    return run_sweep(grid.config, families(grid), overrides, Console(stderr=True), launchers)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
