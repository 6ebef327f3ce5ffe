"""One figure of one series as SVG paths. Hundreds fit a page, where matplotlib would take seconds and megabytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.history.findings import Shift
from harness.history.metrics import TRACER_ERROR, Metric
from harness.history.runs import Run
from harness.history.series import Series
from harness.verdict.floor import RESOLUTION_NATS

WIDTH = 1000
HEIGHT = 100
MAX_DOTS = 40
MIN_SPANS = {"accuracy": 0.1, "divergence_nats": math.log(10)}
MIN_TIMING_SPAN = math.log(1.5)


@dataclass(frozen=True)
class Chart:
    """`line`, `dots` and `partial` are path data. `high` and `low` label the ends of the vertical axis.

    `last` is the newest figure, and `last_run` the run that it is from. `bound` is the height of a tracer's bound.
    """

    line: str
    dots: str
    partial: str
    marks: tuple[tuple[int, str], ...]
    high: str
    low: str
    last: str
    last_run: Run | None = None
    bound: int | None = None


def chart_of(series: Series, metric: Metric, steps: Sequence[Shift], xs: Sequence[int]) -> Chart | None:
    """`xs` places each point. A gap breaks the line, and a cell that was stopped early stays off it."""
    values = np.array([getattr(point.figures, metric.key) for point in series.points], dtype=float)
    known = ~np.isnan(values)
    if not known.any():
        return None
    heights, low, high = _heights(values, metric)
    stopped = np.array([point.figures.stopped_early for point in series.points])
    whole = known & ~stopped
    joined = whole & np.append(False, whole[:-1])  # To the point before it.
    lone = whole & ~joined & ~np.append(joined[1:], False)
    ys = np.nan_to_num(HEIGHT * (1 - heights)).round().astype(int).tolist()

    def dots(chosen: np.ndarray) -> str:
        return "".join(f"M{xs[at]} {ys[at]}h0" for at in np.flatnonzero(chosen))

    line = "".join(f"{'L' if joined[at] else 'M'}{xs[at]} {ys[at]}" for at in np.flatnonzero(whole).tolist())
    marks = tuple((xs[step.first], step.state) for step in steps if step.metric in (metric, None))
    dotted = whole if whole.sum() <= MAX_DOTS else lone
    latest = metric.show(values[known][-1])
    last_run = series.points[np.flatnonzero(known)[-1]].run
    bound = round(HEIGHT * math.log(high) / math.log(high / low)) if metric is TRACER_ERROR else None
    ends = (metric.show(high), metric.show(low))
    return Chart(line, dots(dotted), dots(known & stopped), marks, *ends, latest, last_run, bound)


def _heights(values: np.ndarray, metric: Metric) -> tuple[np.ndarray, float, float]:
    """From 0 to 1, and the values at those two. The axis has a least span, so that quiet noise looks quiet."""
    linear = metric.key == "accuracy"
    scaled = values if linear else np.log(np.maximum(values, 0.01 if metric is TRACER_ERROR else RESOLUTION_NATS / 1e3))
    low = float(np.nanmin(scaled))
    high = float(np.nanmax(scaled))
    if metric is TRACER_ERROR:  # The axis includes the bound.
        low = min(low, math.log(0.1))
        high = max(high, 0)
    span = max(high - low, MIN_SPANS.get(metric.key, MIN_TIMING_SPAN))
    low = (low + high - span) / 2
    if linear:
        low = min(max(low, 0), 1 - span)
        return (scaled - low) / span, low, low + span
    return (scaled - low) / span, math.exp(low), math.exp(low + span)
