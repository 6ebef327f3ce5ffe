"""One baseline's plots. Words and shapes carry the meaning; colour only repeats it."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.analysis.scores import short_name
from harness.report.drawing import FAINT_ALPHA, GREY, MARGIN, PALE, RED, VALUE_WIDTH, WIDTH, Drawing, our_style
from harness.report.entry import CellView
from harness.report.family import CellGroup
from harness.report.plotted import PlottedCell, plotted_cells
from harness.report.speed_plots import speed_plot, spoiled_timings
from harness.report.trace_view import error_in_words
from harness.util.text import change, one_line, size
from harness.verdict.records import Rules

SHARE_RANGE = (1e-4, 1e4)
SHARE_TICKS = ("≤0.01%", "0.1%", "1%", "10%", "100%", "10\u00d7", "100\u00d7", "1,000\u00d7", "≥10,000\u00d7")
TRACK_LEFT = 16
SCATTER_HEIGHT = 190
MIN_RATE_REACH = 1.1  # To each side of the throughput axis's middle, so that equal speeds look equal.
# Each part of a request's memory: its colour, and how thick its bar is.
MEMORY_PARTS = {"used": ("#7da7c9", 9), "unused tail": ("#d98a00", 4), "padding": ("#c2589b", 12)}
SVG_URI = "data:image/svg+xml;base64,"

Drawn = tuple[Drawing, str]  # With its caption.


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    uri: str

    @cached_property
    def svg(self) -> str:
        return base64.b64decode(self.uri.removeprefix(SVG_URI)).decode()


def plots_of(family: CellGroup, rules: Rules) -> list[Plot]:
    """A plot that has nothing to show is left out."""
    cells = plotted_cells(family)
    judged = [cell for cell in cells if cell.view is not family.baseline]
    timed = [replace(cell, in_timing_plot=True) for cell in cells]
    timed_judged = [cell for cell in timed if cell.view is not family.baseline]
    plots = []
    with our_style():
        drawings = {
            "Accuracy against the baseline": _accuracy(judged, rules.margin_points),
            "Divergence from the baseline": _divergence(judged),
            "Tracer error": _tracer_error(cells),
            "Time to first token": speed_plot(timed_judged, family.baseline, "ttft"),
            "Throughput": speed_plot(timed_judged, family.baseline, "throughput"),
            "Accuracy against throughput": _trade_off(timed, family),
            "KV memory used and wasted": _memory(cells),
        }
        for title, drawn in drawings.items():
            if drawn:
                drawing, caption = drawn
                plots.append(Plot(title, caption, SVG_URI + base64.b64encode(drawing.svg().encode()).decode()))
    return plots


def _one_track_each(
    cells: list[PlottedCell],
    measured: list[PlottedCell],
    top: int = 0,
    keys: bool = False,
    value_width: int = VALUE_WIDTH,
) -> tuple[Drawing, Axes]:
    """A cell in trouble keeps its row even if it lacks the figure."""
    rows = [cell for cell in cells if cell in measured or cell.view.troubled]
    drawing = Drawing(rows, top)
    drawing.label_rows(keys)
    for cell in rows:
        if cell not in measured:
            drawing.value(cell, "stopped early" if cell.view.evidence.stopped_early else "no figure")
    return drawing, drawing.tracks(measured, TRACK_LEFT, WIDTH - TRACK_LEFT - value_width)


def _accuracy(cells: list[PlottedCell], margin_points: float) -> Drawn | None:
    scores = {cell: cell.view.paired for cell in cells if cell.view.paired}
    if not scores:
        return None
    has_partial = any(cell.view.answered_part for cell in scores)
    drawing, axes = _one_track_each(cells, list(scores), value_width=92 if has_partial else 44)
    drawing.rule(axes, list(scores), 0, GREY)
    drawing.rule(axes, list(scores), -margin_points, RED)
    for cell, score in scores.items():
        has_power = cell.view.score_has_power
        drawing.interval(axes, cell, [-100 * end for end in score.drop_interval], dotted=not has_power)
        drawing.point(axes, cell, -100 * score.drop, faint=cell.view.answered_part)
        drawing.value(cell, change(score.drop) + (f" (n={score.n})" if cell.view.answered_part else ""))
    extremes = [0, -margin_points, *(-100 * end for score in scores.values() for end in score.drop_interval)]
    air = 0.05 * (max(extremes) - min(extremes))
    axes.set_xlim(min(extremes) - air, max(extremes) + air)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    drawing.axis_title("change in score, points")
    caption = "Paired change with its 95% interval, dotted where the test has no power. Red mark: the margin."
    if has_partial:
        caption += " Faint, with n: stopped early or answered only in part."
    return drawing, caption


def _divergence(cells: list[PlottedCell]) -> Drawn | None:
    drawing = _against_bound(cells, lambda view: view.share_of_bound, "divergence, of what is allowed")
    return (drawing, "Logprobs of greedy decoding. Left of the red mark is rounding noise.") if drawing else None


def _tracer_error(cells: list[PlottedCell]) -> Drawn | None:
    def times_bound(view: CellView) -> float | None:
        return view.trace.times_bound if view.trace else None

    drawing = _against_bound(cells, times_bound, "largest error, of the bound")
    return (drawing, "Against the tracer's exact logits. Left of the red mark is rounding.") if drawing else None


def _against_bound(
    cells: list[PlottedCell], share_of: Callable[[CellView], float | None], title: str
) -> Drawing | None:
    shares = {cell: share for cell in cells if (share := share_of(cell.view)) is not None}
    if not shares:
        return None
    drawing, axes = _one_track_each(cells, list(shares), value_width=66)
    drawing.rule(axes, list(shares), 0, RED)
    exponents = np.log10(np.clip(np.nan_to_num(list(shares.values()), nan=np.inf), *SHARE_RANGE))
    for (cell, share), exponent in zip(shares.items(), exponents, strict=True):
        drawing.point(axes, cell, exponent)
        drawing.value(cell, error_in_words(share))
    lowest = math.floor(min(*exponents, -2))
    highest = math.ceil(max(*exponents, 1))
    decades_per_tick = 1 if highest - lowest < 6 else 2
    ticks = [tick for tick in range(lowest, highest + 1) if tick % decades_per_tick == 0]
    axes.set_xticks(ticks, [SHARE_TICKS[tick + len(SHARE_TICKS) // 2] for tick in ticks])
    axes.set_xlim(lowest - 0.3, highest + 0.3)
    drawing.axis_title(title)
    return drawing


def _trade_off(cells: list[PlottedCell], group: CellGroup) -> Drawn | None:
    """The rows below the plot are its legend."""
    top = group.concurrency or 0
    scores = {view: view.answers.lead for view in group.members if view.answers.lead and top in view.speed}
    if len(scores) < 2:
        return None
    points = {view: (view.speed[top]["output_tokens_per_s"], 100 * score.value) for view, score in scores.items()}
    named = [cell for cell in cells if cell.view in points]
    drawing = Drawing(named, SCATTER_HEIGHT + 48, tracks=False)
    drawing.label_rows(keys=True)
    axes = drawing.axes(46, 6, WIDTH - 60, SCATTER_HEIGHT)
    caption = "Each score with its 95% Wilson interval."

    if unnamed := points.keys() - {cell.view for cell in named}:
        axes.plot(*np.array(sorted(map(points.__getitem__, unnamed))).T, ".", color=GREY, markersize=6)
        caption += f" Grey dots: {len(unnamed)} more."
    for cell in reversed(named):  # The worst is drawn last, on top.
        view = cell.view
        rate, score = points[view]
        axes.plot([rate, rate], [100 * end for end in scores[view].interval], color=PALE, linewidth=1, zorder=1)
        axes.plot(rate, score, marker=cell.marker, color=cell.colour, alpha=FAINT_ALPHA if view.timing_mark else 1)
        if view.standing == "regression":
            axes.plot(rate, score, "o", color=RED, markerfacecolor="none", markeredgewidth=1.2, markersize=15)
    axes.margins(0.08)
    slowest, fastest = axes.get_xlim()
    middle = (slowest + fastest) / 2
    axes.set_xlim(min(slowest, middle / MIN_RATE_REACH), max(fastest, middle * MIN_RATE_REACH))
    axes.locator_params(nbins=5)
    filter_name = one_line(short_name(next(iter(scores.values())).filter), 20)
    axes.set_ylabel(f"score ({filter_name}), %")
    axes.yaxis.set_label_coords(-0.105, 0.5)
    drawing.write(WIDTH / 2, SCATTER_HEIGHT + 35, f"output tokens/s at concurrency {top}", "middle")

    if any(cell.view.standing == "regression" for cell in named):
        caption += " Ringed: a regression."
    if absent := [cell.label for cell in cells if cell.view.troubled and cell.view not in points]:
        caption += f" Not drawn, for lack of a score or a timing: {'; '.join(absent[:3])}"
        caption += f"; and {len(absent) - 3} more." if absent[3:] else "."
    return drawing, caption + spoiled_timings(list(points))


def _memory(cells: list[PlottedCell]) -> Drawn | None:
    memory = {cell: cell.view.memory for cell in cells if cell.view.memory}
    if not memory:
        return None
    drawing, axes = _one_track_each(cells, list(memory), top=22, keys=True, value_width=70)
    ys = [drawing.track_ys[cell] for cell in memory]
    parts_mib = np.array([(held.used_bytes, held.tail_bytes, held.padding_bytes) for held in memory.values()]) / 2**20
    ends = parts_mib.cumsum(axis=1)
    for part, (name, (colour, thickness)) in enumerate(MEMORY_PARTS.items()):
        axes.hlines(ys, ends[:, part] - parts_mib[:, part], ends[:, part], color=colour, linewidth=thickness)
        key_left = MARGIN + 96 * part
        drawing.draw([key_left, key_left + 14], [9, 9], color=colour, linewidth=thickness)
        drawing.write(key_left + 19, 9, name)
    for cell, held in memory.items():
        drawing.value(cell, f"{held.wasted_share:.0%} wasted")
    axes.set_xlim(0, ends.max())
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    drawing.axis_title("MiB held by the mean request")
    pools = sorted(cell.view.geometry.pool_bytes for cell in memory if cell.view.geometry.pool_bytes)
    pool = " to ".join(dict.fromkeys(map(size, pools[:1] + pools[-1:])))
    return drawing, f"Pool: {pool}." if pool else ""
