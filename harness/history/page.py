"""History as one page that needs no network and no script, and links to the reports of the runs that it names."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from harness.history.chart import HEIGHT, WIDTH, Chart, chart_of
from harness.history.events import STATES, TITLES, History
from harness.history.findings import Shift
from harness.history.metrics import METRICS, TRACER_ERROR
from harness.history.reports import copy_reports
from harness.history.runs import Run, Say
from harness.history.series import Series
from harness.report.entry import cell_anchor
from harness.report.templating import templates_of
from harness.report.terms import TERMS
from harness.util import text
from harness.util.files import write_atomic

MAX_PLOTTED_POINTS = 100_000
MAX_ROWS = 500
MAX_EVENTS = 100
GLYPHS = dict(zip(STATES, "✖?∅?✓▲", strict=True))


@dataclass(frozen=True)
class SeriesRow:
    """`strips` are the stretches of runs with a status other than pass: the status, from and to."""

    series: Series
    steps: list[Shift]
    charts: dict[str, Chart | None]
    strips: list[tuple[str, int, int]]
    dates: tuple[str, str]


def write_history(history: History, out: Path, say: Say = lambda _: None) -> dict[Run, str]:
    """Writes index.html and the reports that it links to. Returns the address of each, relative to `out`."""
    linked = [history.runs[-1], *(run for event in history.events[:MAX_EVENTS] for run in event.runs)]
    reports = copy_reports(dict.fromkeys(linked), out, say)
    write_atomic(out / "index.html", history_html(history, reports))
    return reports


def history_html(history: History, reports: Mapping[Run, str] | None = None) -> str:
    """`reports` has the address of each run's own page."""
    rows = _rows(history)
    template = templates_of("harness.history").get_template("history.html")
    page = template.render(
        history=history,
        events=history.events[:MAX_EVENTS],
        rows=rows,
        reports=reports or {},
        cell_anchor=cell_anchor,
        anchors={row.series: f"series-{number}" for number, row in enumerate(rows)},
        count=text.count,
        clip=text.clip,
        GLYPHS=GLYPHS,
        TERMS=TERMS,
        TITLES=TITLES,
        WIDTH=WIDTH,
        HEIGHT=HEIGHT,
    )
    return text.printable(page)


def _rows(history: History) -> list[SeriesRow]:
    """The worst series first, then those of the latest run, until the page is full."""
    steps = defaultdict(list)
    for event in history.events:
        for step in event.steps:
            steps[step.series].append(step)

    def rank(series: Series) -> tuple[int, bool]:
        worst_state = min((STATES.index(step.state) for step in steps[series]), default=len(STATES))
        return worst_state, series.current is None

    rows = []
    room = MAX_PLOTTED_POINTS
    for series in sorted(history.series, key=rank)[:MAX_ROWS]:
        if room > 0:
            rows.append(_row(series, steps[series]))
            room -= len(series.points)
    return rows


def _row(series: Series, steps: list[Shift]) -> SeriesRow:
    """Runs are evenly spaced: ten sweeps of one afternoon stay apart beside a year of nights."""
    pitch = WIDTH / len(series.points)
    xs = [round((place + 0.5) * pitch) for place in range(len(series.points))]
    strips = []
    start = 0
    for status, points in groupby(series.points, key=lambda point: point.figures.status):
        stop = start + len(list(points))
        if status != "pass":
            strips.append((str(status), round(start * pitch), round(stop * pitch)))
        start = stop
    charts = {}
    if not series.points[-1].entry.tracer_only:
        charts = {metric.title: chart_of(series, metric, steps, xs) for metric in METRICS}
    tracer_chart = chart_of(series, TRACER_ERROR, steps, xs)
    if tracer_chart or not charts:
        charts[TRACER_ERROR.title] = tracer_chart
    dates = (f"{series.points[0].run.started:%Y-%m-%d}", f"{series.points[-1].run.started:%Y-%m-%d}")
    return SeriesRow(series, steps, charts, strips, dates)
