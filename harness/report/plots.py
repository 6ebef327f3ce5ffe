"""One baseline's figures, as SVG. Shapes and labels carry the meaning; colour only repeats it."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.ticker import NullLocator

from harness.analysis.scores import short_name
from harness.report.entry import CellView, worst_first
from harness.report.family import CellGroup
from harness.util.text import one_line, size
from harness.verdict.records import Rules

MAX_ROWS = 16
MAX_LINES = 9
SHARE_RANGE = (1e-4, 1e4)
INK, GREY, RED = "#1f2933", "#9aa5b1", "#b42318"
LOOKS = {
    "baseline": ("D", INK),
    "pass": ("o", "#1a7f5a"),
    "regression": ("X", RED),
    "expected": ("s", "#566372"),
    "inconclusive": ("^", "#a86b00"),
}
LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#6b7280")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kvharness",
    "text.parse_math": False,
    "font.size": 8.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "hatch.linewidth": 0.5,
    "grid.color": "#eef1f4",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    uri: str


def plots_of(family: CellGroup, rules: Rules) -> list[Plot]:
    """Each painter returns its caption, or None when it has nothing to show."""
    painters: dict[str, Callable[[Axes, CellGroup], str | None]] = {
        "Accuracy against the baseline": partial(_accuracy, margin_points=rules.margin_points),
        "Divergence from the baseline": _divergence,
        "Time to first token": partial(_by_concurrency, key="ttft_p50_ms", unit="median TTFT, ms"),
        "Throughput": partial(_by_concurrency, key="output_tokens_per_s", unit="output tokens/s"),
        "Accuracy against throughput": _trade_off,
        "KV memory used and wasted": _memory,
    }
    plots = []
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for title, paint in painters.items():
            figure = Figure(figsize=(5.8, 2.5), dpi=72)
            if caption := paint(figure.add_subplot(), family):
                svg = io.BytesIO()
                canvas = FigureCanvasSVG(figure)
                TightLayoutEngine().execute(figure)  # As the figure's own engine it would cost a second drawing.
                canvas.print_svg(svg, metadata={"Date": None})
                uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
                plots.append(Plot(title, caption, uri))
    return plots


def _label(entry: CellView) -> str:
    name = one_line(entry.label)
    shortened = name if len(name) <= 40 else f"{name[:32]}…{name[-7:]}"
    shortened += f", {one_line(entry.build, 16)}" if entry.build else ""
    return f"{shortened} (fault: {one_line(entry.judged.cell.fault, 20)})" if entry.fault_mark else shortened


def _rows(axes: Axes, entries: list[CellView], badness: Callable[[CellView], float]) -> tuple[list[CellView], str]:
    """One labelled row per cell, or per one of the worst where there are too many."""
    shown = entries if len(entries) <= MAX_ROWS else sorted(entries, key=badness, reverse=True)[:MAX_ROWS]
    axes.set_yticks(range(len(shown)), [_label(entry) for entry in shown])
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.figure.set_figheight(0.7 + 0.19 * max(len(shown), 4))  # type: ignore[union-attr]
    return shown, f" The worst {len(shown)} of {len(entries)} cells." if len(shown) < len(entries) else ""


def _point(axes: Axes, x: float, y: float, entry: CellView) -> None:
    marker, colour = LOOKS[entry.standing]
    axes.plot(x, y, marker=marker, color=colour, markersize=5.5)


def _accuracy(axes: Axes, family: CellGroup, margin_points: float) -> str | None:
    paired = {entry: entry.paired for entry in family.cells if entry.paired}
    if not paired:
        return None
    shown, cut = _rows(axes, list(paired), lambda entry: paired[entry].drop)
    for row, entry in enumerate(shown):
        score = paired[entry]
        interval = [-100 * end for end in score.drop_interval]
        axes.plot(interval, [row, row], "-" if score.has_power else ":", color=LOOKS[entry.standing][1])
        _point(axes, -100 * score.drop, row, entry)
    axes.axvline(0, color=GREY, linewidth=1, zorder=1)
    axes.axvline(-margin_points, color=RED, linestyle="--", linewidth=1)
    axes.set_xlabel("change in score, points")
    return f"Paired change with its interval, dotted where the test has no power. Dashed: the margin.{cut}"


def _divergence(axes: Axes, family: CellGroup) -> str | None:
    shares = {entry: entry.share_of_bound for entry in family.cells if entry.share_of_bound is not None}
    if not shares:
        return None
    shown, cut = _rows(axes, list(shares), shares.__getitem__)
    exponents = np.log10(np.clip(np.nan_to_num([shares[e] for e in shown], nan=np.inf), *SHARE_RANGE))
    for row, entry in enumerate(shown):
        _point(axes, exponents[row], row, entry)
    ticks = range(int(np.floor(min(*exponents, -2))), int(np.ceil(max(*exponents, 1))) + 1)
    ends = {SHARE_RANGE[0]: "≤", SHARE_RANGE[1]: "≥"}
    axes.set_xticks(ticks, [f"{ends.get(10.0**tick, '')}{10.0 ** (tick + 2):.4g}" for tick in ticks])
    axes.set_xlim(ticks[0] - 0.3, ticks[-1] + 0.3)
    axes.axvline(0, color=RED, linestyle="--", linewidth=1)
    axes.set_xlabel("divergence, % of allowed")
    return f"Logprobs of greedy decoding. Left of the dashed line is rounding noise.{cut}"


def _by_concurrency(axes: Axes, family: CellGroup, key: str, unit: str) -> str | None:
    timed = [entry for entry in family.members if entry.speed]
    if not timed:
        return None
    named = timed
    if len(timed) > MAX_LINES:
        comparable = [entry for entry in timed if not entry.timing_mark]
        ranked = sorted(comparable, key=lambda entry: entry.speed[max(entry.speed)][key])
        notable = [family.baseline, family.fastest, *ranked[:2], *ranked[-2:]]
        named = [entry for entry in timed if entry in notable]
    looks = zip(cycle("osv^P<>X"), cycle(LINE_COLOURS))
    lines = []
    for entry in timed:
        series = (list(entry.speed), [found[key] for found in entry.speed.values()])
        dashes = ":" if entry.timing_mark else "-"
        if entry in named:
            marker, colour = LOOKS["baseline"] if entry is family.baseline else next(looks)
            lines += axes.plot(*series, dashes, marker=marker, color=colour, markersize=4, linewidth=1.1)
        else:
            axes.plot(*series, dashes, marker=".", color="#d5dae0", linewidth=0.6, markersize=2, zorder=1)
    levels = sorted({level for entry in timed for level in entry.speed})
    axes.set_xscale("log", base=2)
    axes.set_xticks(levels, [str(level) for level in levels])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.update_datalim([(levels[0], 0)])  # So that the margin above the highest point is a share of the whole axis.
    axes.autoscale_view()
    axes.set(xlabel="concurrent requests", ylabel=unit, ylim=(0, None))
    if named:
        axes.legend(lines, [_timed_label(entry) for entry in named], loc="center left", bbox_to_anchor=(1, 0.5))
    rest = f" Grey: {len(timed) - len(named)} more cells." if len(named) < len(timed) else ""
    return f"All repeats together. Each cell's details have tails and intervals.{rest}{_spoiled(timed, 'Dotted')}"


def _timed_label(entry: CellView) -> str:
    return f"{_label(entry)} ({entry.timing_mark})" if entry.timing_mark else _label(entry)


def _spoiled(entries: list[CellView], look: str) -> str:
    marks = sorted({entry.timing_mark for entry in entries if entry.timing_mark})
    return f" {look}: timing {' or '.join(marks)}, not to be compared." if marks else ""


def _trade_off(axes: Axes, family: CellGroup) -> str | None:
    top = family.concurrency or 0
    scores = {e: e.answers.lead for e in worst_first(family.members) if e.answers.lead and top in e.speed}
    if not scores:
        return None
    points = {e: (e.speed[top]["output_tokens_per_s"], 100 * score.value) for e, score in scores.items()}
    rates = [rate for rate, _ in points.values()]
    lows, highs = 100 * np.array([score.interval for score in scores.values()]).T
    axes.vlines(rates, lows, highs, color="#d5dae0", linewidth=1, zorder=1)
    for standing, (marker, colour) in reversed(LOOKS.items()):
        for faulty, timing_mark in product((False, True), ("", "disturbed", "reused")):
            kind = (standing, faulty, timing_mark)
            alike = [xy for e, xy in points.items() if (e.standing, bool(e.fault_mark), e.timing_mark) == kind]
            if alike:
                label, fill = (f"{standing} (fault)", "white") if faulty else (standing, colour)
                label += f" ({timing_mark})" if timing_mark else ""
                alpha = 0.35 if timing_mark else 1
                axes.plot(*np.array(alike).T, marker, color=colour, mfc=fill, markersize=5, alpha=alpha, label=label)
    if family.fastest in points:
        axes.plot(*points[family.fastest], "o", color=INK, mfc="none", markersize=11, label="fastest passing")
    name = one_line(short_name(next(iter(scores.values())).filter), 30)
    axes.set(xlabel=f"output tokens/s at concurrency {top}", ylabel=f"score ({name}), %")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return f"Each score with its 95% Wilson interval.{_spoiled(list(points), 'Faint')}"


def _memory(axes: Axes, family: CellGroup) -> str | None:
    memory = {entry: entry.memory for entry in family.members if entry.memory}
    if not memory:
        return None
    shown, cut = _rows(axes, list(memory), lambda entry: memory[entry].wasted_share)
    parts = np.array([(m.used_bytes, m.tail_bytes, m.padding_bytes) for m in map(memory.__getitem__, shown)])
    starts = parts.cumsum(axis=1) - parts
    looks = (("used", "#7da7c9", ""), ("unused tail", "#f6dfae", "|||"), ("padding", "#e8b4ae", "////"))
    for at, (label, colour, hatch) in enumerate(looks):
        widths, lefts = parts[:, at] / 2**20, starts[:, at] / 2**20
        bars = axes.barh(range(len(shown)), widths, 0.7, lefts, color=colour, hatch=hatch, label=label)
    axes.bar_label(bars, [f"{memory[entry].wasted_share:.0%}" for entry in shown], padding=3)
    axes.set_xlim(0, 1.15 * parts.sum(axis=1).max() / 2**20)
    axes.set_xlabel("MiB held by the mean request")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    pools = sorted(entry.geometry.pool_bytes for entry in memory if entry.geometry.pool_bytes)
    pool = " to ".join(dict.fromkeys(map(size, pools[:1] + pools[-1:])))
    return f"Labels give the wasted share.{pool and f' Pool: {pool}.'}{cut}"
