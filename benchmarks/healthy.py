"""Healthy cells on the real engine, across backends, block sizes, paddings and batching. Every one has to pass."""

import sys

from benchmarks.common import print_table, sweep
from benchmarks.lanes import in_lanes, lanes_for
from harness.analysis.judged_run import JudgedRun
from harness.engine.launchers import Launchers

DTYPES = ("float32", "bfloat16")
SWEEP = ("platform=cpu", "limit=2", "accuracy.max_tokens=24", "timing=none", "accuracy.shots=2")
PROBES = ("tracer.enabled=false", "probes.copy_tokens=12", "probes.max_tour_tokens=0")
COLUMNS = (
    "dtype",
    "comparisons",
    "alarms",
    "passes",
    "tokens",
    "floor, mean",
    "largest peak",
    "bound",
    "largest ratio",
)
BATCHING = "engine.args='','--max-num-seqs 3'"
GRIDS = (
    ("backend=sdpa", "block_size=16,32,128", "padding=none,align", BATCHING),
    ("backend=paged", "block_size=16,128", "padding=none", BATCHING),
    ("backend=paged", "block_size=16", "padding=align,double", "engine.args='','--max-num-batched-tokens 96'"),
)


def problems_of(run: JudgedRun) -> list[str]:
    """A cell that was refused, failed or stayed undecided shows nothing about false alarms. Baselines count too."""
    unpassed = [cell for cell in run.cells if cell.verdict.status != "pass"]
    return [f"{cell.id}: {cell.verdict.status}: {cell.verdict.reason}" for cell in unpassed]


def _row(dtype: str, runs: list[JudgedRun]) -> list[object]:
    cells = [cell for run in runs for cell in run.cells if not cell.is_baseline]
    statuses = [cell.verdict.status for cell in cells]
    comparisons = [comparison for cell in cells for comparison in cell.verdict.comparisons]
    divergences = [comparison.divergence for comparison in comparisons if comparison.divergence]
    return [
        dtype,
        len(divergences),
        statuses.count("regression"),
        statuses.count("pass"),
        sum(each.tokens for each in divergences),
        f"{max((each.floor_mean_nats or 0 for each in divergences), default=0):.2g}",
        f"{max((each.peak_nats for each in divergences), default=0):.2g}",
        f"{min((each.peak_bound_nats for each in divergences), default=0):.2g}",
        f"{max((each.ratio_to_floor or 0 for each in divergences), default=0):.2f}",
    ]


def _measure(dtype: str, launchers: Launchers) -> tuple[list[object], list[str]]:
    lines = [*SWEEP, *PROBES, f"name=bench-healthy-{dtype}", f"dtype={dtype}"]
    runs = [sweep([*lines, *grid, *sys.argv[1:]], launchers) for grid in GRIDS]
    return _row(dtype, runs), [f"{dtype}: {problem}" for run in runs for problem in problems_of(run)]


def main() -> int:
    rows = []
    problems = []
    for row, problems_of_dtype in in_lanes(_measure, DTYPES, lanes_for([*SWEEP, *sys.argv[1:]])):
        rows.append(row)
        problems += problems_of_dtype
    print_table(COLUMNS, rows)
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
