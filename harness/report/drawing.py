"""A figure as narrow as a phone, with a labelled row for each cell. Lengths are pixels, and y runs down.

matplotlib draws the axes and the data, at fixed places. The words are added as SVG text: to lay them out and measure
them would cost matplotlib more than all the rest, and the browser does it anyway.
"""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Affine2D

from harness.report.plotted import INK, PlottedCell
from harness.util.text import printable

WIDTH = 372
MARGIN = 6
LINE_HEIGHT = 13
TRACK_HEIGHT = 20
AXIS_HEIGHT = 36
VALUE_WIDTH = 58  # Right of a track, for its figure.

# report.css gives each of these, and INK, another value in the dark theme.
SOFT = "#566372"
GREY = "#9aa5b1"
PALE = "#dde2e8"
RED = "#b42318"
FAINT_ALPHA = 0.45
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvharness",
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 10.5,
    "font.family": "DejaVu Sans",  # Only to measure with. The browser draws the text, in its own font.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.facecolor": "none",
    "axes.edgecolor": GREY,
    "axes.labelcolor": SOFT,
    "figure.facecolor": "none",
    "figure.edgecolor": "none",
    "lines.solid_capstyle": "butt",
    "lines.markeredgewidth": 0,
    "lines.markersize": 8,
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "xtick.labelsize": 10,
    "ytick.labelsize": 10,
}
# What is wrong inside a page: the prologue, a style for every element, and ids that repeat. Then the indentation.
NOT_INLINE = re.compile(r'\A.*?(?=<svg)|<style.*?</style>|(?<=<g) id="[^"]*"|(?<=>)\s+(?=<)', re.S)


def _text(x: float, y: float, words: str, colour: str, anchor: str = "start", weight: str = "normal") -> str:
    """`y` is the middle of the line."""
    look = f'text-anchor="{anchor}" style="fill: {colour}; font-weight: {weight}"'
    return f'<text x="{x:g}" y="{y + 3.5:g}" {look}>{escape(words)}</text>'


@contextmanager
def our_style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Drawing:
    """The rows start at `top`. With `tracks` each has a line for its data below its label, and else a key beside it."""

    def __init__(self, cells: Sequence[PlottedCell], top: int = 0, tracks: bool = True) -> None:
        self.top = top
        self.texts: list[str] = []
        self.row_tops: dict[PlottedCell, float] = {}
        self.track_ys: dict[PlottedCell, float] = {}
        self.bottom = float(top)
        for cell in cells:
            self.row_tops[cell] = self.bottom
            self.bottom += LINE_HEIGHT * len(cell.label_lines) + (TRACK_HEIGHT if tracks else 3)
            self.track_ys[cell] = self.bottom - TRACK_HEIGHT + 8
        self.height = self.bottom + (AXIS_HEIGHT if tracks else 2)
        self.figure = Figure(figsize=(WIDTH / 72, self.height / 72), dpi=72)
        self.pixels = Affine2D().scale(1, -1).translate(0, self.height)

    def write(self, x: float, y: float, words: str, anchor: str = "start", bold: bool = False) -> None:
        self.texts.append(_text(x, y, words, INK if bold else SOFT, anchor, "bold" if bold else "normal"))

    def draw(self, xs: Sequence[float], ys: Sequence[float], **look: Any) -> None:
        self.figure.add_artist(Line2D(xs, ys, transform=self.pixels, **look))

    def label_rows(self, keys: bool = False) -> None:
        """A label links to its cell's evidence. `keys` puts the cell's marker before it."""
        bottoms = [*list(self.row_tops.values())[1:], self.bottom]
        left = MARGIN + (14 if keys else 0)
        for (cell, top), bottom in zip(self.row_tops.items(), bottoms, strict=False):
            colour = RED if cell.view.standing == "regression" else INK
            if cell.view.troubled:
                band = Rectangle((0, top), WIDTH, bottom - top - 1, transform=self.pixels, zorder=-1)
                band.set(facecolor=RED if colour == RED else GREY, alpha=0.1, linewidth=0)
                self.figure.add_artist(band)
            if keys:
                self.draw([MARGIN + 4], [top + 8], marker=cell.marker, color=cell.colour)
            self.texts.append(f'<a href="#{cell.view.anchor}"><title>{escape(printable(cell.view.id))}</title>')
            for number, line in enumerate(cell.label_lines):
                self.texts.append(_text(left, top + 8 + number * LINE_HEIGHT, line, colour))
            self.texts.append("</a>")

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = self.height - top - height
        return self.figure.add_axes((left / WIDTH, bottom / self.height, width / WIDTH, height / self.height))

    def tracks(self, cells: Sequence[PlottedCell], left: float, width: float) -> Axes:
        """Axes over all rows, with a faint line for each of `cells`. Its y is that of `track_ys`."""
        axes = self.axes(left, self.top, width, self.bottom - self.top)
        axes.set_ylim(self.bottom, self.top)
        axes.yaxis.set_visible(False)
        axes.spines["left"].set_visible(False)
        ys = [self.track_ys[cell] for cell in cells]
        axes.hlines(ys, 0, 1, transform=axes.get_yaxis_transform(), color=PALE, linewidth=1, zorder=0)
        return axes

    def rule(self, axes: Axes, cells: Sequence[PlottedCell], x: float, colour: str) -> None:
        """An upright line that crosses each track and spares the labels."""
        ys = [self.track_ys[cell] for cell in cells]
        axes.plot([x] * len(ys), ys, "|", color=colour, markersize=13, markeredgewidth=1.2, zorder=1)

    def point(self, axes: Axes, cell: PlottedCell, x: float, faint: bool = False) -> None:
        """Like `interval`, it leaves the limits of `axes` to the caller."""
        alpha = FAINT_ALPHA if faint else 1
        axes.add_artist(Line2D([x], [self.track_ys[cell]], ls="", marker=cell.marker, color=cell.colour, alpha=alpha))

    def interval(self, axes: Axes, cell: PlottedCell, ends: Sequence[float], dotted: bool = False) -> None:
        ys = [self.track_ys[cell]] * 2
        axes.add_artist(Line2D(ends, ys, linestyle=":" if dotted else "-", color=cell.colour, linewidth=2))

    def value(self, cell: PlottedCell, words: str, right: float = WIDTH - MARGIN) -> None:
        self.write(right, self.track_ys[cell], words, "end")

    def axis_title(self, words: str) -> None:
        self.write(WIDTH / 2, self.height - 8, words, "middle")

    def svg(self) -> str:
        """To stand inside the page, where its links work and its colours follow the theme."""
        file = io.StringIO()
        FigureCanvasSVG(self.figure).print_svg(file, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        drawn = NOT_INLINE.sub("", file.getvalue()).rstrip().removesuffix("</svg>")
        return f'{drawn}<g font-size="10.5" font-family="sans-serif">{"".join(self.texts)}</g></svg>'
