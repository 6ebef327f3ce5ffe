"""Writes history's page, which needs no network and no script, beside copies of the runs' reports."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.history.events import STATES, TITLES, History, event_facts
from harness.history.findings import ACCURACY, METRICS, TRACER_ERROR, Metric, Shift
from harness.history.runs import Run, Say
from harness.history.series import Series
from harness.report.cells import cell_anchor
from harness.report.overview import TERMS
from harness.report.templating import templates_of, with_history_link
from harness.store.figures import load_page, save_page
from harness.util.errors import UsageError
from harness.util.files import digest, write_atomic
from harness.util.text import printable

WIDTH = 1000
HEIGHT = 100
MAX_PLOTTED_POINTS = 100_000
MAX_ROWS = 500
MAX_EVENTS = 100
MAX_DOTS = 40
RECENT_RUNS = 20  # Their points are named, and link to their reports.
STATE_GLYPHS = dict(zip(STATES, "✖?∅?✓▲", strict=True))
OUR_COPY = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{8}\.html")


@dataclass(frozen=True)
class Chart:
    """Holds one figure of one series as SVG paths. Hundreds fit a page, unlike matplotlib's."""

    line: str
    dots: str
    rings: str  # Cells that were stopped early.
    low: float
    high: float
    last: int  # The index of the newest point that has the figure.
    bound: int | None  # The height of a tracer's bound.


def write_history(history: History, out: Path, say: Say = lambda _: None) -> dict[Run, str]:
    """Writes index.html and the reports that it links to. Returns their addresses within `out`."""
    reports = _copy_reports(history, out, say)
    steps = defaultdict(list)
    for event in history.events:
        for step in event.steps:
            steps[step.series].append(step)
    shown = _plotted_series(history, steps)
    environment = templates_of("harness.history")
    environment.globals.update(WIDTH=WIDTH, HEIGHT=HEIGHT, RECENT_RUNS=RECENT_RUNS)
    environment.globals.update(STATE_GLYPHS=STATE_GLYPHS, TERMS=TERMS, TITLES=TITLES)
    environment.globals.update(cell_anchor=cell_anchor, charts_of=charts_of, event_facts=event_facts)
    page = environment.get_template("history.html").render(
        history=history,
        events=history.events[:MAX_EVENTS],
        steps=steps,
        reports=reports,
        anchors={series: f"series-{number}" for number, series in enumerate(shown)},
    )
    write_atomic(out / "index.html", printable(page))
    return reports


def _plotted_series(history: History, steps: Mapping[Series, Sequence[Shift]]) -> list[Series]:
    """Takes the worst series first, then those of the latest run, until the page is full."""

    def rank(series: Series) -> tuple[int, bool]:
        states = [STATES.index(step.state) for step in steps[series]]
        return min(states, default=len(STATES)), series.current is None

    shown = []
    room = MAX_PLOTTED_POINTS
    for series in sorted(history.series, key=rank)[:MAX_ROWS]:
        if room > 0:
            shown.append(series)
            room -= len(series.points)
    return shown


def charts_of(series: Series) -> dict[Metric, Chart | None]:
    charts = {}
    if series.points[-1].entry.checks.evaluation:
        charts = {metric: _chart(series, metric) for metric in METRICS}
    tracer_chart = _chart(series, TRACER_ERROR)
    if tracer_chart or not charts:
        charts[TRACER_ERROR] = tracer_chart
    return charts


def _chart(series: Series, metric: Metric) -> Chart | None:
    """Spaces the runs evenly. A gap breaks the line, and a cell that was stopped early stays off it."""
    values = {}
    for place, point in enumerate(series.points):
        value = getattr(point.figures, metric.key)
        if value is not None:
            values[place] = value if metric is ACCURACY else math.log(max(value, metric.least))
    if not values:
        return None
    low, high = _axis(list(values.values()), metric)
    whole = {place for place in values if not series.points[place].figures.stopped_early}
    line = dots = rings = ""
    for place, value in values.items():
        x = round((place + 0.5) * WIDTH / len(series.points))
        y = round(HEIGHT * (high - value) / (high - low))
        if place not in whole:
            rings += f"M{x} {y}h0"
            continue
        line += f"{'L' if place - 1 in whole else 'M'}{x} {y}"
        if len(whole) <= MAX_DOTS or not whole & {place - 1, place + 1}:
            dots += f"M{x} {y}h0"
    bound = round(HEIGHT * high / (high - low)) if metric is TRACER_ERROR else None
    if metric is not ACCURACY:
        low, high = math.exp(low), math.exp(high)
    return Chart(line, dots, rings, low, high, max(values), bound)


def _axis(values: list[float], metric: Metric) -> tuple[float, float]:
    """Returns the ends of the vertical axis. It has a least span, so that quiet noise looks quiet."""
    if metric is TRACER_ERROR:
        values += [math.log(0.1), 0]  # The axis includes the bound.
    span = max(max(values) - min(values), metric.least_span)
    low = (min(values) + max(values) - span) / 2
    if metric is ACCURACY:
        low = min(max(low, 0), 1 - span)
    return low, low + span


def _copy_reports(history: History, out: Path, say: Say) -> dict[Run, str]:
    """Copies the runs' pages beside history's, so that the folder can be moved or uploaded."""
    needed = {history.runs[-1]}
    for event in history.events[:MAX_EVENTS]:
        needed.update(event.runs)
    addresses = {}
    for run in history.runs:
        page = None
        if run in needed or run in history.runs[-RECENT_RUNS:]:
            page = load_page(run.folder, run.manifest)
        if run in needed and not page:
            page = _draw_report(run, say)
        if page:
            unique = digest([str(run.folder.path.resolve()), run.manifest.started_at])[:8]
            addresses[run] = f"runs/{run.started:%Y-%m-%d}-{unique}.html"
            write_atomic(out / addresses[run], with_history_link(page, "../index.html"))
    for path in out.glob("runs/*.html"):
        if OUR_COPY.fullmatch(path.name) and f"runs/{path.name}" not in addresses.values():
            path.unlink()
    return addresses


def _draw_report(run: Run, say: Say) -> bytes | None:
    """Draws a run that kept no page, if its cells are still those that its figures came from."""
    from harness.report.page import index_html

    try:
        if not run.is_intact():
            return None
        say(f"drawing the report of {run.label}")
        page = index_html(judge_run(run.folder)).encode()
    except (UsageError, OSError, LookupError, ValueError, ArithmeticError) as error:
        say(f"no report of {run.label}: {error}")  # Its figures stand without it.
        return None
    with suppress(OSError):  # A read-only run is drawn every time.
        save_page(run.folder, run.manifest, page)
    return page
