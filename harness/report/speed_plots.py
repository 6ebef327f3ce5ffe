"""A timing of each cell as a multiple of its baseline's, in one column for each concurrency."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.report.drawing import GREY, MARGIN, WIDTH, Drawing
from harness.report.entry import CellView
from harness.report.plotted import PlottedCell
from harness.util.text import number
from harness.verdict.speed import METRICS

Metric = Literal["ttft", "throughput"]

MAX_COLUMNS = 3
HEADING_HEIGHT = 30
VALUE_WIDTH = 36
AXIS_ENDS = (1.1, 1.25, 1.5, 2, 4, 10)  # The axis runs from 1/end to end.
WIDEST_INTERVAL = 2  # One that is wider runs off the axis, rather than squeeze all other cells.
UNITS = {"ttft": "ms", "throughput": "tok/s"}
TITLES = {
    "ttft": "median TTFT, times the baseline's: left is faster",
    "throughput": "output tokens/s, times the baseline's: right is faster",
}


@dataclass(frozen=True)
class Ratio:
    """One that was not `compared` is a bare quotient, from which nothing may be concluded."""

    value: float
    compared: bool = False
    interval: tuple[float, ...] = ()


def spoiled_timings(views: list[CellView]) -> str:
    marks = sorted({view.timing_mark for view in views if view.timing_mark})
    return f" Faint: timing {' or '.join(marks)}, not to be compared." if marks else ""


def ratio_to_baseline(view: CellView, baseline: CellView, metric: Metric, level: int) -> Ratio | None:
    if level not in view.speed:
        return None
    figure, sign = METRICS[metric]
    changes = view.comparison.speed if view.comparison and not (view.timing_mark or baseline.timing_mark) else ()
    for change in changes:
        if (change.metric, change.concurrency) == (metric, level):
            return Ratio(change.slowdown**sign, True, tuple(sorted(end**sign for end in change.interval or ())))
    return Ratio(view.speed[level][figure] / baseline.speed[level][figure])


def speed_plot(cells: list[PlottedCell], baseline: CellView | None, metric: Metric) -> tuple[Drawing, str] | None:
    if baseline is None or not baseline.speed:
        return None
    all_levels = sorted(baseline.speed)
    levels = sorted({all_levels[round(at)] for at in np.linspace(0, len(all_levels) - 1, MAX_COLUMNS)})
    columns: dict[int, dict[PlottedCell, Ratio]] = {}
    for level in levels:
        ratios = {cell: ratio_to_baseline(cell.view, baseline, metric, level) for cell in cells}
        columns[level] = {cell: ratio for cell, ratio in ratios.items() if ratio}
    timed = {cell for column in columns.values() for cell in column}
    if not timed:
        return None

    rows = [cell for cell in cells if cell in timed or cell.view.troubled]
    drawing = Drawing(rows, HEADING_HEIGHT)
    drawing.label_rows()
    for cell in rows:
        if cell not in timed:
            drawing.value(cell, "stopped early, not timed" if cell.view.evidence.stopped_early else "not timed")
    axis_end = _axis_end([ratio for column in columns.values() for ratio in column.values()])
    width = (WIDTH - 2 * MARGIN) / len(levels)
    for place, level in enumerate(levels):
        left = MARGIN + place * width
        own = number(baseline.speed[level][METRICS[metric][0]])
        drawing.write(left, 7, f"concurrency {level}", bold=True)
        drawing.write(left, 20, f"baseline {own} {UNITS[metric]}")
        _draw_column(drawing, columns[level], left, width, axis_end)
    drawing.axis_title(TITLES[metric])

    spoiled = spoiled_timings([baseline, *(cell.view for cell in timed)])
    caption = "With the 95% interval over repeats, where there is one. Grey mark: the baseline."
    if not spoiled and not all(ratio.compared for column in columns.values() for ratio in column.values()):
        caption += " Faint: not compared with the baseline."
    return drawing, caption + spoiled


def _axis_end(ratios: list[Ratio]) -> float:
    needed = 1.0
    for ratio in ratios:
        needed = max(needed, ratio.value, 1 / ratio.value)
        for end in ratio.interval:
            needed = max(needed, min(max(end, 1 / end), WIDEST_INTERVAL))
    return next((end for end in AXIS_ENDS if end >= needed), AXIS_ENDS[-1])


def _draw_column(drawing: Drawing, ratios: dict[PlottedCell, Ratio], left: float, width: float, end: float) -> None:
    axes = drawing.tracks(list(ratios), left + 4, width - VALUE_WIDTH - 6)
    reach = math.log(end)
    drawing.rule(axes, list(ratios), 0, GREY)
    for cell, ratio in ratios.items():
        if ratio.interval:
            drawing.interval(axes, cell, [math.log(bound) for bound in ratio.interval])
        drawing.point(axes, cell, np.clip(math.log(ratio.value), -reach, reach), faint=not ratio.compared)
        figure = f"{ratio.value:.2f}" if ratio.value < 10 else number(ratio.value)
        drawing.value(cell, figure, right=left + width - 9)
    axes.set_xticks([-reach, 0, reach], [f"{1 / end:.2g}", "1", f"{end:g}"])
    axes.set_xlim(-1.15 * reach, 1.15 * reach)
