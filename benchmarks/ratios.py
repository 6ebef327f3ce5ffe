"""Asks the product's own command what the integrated allocator and each block policy cost in speed."""

import shlex
from pathlib import Path

from benchmarks.common import run_command
from benchmarks.table import Options, Table
from harness.analysis.judging import judge_run
from harness.report.cells import timing_summary
from harness.store.run import RunFolder
from harness.util.errors import choose

SWEEPS = {
    "allocator": ("backend=auto", "block_size=auto", "padding=none", "timing=thorough"),
    "hybrid": (
        "experiment=hybrid",
        "model=tiny-granite-4.0-h",
        "timing.starts=14",
        "timing.repeats=50",
        "timing.output_tokens=1",
        "timing.concurrency=[1]",
    ),
}
MAX_HALF_WIDTH = {"hybrid": 0.03}  # Of TTFT.


def _add_cells(table: Table, name: str, run: RunFolder) -> None:
    for cell in judge_run(run).cells:
        if cell.is_baseline:
            continue
        label = f"{Path(cell.cell.model).name}, {cell.cell.allocator} allocator"
        if name == "hybrid":
            label = f"{Path(cell.cell.model).name}, {cell.cell.block_policy} {cell.cell.block_size or ''}".strip()
        timing = timing_summary(cell)
        if not (timing and timing.ttft and timing.throughput):
            table.misses.append(f"{label} has no ratios")
            continue
        speeds = {"TTFT": timing.ttft}
        if name != "hybrid":  # Its answers have one token.
            speeds["tokens/s"] = timing.throughput
        figures = []
        for title, speed in speeds.items():
            low, high = speed.ratio_interval or (speed.ratio, float("inf"))
            half_width = (high / low) ** 0.5 - 1
            figures.append(f"{title} {speed.ratio - 1:+.1%} ± {half_width:.1%}")
            if speed is timing.ttft and half_width > MAX_HALF_WIDTH.get(name, half_width):
                table.misses.append(f"{label}: TTFT should be known to ±{MAX_HALF_WIDTH[name]:.0%}")
        table.figures[label] = f"{', '.join(figures)} ({timing.state})"
        table.rows.append([label, timing.state])


def measure(options: Options) -> Table:
    table = Table("The cost of the integrated allocator and of the block policies", ["cell", "timing"])
    for picked in options.names or SWEEPS:
        name = choose("the case", picked, list(SWEEPS))
        words = ["sweep", *SWEEPS[name], *options.overrides]
        run_command(table, options.folder, [*words, f"name={name}", "remeasure=true"])
        _add_cells(table, name, RunFolder(options.folder / "runs" / name))
        table.notes.append(f"`kvharness {shlex.join(words)}`.")
    table.notes.append(
        "Against stock vLLM, with 95% intervals. TTFT is at the lowest concurrency, and tokens/s at the highest."
    )
    return table
