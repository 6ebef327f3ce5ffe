"""index.html: one file that needs no network."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.report import text
from harness.report.configuration import settings_of
from harness.report.flips import flips_of, side_by_side
from harness.report.grid import grid_of
from harness.report.overview import Overview
from harness.report.plots import plots_of
from harness.report.scores import short_name

MAX_PAGE_BYTES = 9_500_000
MAX_PLOTTED_FAMILIES = 12


@dataclass(frozen=True)
class Excerpts:
    """How much text each cell shows: more where the cell is in trouble."""

    troubled_flips: int
    sound_flips: int
    answer_chars: int
    log_chars: int


LONGEST_FIRST = (Excerpts(10, 3, 600, 4000), Excerpts(4, 1, 400, 2000), Excerpts(1, 0, 160, 600))


def index_html(overview: Overview) -> str:
    families = overview.families
    context = {
        "overview": overview,
        "run": overview.run,
        "plots": [plots_of(family, overview.run.rules) for family in families[:MAX_PLOTTED_FAMILIES]],
        "flips": {entry: flips_of(entry, family.baseline) for family in families for entry in family.members},
    }
    template = _environment().get_template("index.html")
    for excerpts in LONGEST_FIRST:
        page = text.printable(template.render(context, excerpts=excerpts))
        if len(page.encode()) <= MAX_PAGE_BYTES:
            break
    return page


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("harness.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (text.change, text.clip, text.log_end, text.number, text.percent, text.points, text.size)
    environment.filters.update({function.__name__: function for function in (*filters, short_name)})
    environment.globals.update(
        GLYPHS=text.GLYPHS,
        MISSING=text.MISSING,
        count=text.count,
        grid_of=grid_of,
        questions_of=lambda exam: {question.id: question for question in exam.questions},
        settings_of=settings_of,
        side_by_side=side_by_side,
    )
    return environment
