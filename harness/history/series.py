"""Threads the cells of successive runs into series: one kind of hardware, and one value of every axis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from operator import attrgetter

from scipy.optimize import linear_sum_assignment

from harness.analysis.twins import AXES, KV_AXES
from harness.core.cell import Cell
from harness.history.runs import Run
from harness.report.axes import axes_of, varying
from harness.store.figures import Figures
from harness.store.records import Entry

SETTINGS = tuple(setting.name for setting in fields(Cell) if setting.name not in AXES + KV_AXES)
ALWAYS_NAMED = ("backend", "block_size", "padding", "allocator")
SCORED = ("pass", "regression", "inconclusive")

_axes, _settings = attrgetter(*AXES, *KV_AXES), attrgetter(*SETTINGS)


@dataclass(frozen=True)
class Point:
    run: Run
    entry: Entry
    figures: Figures

    @property
    def measured_at(self) -> datetime:
        return self.run.measured_at(self.figures)


@dataclass(frozen=True, eq=False)
class Series:
    """`points` are in the order of measurement. `current` indexes the last, unless the latest run lacks the cell."""

    name: str
    hardware: str
    points: tuple[Point, ...]
    current: int | None

    @property
    def model(self) -> str:
        return self.points[-1].entry.cell.model


@dataclass(eq=False)
class _Thread:
    points: list[Point] = field(default_factory=list)
    places: dict[tuple[object, ...], int] = field(default_factory=dict)
    last_run: int = 0
    last_place: int = 0

    @property
    def last(self) -> Point:
        return self.points[self.last_place]

    @property
    def is_baseline(self) -> bool:
        return self.last.entry.baseline_id is None

    def add(self, point: Point, run_number: int) -> None:
        """A stored cell that a later sweep lists again or borrows, or a copy of its run, stays one point."""
        stored = (point.entry.id, point.figures.finished_at)
        keys: list[tuple[object, ...]] = [(*stored, point.run.folder.path), (*stored, point.run.started)]
        if point.measured_at < point.run.started:
            keys.append(stored)
        place = next((self.places[key] for key in keys if key in self.places), None)
        if place is None:
            place = len(self.points)
            self.points.append(point)
        else:
            self.points[place] = _listed_again(self.points[place], point)
        self.places.update(dict.fromkeys([*keys, stored], place))
        self.last_run, self.last_place = run_number, place


def _listed_again(first: Point, again: Point) -> Point:
    """The later verdict counts. But a run that only borrowed the result has other references, and clears no alarm."""
    if first.figures.status == "regression" and first.run.folder.path != again.run.folder.path:
        return replace(first, figures=replace(first.figures, excused=again.figures.excused))
    # A reused result is listed without timings, but those of its first run were real.
    timings = replace(
        again.figures,
        ttft_p50_ms=again.figures.ttft_p50_ms or first.figures.ttft_p50_ms,
        output_tokens_per_s=again.figures.output_tokens_per_s or first.figures.output_tokens_per_s,
    )
    return replace(again, run=first.run, figures=timings)


def series_of(runs: Sequence[Run]) -> list[Series]:
    threads: dict[tuple[object, ...], list[_Thread]] = defaultdict(list)
    for number, run in enumerate(runs):
        groups = defaultdict(list)
        for entry in run.manifest.entries:
            if figures := run.figures.get(entry.id):
                key = (figures.hardware, entry.baseline_id is None, _axes(entry.cell))
                groups[key].append(Point(run, entry, figures))
        for key, points in groups.items():
            for thread, point in zip(_continued(threads[key], points, len(runs)), points, strict=True):
                thread.add(point, number)
    kept = [[t for t in group if any(p.figures.status in SCORED for p in t.points)] for group in threads.values()]
    shown = {t: axes_of(t.last.entry.cell) for group in kept for t in group}
    telling = {
        baseline: [
            name
            for name in varying([axes for t, axes in shown.items() if t.is_baseline == baseline])
            if name in AXES + KV_AXES and name != "model"
        ]
        for baseline in (True, False)
    }
    return [
        Series(
            _name(thread, shown[thread], [*telling[thread.is_baseline], *varying([shown[other] for other in group])]),
            thread.last.figures.hardware,
            tuple(sorted(thread.points, key=attrgetter("measured_at"))),
            len(thread.points) - 1 if thread.last_run == len(runs) - 1 else None,
        )
        for group in kept
        for thread in group
    ]


def _continued(threads: list[_Thread], points: list[Point], runs: int) -> list[_Thread]:
    """A thread for each of one run's cells with the same axes: the most alike, then the most recent, or a new one."""
    if len(threads) == len(points) == 1:
        return threads

    def likeness(point: Point, thread: _Thread) -> float:
        same = [a == b for a, b in zip(_settings(point.entry.cell), _settings(thread.last.entry.cell), strict=True)]
        return sum(same) + len(same) * all(same) + thread.last_run / runs

    table = [[likeness(point, thread) for thread in threads] for point in points]
    matched = {row: threads[column] for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True)}
    chosen = [matched.get(row) or _Thread() for row in range(len(points))]
    threads += [thread for thread in chosen if not thread.points]
    return chosen


def _name(thread: _Thread, axes: dict[str, str], telling: list[str]) -> str:
    if thread.is_baseline:
        return " ".join(["baseline", *(f"{name}={axes[name]}" for name in telling)])
    return " ".join(f"{name}={axes[name]}" for name in dict.fromkeys([*ALWAYS_NAMED, *telling]))
