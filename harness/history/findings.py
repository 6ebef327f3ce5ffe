"""Defines the figures that history follows, and finds the steps in them and in a cell's status."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal

import numpy as np

from harness.history.series import Point, Series
from harness.history.steps import Level, Sensitivity, find_levels
from harness.report.tracer import error_in_words
from harness.store.figures import Figures
from harness.util.text import number, percent
from harness.verdict.divergence import MAX_RATIO_TO_FLOOR
from harness.verdict.floor import RESOLUTION_NATS
from harness.verdict.records import Rules

FLIP_RATE = 0.04  # The share of answers that a healthy change of rounding flips.
SIGMAS = 3.5
MIN_QUESTIONS_LOST = 3
MIN_ACCURACY_STEP = 0.01
USUAL_TIMING_NOISE = 0.04
USUAL_DIVERGENCE_NOISE = 0.2
HEALTHY_TRACER_ERROR = 0.25  # Of the bound.
MATERIAL_TRACER_RATIO = 2

State = Literal["standing", "not rerun", "known failure", "unconfirmed", "recovered", "improvement"]
Scale = Callable[[np.ndarray, list[Figures], Rules], tuple[np.ndarray, Sensitivity]]


@dataclass(frozen=True)
class Metric:
    key: str  # A field of Figures.
    title: str
    show: Callable[[float], str]
    scale: Scale  # On it, higher is worse.
    confirm_runs: int = 2  # The newest level needs so many runs to count.
    least_span: float = math.log(1.5)  # Of its chart's axis.
    least: float = RESOLUTION_NATS / 1e3  # The smallest value on a logarithmic axis.


def _accuracy(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """A new build flips some answers for good, so even a constant score has to move by more than that."""
    asked = np.array([max(run.questions, 1) for run in figures])

    def smallest_step(questions: float) -> float:
        noise = math.sqrt(FLIP_RATE / questions)
        return max(SIGMAS * noise, (MIN_QUESTIONS_LOST - 0.5) / questions, MIN_ACCURACY_STEP)

    def between(left: np.ndarray, right: np.ndarray) -> float:
        """Question sets of different sizes ask different questions, so their scores differ as two samples do."""
        fewer, more = sorted(float(np.median(asked[side])) for side in (left, right))
        return max(smallest_step(fewer), SIGMAS * 0.5 * math.sqrt(1 / fewer - 1 / more))

    usual_noise = math.sqrt(FLIP_RATE / np.median(asked))
    return -values, Sensitivity(smallest_step(float(asked.max())), usual_noise, min_runs=1, between=between)


def _divergence(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """Whatever lies below the noise floor is healthy, so it is all one value."""
    floor = median([run.floor_nats for run in figures if run.floor_nats is not None] or [0])
    scaled = np.log(np.maximum(values, floor) + RESOLUTION_NATS)
    return scaled, Sensitivity(math.log(MAX_RATIO_TO_FLOOR), USUAL_DIVERGENCE_NOISE)


def _tracer_error(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
    """Any new kernel rounds otherwise, so errors far below the bound are all one value."""
    scaled = np.log(np.maximum(values, HEALTHY_TRACER_ERROR))
    return scaled, Sensitivity(math.log(MATERIAL_TRACER_RATIO), USUAL_DIVERGENCE_NOISE)


def _slowness(sign: int) -> Scale:
    def scale(values: np.ndarray, figures: list[Figures], rules: Rules) -> tuple[np.ndarray, Sensitivity]:
        material = math.log1p(max(rules.speed_margin_percent, 1) / 100)
        return sign * np.log(np.maximum(values, 1e-9)), Sensitivity(material, USUAL_TIMING_NOISE)

    return scale


def _show_tracer_error(times_bound: float) -> str:
    return error_in_words(times_bound) + (" of the bound" if times_bound <= 1 else " the bound")


ACCURACY = Metric("accuracy", "accuracy", percent, _accuracy, confirm_runs=1, least_span=0.1)
METRICS = (  # Those of a real model.
    ACCURACY,
    Metric("divergence_nats", "divergence", "{:.2g} nats".format, _divergence, least_span=math.log(10)),
    Metric("ttft_p50_ms", "TTFT", lambda ms: f"{number(ms)} ms", _slowness(1)),
    Metric("output_tokens_per_s", "throughput", lambda rate: f"{number(rate)} tok/s", _slowness(-1)),
)
TRACER_ERROR = Metric("tracer_times_bound", "tracer error", _show_tracer_error, _tracer_error, least=0.01)
ALL_METRICS = (*METRICS, TRACER_ERROR)


@dataclass(frozen=True)
class Shift:
    """Describes one step of a series. `last`, `first` and `recovered` are indices of its points."""

    series: Series
    metric: Metric | None  # None for a change of status, which has no `before` and `after`.
    state: State
    last: int  # The last point on the old level.
    first: int  # The first on the new one.
    recovered: int | None = None  # The first that is well again.
    before: float = 0.0
    after: float = 0.0

    @property
    def last_point(self) -> Point:
        return self.series.points[self.last]

    @property
    def first_point(self) -> Point:
        return self.series.points[self.first]

    @property
    def recovered_point(self) -> Point | None:
        return None if self.recovered is None else self.series.points[self.recovered]

    @property
    def movement(self) -> str:
        if self.metric is None:
            return f"{self.last_point.figures.status} -> regression"
        return f"{self.metric.title} {self.metric.show(self.before)} -> {self.metric.show(self.after)}"


def steps_of(series: Series) -> list[Shift]:
    steps = list(_status_steps(series))
    for metric in ALL_METRICS:
        steps += _figure_steps(series, metric)
    return steps


def _state(series: Series, first: int, recovered: int | None) -> State:
    if recovered is not None:
        return "recovered"
    if series.current is None or series.current < first:
        return "not rerun"
    return "known failure" if series.points[series.current].figures.excused else "standing"


def _status_steps(series: Series) -> Iterator[Shift]:
    """Finds regressions, which only a pass ends. An inconclusive run is good only until one passes."""
    statuses = series.statuses
    good: int | None = None
    first: int | None = None
    for place, status in enumerate(statuses):
        if status == "pass":
            if good is not None and first is not None:
                yield Shift(series, None, "recovered", good, first, place)
            good = place
            first = None
        elif status == "inconclusive" and first is None and (good is None or statuses[good] != "pass"):
            good = place
        elif status == "regression" and good is not None and first is None:
            first = place
    if good is not None and first is not None:
        yield Shift(series, None, _state(series, first, None), good, first)


def _figure_steps(series: Series, metric: Metric) -> Iterator[Shift]:
    """Finds steps in one figure. It skips cells that were stopped early, whose status speaks for them."""
    places = []
    for place, point in enumerate(series.points):
        if getattr(point.figures, metric.key) is not None and not point.figures.stopped_early:
            places.append(place)
    if len(places) < 2:
        return
    figures = [series.points[place].figures for place in places]
    values = np.array([getattr(run, metric.key) for run in figures])
    scaled, sensitivity = metric.scale(values, figures, series.points[-1].run.manifest.rules)
    levels = find_levels(scaled, sensitivity)
    confirmed = [level for level in levels if level.stop - level.start >= metric.confirm_runs]
    recoveries = set()
    for old, new in pairwise(levels):
        first = places[new.start]
        recovered = None
        if new.value > old.value:
            if recovery := _recovery(old, new, confirmed, sensitivity):
                recoveries.add(recovery)
                recovered = places[recovery.start]
            state = _state(series, first, recovered) if new in confirmed else "unconfirmed"
        elif new in confirmed and new not in recoveries:
            state = "improvement"
        else:
            continue
        before = float(np.median(values[old.indices]))
        after = float(np.median(values[new.indices]))
        yield Shift(series, metric, state, places[new.start - 1], first, recovered, before, after)


def _recovery(old: Level, new: Level, levels: Sequence[Level], sensitivity: Sensitivity) -> Level | None:
    """Finds the first later level that is better than `new` and not materially worse than `old`."""
    for later in levels:
        is_better = later.start > new.start and later.value < new.value
        if is_better and later.value - old.value < sensitivity.required(old.indices, later.indices):
            return later
    return None
