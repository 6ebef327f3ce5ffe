"""Draws figures as narrow as a phone, with a labelled row for each cell. Lengths are pixels.

matplotlib draws the axes and the data. The labels are added as SVG text, so that they can be links.
"""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from textwrap import wrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

WIDTH = 372
MARGIN = 6
LINE_HEIGHT = 13
TRACK_HEIGHT = 15
AXIS_HEIGHT = 36
SCATTER_HEIGHT = 190
LINE_CHARS = 60
CHAR_WIDTH = 5.4
FAINT_ALPHA = 0.45

# report.css gives each of these another value in the dark theme.
INK = "#1f2933"
SOFT = "#566372"
GREY = "#9aa5b1"
PALE = "#dde2e8"
RED = "#b42318"
STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvharness",
    "font.size": 10,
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
}
# What is wrong inside a page: the prologue, a style for every element, repeated ids, indentation.
NOT_INLINE = re.compile(r'\A.*?(?=<svg)|<style.*?</style>|(?<=<g) id="[^"]*"|(?<=>)\s+(?=<)', re.S)

Span = tuple[float, float]


@dataclass(frozen=True)
class Label:
    """Says how a cell is named and marked in every plot."""

    text: str
    anchor: str
    colour: str
    marker: str
    alarmed: bool


@dataclass(frozen=True)
class Track:
    """Describes one line under a label. Without `x` or `bars` it has only its text."""

    text: str
    x: float | None = None
    interval: Span | None = None
    faint: bool = False
    dotted: bool = False
    bars: Sequence[tuple[Span, str, int]] = ()  # Each with its colour and thickness.


@dataclass(frozen=True)
class Scale:
    title: str
    included: Span  # The axis reaches at least this far.
    rules: Sequence[tuple[float, str]] = ()  # Upright marks on every track, with their colours.
    whole_ticks: Callable[[float], str] | None = None  # Labels the ticks, at whole numbers only.


@dataclass(frozen=True)
class ScatterPoint:
    label: Label
    x: float
    y: float
    x_interval: Span | None
    y_interval: Span


def _text(x: float, y: float, words: str, colour: str = SOFT, anchor: str = "start") -> str:
    look = f'text-anchor="{anchor}" style="fill: {colour}"'
    return f'<text x="{x:g}" y="{y + 3.5:g}" {look}>{escape(words)}</text>'


def _link(label: Label, left: float, top: float) -> tuple[str, float]:
    """Returns a label as a link to the cell's evidence, and the y of its lower edge."""
    colour = RED if label.alarmed else INK
    lines = wrap(label.text, LINE_CHARS, break_on_hyphens=False, max_lines=4, placeholder="…")
    svg = f'<a href="#{label.anchor}">'
    for line in lines:
        svg += _text(left, top + 8, line, colour)
        top += LINE_HEIGHT
    return f"{svg}</a>", top


def _axes(height: float, left: float, top: float, width: float, bottom: float) -> Axes:
    """Makes a figure of this height with one pair of axes."""
    figure = Figure(figsize=(WIDTH / 72, height / 72), dpi=72)
    return figure.add_axes((left / WIDTH, 1 - bottom / height, width / WIDTH, (bottom - top) / height))


def _svg(axes: Axes, texts: list[str]) -> str:
    file = io.StringIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.canvas.print_figure(file, format="svg", metadata=metadata)
    drawn = NOT_INLINE.sub("", file.getvalue()).rstrip().removesuffix("</svg>")
    return f'{drawn}<g font-size="10.5" font-family="sans-serif">{"".join(texts)}</g></svg>'


def track_plot(rows: Sequence[tuple[Label, Sequence[Track]]], scale: Scale) -> str:
    """Draws each row's tracks on one scale. Returns nothing if no track has data."""
    texts = []
    drawn = []
    bottom = 0.0
    for label, tracks in rows:
        link, bottom = _link(label, MARGIN, bottom)
        texts.append(link)
        for track in tracks:
            texts.append(_text(WIDTH - MARGIN, bottom + 8, track.text, anchor="end"))
            if track.x is not None or track.bars:
                drawn.append((label, track, bottom + 8))
            bottom += TRACK_HEIGHT
        bottom += 5
    if not drawn:
        return ""
    texts.append(_text(WIDTH / 2, bottom + AXIS_HEIGHT - 8, scale.title, anchor="middle"))

    text_width = CHAR_WIDTH * max(len(track.text) for _, track, _ in drawn)
    axes = _axes(bottom + AXIS_HEIGHT, 16, 0, WIDTH - 36 - text_width, bottom)
    ys = [y for _, _, y in drawn]
    axes.hlines(ys, 0, 1, transform=axes.get_yaxis_transform(), color=PALE, linewidth=1, zorder=0)
    axes.plot(scale.included, (0, 0), linestyle="none")
    for x, colour in scale.rules:
        axes.plot([x] * len(ys), ys, "|", color=colour, markersize=13, markeredgewidth=1.2)
    for label, track, y in drawn:
        _draw_track(axes, label, track, y)
    axes.set_ylim(bottom, 0)
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=bool(scale.whole_ticks)))
    if tick_text := scale.whole_ticks:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: tick_text(x)))
    return _svg(axes, texts)


def _draw_track(axes: Axes, label: Label, track: Track, y: float) -> None:
    for span, colour, thickness in track.bars:
        axes.plot(span, [y, y], color=colour, linewidth=thickness)
    if track.interval:
        axes.plot(track.interval, [y, y], ":" if track.dotted else "-", color=label.colour, linewidth=2)
    if track.x is not None:
        alpha = FAINT_ALPHA if track.faint else 1
        axes.plot(track.x, y, marker=label.marker, color=label.colour, alpha=alpha)


def scatter_plot(points: Sequence[ScatterPoint], x_title: str, y_title: str) -> str:
    """Draws each point with its intervals, and lists their labels below as the legend."""
    texts = [_text(WIDTH / 2, SCATTER_HEIGHT + 35, x_title, anchor="middle")]
    keys = []
    bottom = SCATTER_HEIGHT + 48.0
    for point in points:
        keys.append(bottom + 11)
        link, bottom = _link(point.label, MARGIN + 14, bottom + 3)
        texts.append(link)

    axes = _axes(bottom + 3, 50, MARGIN, WIDTH - 64, SCATTER_HEIGHT + MARGIN)
    for point, key_y in zip(points, keys, strict=True):
        look: dict[str, Any] = {"marker": point.label.marker, "color": point.label.colour}
        axes.figure.add_artist(Line2D([(MARGIN + 4) / WIDTH], [1 - key_y / (bottom + 3)], **look))
        axes.plot(point.x, point.y, **look)
        axes.plot([point.x] * 2, point.y_interval, color=PALE, linewidth=1, zorder=1)
        if point.x_interval:
            axes.plot(point.x_interval, [point.y] * 2, color=point.label.colour, linewidth=1)
    axes.margins(0.08)
    left, right = axes.get_xlim()
    middle = (left + right) / 2
    axes.set_xlim(min(left, 0.9 * middle), max(right, 1.1 * middle))  # Equal speeds look equal.
    axes.locator_params(nbins=5)
    axes.set_ylabel(y_title)
    return _svg(axes, texts)
