"""index.html: one file that needs no network."""

from collections.abc import Iterable
from dataclasses import dataclass

from jinja2 import Environment

from harness.analysis.judged_run import JudgedRun
from harness.analysis.scores import short_name
from harness.analysis.totals import KEPT_DIFFERENCES
from harness.report.configuration import settings_of
from harness.report.flips import differences_of, side_by_side
from harness.report.grid import grid_of
from harness.report.overview import FALSE_ALARM_BASIS, Overview, as_overview
from harness.report.plots import plots_of
from harness.report.plotted import plotted_cells
from harness.report.templating import templates_of
from harness.report.terms import TERMS
from harness.report.trace_view import error_in_words
from harness.util import text

MAX_PAGE_BYTES = 9_500_000
MAX_PLOTTED_FAMILIES = 12


@dataclass(frozen=True)
class Excerpts:
    """How much text each cell shows: more where the cell is in trouble."""

    troubled_flips: int
    sound_flips: int
    answer_chars: int
    log_chars: int
    sound_details: bool = False  # The tracer's conditions, and its map where nothing is wrong.


LONGEST_FIRST = (Excerpts(KEPT_DIFFERENCES, 3, 600, 4000, True), Excerpts(4, 1, 400, 2000), Excerpts(1, 0, 160, 600))


def index_html(judged: JudgedRun | Overview) -> str:
    overview = as_overview(judged)
    families = overview.families
    context = {
        "overview": overview,
        "run": overview.run,
        "plots": [(family, plots_of(family, overview.run.rules)) for family in families[:MAX_PLOTTED_FAMILIES]],
        "questions_of": lambda group: {question.id: question for question in group.exam.questions},
    }
    template = _environment().get_template("index.html")
    for excerpts in LONGEST_FIRST[:-1]:
        if page := _within(template.generate(context, excerpts=excerpts), MAX_PAGE_BYTES):
            return page
    return text.printable(template.render(context, excerpts=LONGEST_FIRST[-1]))


def _within(pieces: Iterable[str], room_bytes: int) -> str | None:
    """Gives up as soon as the page is too large."""
    kept = []
    for piece in map(text.printable, pieces):
        kept.append(piece)
        room_bytes -= len(piece.encode())
        if room_bytes < 0:
            return None
    return "".join(kept)


def _environment() -> Environment:
    environment = templates_of("harness.report")
    filters = (
        text.change,
        text.clip,
        text.clip_start,
        text.log_end,
        text.number,
        text.percent,
        text.points,
        text.size,
        text.visible,
    )
    environment.filters.update({function.__name__: function for function in (*filters, short_name)})
    environment.filters["of_bound"] = error_in_words
    environment.globals.update(
        FALSE_ALARM_BASIS=FALSE_ALARM_BASIS,
        GLYPHS=text.GLYPHS,
        MISSING=text.MISSING,
        TERMS=TERMS,
        count=text.count,
        differences_of=differences_of,
        grid_of=grid_of,
        plotted_cells=plotted_cells,
        settings_of=settings_of,
        side_by_side=side_by_side,
    )
    return environment
