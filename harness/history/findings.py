"""Finds the steps in a series' figures and status, and whether they still stand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from harness.history.metrics import ALL_METRICS, Metric
from harness.history.series import Point, Series
from harness.history.steps import Level, Sensitivity, find_levels

State = Literal["standing", "not rerun", "known failure", "unconfirmed", "recovered", "improvement"]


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
