"""Runs sweeps and commands from a benchmark."""

import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from benchmarks.table import Table
from harness.analysis.judged_run import JudgedRun
from harness.config.grid import VERIFY_DEFAULTS, expand
from harness.engine.launchers import Launchers
from harness.sweep.main import run_sweep


def sweep(overrides: Sequence[str], launchers: Launchers) -> JudgedRun:
    grid = expand(overrides)
    return run_sweep(grid, Console(stderr=True), launchers)


def run_command(table: Table, folder: Path, words: Sequence[str], expected: int = 0, name: str = "") -> float:
    """Runs `kvharness` as a user would, and returns its seconds. Another exit code than expected is a miss.

    A `name` stands for the command in the miss, since the results must not show local paths.
    """
    places = [f"runs_dir={folder / 'runs'}", f"reports_dir={folder / 'reports'}"]
    started = time.monotonic()
    code = subprocess.run([sys.executable, "-m", "harness", *words, *places], stdout=sys.stderr).returncode
    if code != expected:
        command = name or shlex.join(["kvharness", *words])
        table.misses.append(f"`{command}` exited with {code}")
    return time.monotonic() - started


def half_width(interval: tuple[float, float]) -> float:
    """Returns the share by which a ratio's interval reaches above its middle."""
    low, high = interval
    return (high / low) ** 0.5 - 1


def as_sweep(*overrides: str) -> list[str]:
    """Returns the overrides of the sweep that does what `verify` does."""
    return [*VERIFY_DEFAULTS, *overrides, "dataset=tracer"]
