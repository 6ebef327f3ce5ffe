"""Asks the product's own command what the integrated allocator and each block policy cost in speed."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import half_width, run_command
from benchmarks.table import Options, Table
from harness.analysis.judging import judge_run
from harness.report.cells import timing_summary
from harness.store.run import RunFolder
from harness.util.errors import choose

TITLES = {"ttft": "TTFT", "throughput": "tokens/s"}


@dataclass(frozen=True)
class Sweep:
    """`axes` are the fields that tell its cells apart."""

    overrides: str
    axes: tuple[str, ...]
    metrics: tuple[str, ...]
    max_half_width: float = math.inf


SWEEPS = {
    "allocator": Sweep("backend=auto block_size=auto padding=none timing=thorough", ("allocator",), tuple(TITLES)),
    "hybrid": Sweep(
        "experiment=hybrid model=tiny-granite-4.0-h "
        "timing.starts=14 timing.repeats=120 timing.output_tokens=1 timing.concurrency=[1]",
        axes=("block_policy", "block_size"),
        metrics=("ttft",),
        max_half_width=0.03,
    ),
}


def _add_cells(table: Table, sweep: Sweep, run: RunFolder) -> None:
    for cell in judge_run(run).cells:
        if cell.is_baseline:
            continue
        settings = [f"{axis}={value}" for axis in sweep.axes if (value := getattr(cell.cell, axis))]
        label = " ".join([f"{Path(cell.cell.model).name},", *settings])
        timing = timing_summary(cell)
        if not timing:
            table.misses.append(f"{label} was not timed")
            continue
        figures = []
        for metric in sweep.metrics:
            speed = getattr(timing, metric)
            if not (speed and speed.ratio_interval):
                table.misses.append(f"{label} has no ratio of {TITLES[metric]}")
                continue
            width = half_width(speed.ratio_interval)
            figures.append(f"{TITLES[metric]} {speed.ratio - 1:+.1%} ± {width:.1%}")
            if width > sweep.max_half_width:
                table.misses.append(f"{label} should be known to ±{sweep.max_half_width:.0%}")
        table.figures[label] = f"{', '.join(figures)} ({timing.state})"
        table.rows.append([label, cell.verdict.status])


def measure(options: Options) -> Table:
    table = Table("The cost of the integrated allocator and of the block policies", ["cell", "status"])
    for picked in options.names or SWEEPS:
        name = choose("the case", picked, list(SWEEPS))
        words = ["sweep", *SWEEPS[name].overrides.split(), *options.overrides]
        run_command(table, options.folder, [*words, f"name={name}", "remeasure=true"])
        _add_cells(table, SWEEPS[name], RunFolder(options.folder / "runs" / name))
        table.notes.append(f"`kvharness {shlex.join(words)}`.")
    table.notes.append(
        "Against stock vLLM, with 95% intervals. TTFT is at the lowest concurrency, and tokens/s at the highest."
    )
    return table
