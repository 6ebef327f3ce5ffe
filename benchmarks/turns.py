"""Checks the intervals of a sweep's timings, on engines whose true ratio is known.

Each trial starts its engines anew and times them as a sweep does, without the questions before.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.common import half_width
from benchmarks.slowed import SLOWDOWN
from benchmarks.table import Options, Table
from harness.checks.turns import OWN, Standby, Turns
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.core.evidence import BASELINE, Evidence
from harness.core.settings import TimingSettings
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.report.cells import ratio_text
from harness.verdict.records import Rules, SpeedChange
from harness.verdict.speed import compare_speed

PAIRS = 40
PAIRS_PER_SLOWED_TRIAL = 4
LEAST_SHARE = 0.9
METRICS = {"throughput": "throughput", "ttft": "TTFT"}
MIDDLEWARE = ("--middleware", "benchmarks.slowed.Slowed")

Trial = dict[str, SpeedChange]  # The two ratios of cells.csv, by metric.


def _trial(cell: Cell, baseline: Cell, settings: TimingSettings, standby: Standby, folder: Path) -> Trial:
    turns = Turns(cell, {BASELINE: baseline}, settings, standby, folder, lambda phase: print(phase, file=sys.stderr))
    turns.begin(standby.get(OWN, 0, cell, folder / "server.log"))
    standby.stop(OWN, 0)
    evidence = turns.finish(Evidence())
    levels = {"throughput": max(settings.concurrency), "ttft": min(settings.concurrency)}
    changes = compare_speed(BASELINE, Evidence(), evidence, Rules(), gate=False)
    return {change.metric: change for change in changes if change.concurrency == levels[change.metric]}


def _count(table: Table, what: str, trials: list[Trial], direction: str) -> None:
    """Counts the trials whose interval shows this direction. One without an interval shows nothing."""
    for metric, name in METRICS.items():
        changes = [trial[metric] for trial in trials if metric in trial]
        intervals = [change.interval for change in changes if change.interval]
        hits = sum(bool(change.interval) and change.direction == direction for change in changes)
        figure = f"{hits} of {len(trials)}"
        if intervals:
            figure += f"; the median interval is ±{median(map(half_width, intervals)):.1%}"
        table.figures[f"{what}, {name}"] = figure
        if hits < LEAST_SHARE * len(trials):
            table.misses.append(f"{what}, {name}: it should be {LEAST_SHARE:.0%} or more")


def measure(options: Options) -> Table:
    grid = expand(["platform=cpu", "backend=auto", "block_size=auto", "padding=none", *options.overrides])
    plain = grid.groups[0].baseline.cell
    plain = replace(plain, env=plain.env | {"PYTHONPATH": str(Path(__file__).parents[1])})
    cells = {"identical": plain, "slowed": replace(plain, args=plain.args + MIDDLEWARE)}
    trials: dict[str, list[Trial]] = {"identical": [], "slowed": []}
    table = Table("Timings in turns", ["pair", "cell", *METRICS.values()])
    with Launchers() as launchers:
        standby = Standby(launchers, Timeouts())
        for pair in range(options.sample or PAIRS):
            for kind in ("identical",) if pair % PAIRS_PER_SLOWED_TRIAL else cells:
                trial = _trial(cells[kind], plain, grid.config.timing, standby, options.folder / f"{pair}-{kind}")
                trials[kind].append(trial)
                table.rows.append([pair, kind, *(ratio_text(trial[metric]) for metric in METRICS if metric in trial)])
                print(*table.rows[-1], file=sys.stderr)
            standby.stop_all()
    _count(table, "Identical cells whose interval holds 1", trials["identical"], "")
    _count(table, f"Cells slowed by {SLOWDOWN - 1:.0%} that are called slower", trials["slowed"], "slower")
    table.notes.append(
        "Each pair is two new starts of the default sweep's baseline, timed at the default length. The ratios are "
        "those of `cells.csv`. A middleware stretches every answer of a slowed cell."
    )
    return table
