"""Links the cells of successive runs into series: one kind of hardware, and one value of every axis."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from operator import attrgetter
from pathlib import Path

from scipy.optimize import linear_sum_assignment

from harness.analysis.twins import AXES, KV_AXES
from harness.core.cell import Cell
from harness.history.runs import Run
from harness.report.axes import aligned_axes, axes_of, varying
from harness.store.figures import Figures
from harness.store.records import Entry

SERIES_AXES = {*AXES, *KV_AXES, "pp", "dcp"} - {"prefill"}
SETTINGS = [setting.name for setting in fields(Cell) if setting.name not in {*SERIES_AXES, "prefill"}]
ALWAYS_NAMED = ("backend", "block_size", "padding", "allocator")
SCORED = ("pass", "regression", "inconclusive")

_axes = attrgetter(*SERIES_AXES)
_settings = attrgetter(*SETTINGS)


@dataclass(frozen=True)
class Point:
    run: Run
    entry: Entry
    figures: Figures

    @property
    def measured_at(self) -> datetime:
        return self.run.measured_at(self.figures)

    @property
    def directory(self) -> Path:
        return self.run.folder.cell(self.entry.id).path


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    hardware: str
    points: tuple[Point, ...]  # In the order of measurement.
    current: int | None  # The index of the last, unless the latest run lacks the cell.

    @property
    def model(self) -> str:
        return self.points[-1].entry.cell.model

    @property
    def full_name(self) -> str:
        return f"{self.model} {self.name}"

    @property
    def statuses(self) -> list[str]:
        return [point.figures.status for point in self.points]


@dataclass(eq=False)
class _SeriesBuilder:
    """Collects a series. `places` finds the index of a stored result that was seen before."""

    points: list[Point] = field(default_factory=list)
    places: dict[tuple[object, ...], int] = field(default_factory=dict)
    last_run: int = 0
    last_place: int = 0

    @property
    def last(self) -> Point:
        return self.points[self.last_place]

    @property
    def is_baseline(self) -> bool:
        return self.last.entry.is_baseline

    def add(self, point: Point, run_number: int) -> None:
        """Keeps one point for a result that is listed again, borrowed, or found in a copy of its run."""
        stored = (point.entry.id, point.figures.finished_at)
        keys: list[tuple[object, ...]] = [(*stored, point.run.folder.path), (*stored, point.run.started)]
        if point.measured_at < point.run.started:  # Borrowed: any earlier run may have measured it.
            keys.append(stored)
        place = next((self.places[key] for key in keys if key in self.places), None)
        if place is None:
            place = len(self.points)
            self.points.append(point)
        else:
            self.points[place] = _listed_again(self.points[place], point)
        self.places.update(dict.fromkeys([*keys, stored], place))
        self.last_run = run_number
        self.last_place = place


def _listed_again(first: Point, again: Point) -> Point:
    """Takes the later verdict, except that a run which only borrowed the result clears no alarm."""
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
    groups = _builders_by_axes(runs)
    builders = [builder for group in groups for builder in group]
    axes = dict(zip(builders, aligned_axes([builder.last.entry.cell for builder in builders]), strict=True))
    among_baselines = varying([axes[builder] for builder in axes if builder.is_baseline])
    among_cells = varying([axes[builder] for builder in axes if not builder.is_baseline])
    series = []
    for group in groups:
        within_group = varying([axes[builder] for builder in group])
        for builder in group:
            varied = among_baselines if builder.is_baseline else among_cells
            named = [axis for axis in varied if axis not in SETTINGS and axis != "model"]
            name = name_of(builder.last.entry, named + within_group)
            points = tuple(sorted(builder.points, key=attrgetter("measured_at")))
            current = len(points) - 1 if builder.last_run == len(runs) - 1 else None
            series.append(Series(name, builder.last.figures.hardware, points, current))
    return series


def _builders_by_axes(runs: Sequence[Run]) -> list[list[_SeriesBuilder]]:
    """Returns lists that each share hardware and axes. Cells that never ran are left out."""
    builders: dict[tuple[object, ...], list[_SeriesBuilder]] = defaultdict(list)
    for run_number, run in enumerate(runs):
        groups = defaultdict(list)
        for entry, figures in run.cells():
            prefill_axes = _axes(entry.cell.prefill or entry.cell)
            key = (figures.hardware, entry.is_baseline, _axes(entry.cell), prefill_axes)
            groups[key].append(Point(run, entry, figures))
        for key, points in groups.items():
            for builder, point in zip(_continued(builders[key], points, len(runs)), points, strict=True):
                builder.add(point, run_number)
    return [list(filter(_was_scored, group)) for group in builders.values()]


def _was_scored(builder: _SeriesBuilder) -> bool:
    return any(point.figures.status in SCORED for point in builder.points)


def _continued(builders: list[_SeriesBuilder], points: list[Point], runs: int) -> list[_SeriesBuilder]:
    """Gives each point the builder that is most like it, then the most recent, or else a new one."""
    if len(builders) == len(points) == 1:
        return builders

    def likeness(point: Point, builder: _SeriesBuilder) -> float:
        same = [a == b for a, b in zip(_settings(point.entry.cell), _settings(builder.last.entry.cell), strict=True)]
        return sum(same) + len(same) * all(same) + builder.last_run / runs

    table = [[likeness(point, builder) for builder in builders] for point in points]
    rows, columns = linear_sum_assignment(table, maximize=True)
    matched = {row: builders[column] for row, column in zip(rows, columns, strict=True)}
    chosen = [matched.get(row) or _SeriesBuilder() for row in range(len(points))]
    builders += [builder for builder in chosen if not builder.points]
    return chosen


def name_of(entry: Entry, varied: Sequence[str] = ()) -> str:
    """Names a cell by its main axes and by those in `varied`."""
    axes = axes_of(entry.cell)
    words = ["baseline"]
    if not entry.is_baseline:
        words = [f"{name}={axes[name]}" for name in ALWAYS_NAMED]
    words += [f"{name}={axes[name]}" for name in varied if name in axes]
    return " ".join(dict.fromkeys(words))
