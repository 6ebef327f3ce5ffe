"""Decides what the plots of one baseline show. Colour only repeats what words and shapes say."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, cycle, pairwise

import matplotlib.style

from harness.analysis.judged_run import JudgedCell
from harness.report import cells
from harness.report.axes import CellName, Names
from harness.report.cells import TROUBLE, having, score_summary, shown_status
from harness.report.drawing import GREY, INK, RED, STYLE, Label, Scale, ScatterPoint, Track, scatter_plot, track_plot
from harness.report.groups import CellGroup, top_timings
from harness.report.tracer import error_in_words
from harness.util.text import GLYPHS, change, one_line
from harness.verdict.records import Rules

MAX_ROWS = 16
MAX_TROUBLED = 64
MAX_SHARE = 1e4
# These read on white and on black. Eight colours and nine markers make 72 looks.
COLOURS = ("#2b83d3", "#d98a00", "#0a9e74", "#cc79a7", "#3fb0d9", "#9068d0", "#8f9a1f", "#a9744f")
MARKERS = "os^vP<>p*"
MEMORY_BARS = (("#7da7c9", 9), ("#d98a00", 4), ("#c2589b", 12))
PAIRED = "Paired change with its 95% interval, dotted without power. Red mark: the margin."
ROUNDING = "Left of the red mark is rounding."
RATIOS = (
    "One line for each concurrency, with its 95% interval. Grey mark: the baseline. "
    "Faint: disturbed. Dotted: timed apart, so the interval leaves out drift."
)
BARS = "Blue: used. Thin orange: the unused tail of its last block. Thick pink: padding."

Labelled = Sequence[tuple[JudgedCell, Label]]
TracksOf = Callable[[JudgedCell], list[Track]]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: str


def plots_of(group: CellGroup, names: Names, rules: Rules) -> list[Plot]:
    """Draws the plots that have something to show."""
    looks = zip(cycle(COLOURS), cycle(MARKERS))
    labelled = []
    for cell in plotted_cells(group):
        colour, marker = (INK, "D") if cell.is_baseline else next(looks)
        text = _label_text(cell, names[cell.id])
        alarmed = shown_status(cell) == "regression"
        labelled.append((cell, Label(text, cells.cell_anchor(cell.id), colour, marker, alarmed)))
    compared = [(cell, label) for cell, label in labelled if not cell.is_baseline]
    margin = -rules.margin_points
    accuracy = Scale("change in score, points", (margin, 0), [(0, GREY), (margin, RED)])
    share = Scale("share of what is allowed", (-2, 1), [(0, RED)], _share_tick)
    ttft = Scale("median TTFT, times the baseline's: left is faster", (0.9, 1.1), [(1, GREY)])
    throughput = replace(ttft, title="output tokens/s, times the baseline's: right is faster")
    memory = Scale("MiB held by the mean request", (0, 0))
    speed_tracks = partial(_speed_tracks, baseline=group.baseline)
    with matplotlib.style.context(["default", STYLE]):
        plots = [
            _plot("Accuracy against the baseline", PAIRED, accuracy, compared, _accuracy_tracks),
            _plot("Divergence from the baseline", ROUNDING, share, compared, partial(_share_tracks, "divergence")),
            _plot("Tracer error", ROUNDING, share, labelled, partial(_share_tracks, "tracer")),
            _plot("Time to first token", RATIOS, ttft, compared, partial(speed_tracks, "ttft")),
            _plot("Throughput", RATIOS, throughput, compared, partial(speed_tracks, "throughput")),
            _trade_off(labelled, group),
            _plot("KV memory used and wasted", BARS, memory, labelled, _memory_tracks),
        ]
    return list(filter(None, plots))


def plotted_cells(group: CellGroup) -> list[JudgedCell]:
    """Takes the cells in trouble, the baseline, the fastest and slowest, and those nearest a bound."""
    troubled = having(group.members, *TROUBLE)[:MAX_TROUBLED]
    rates = {}
    for cell_id, timing in top_timings(group).items():
        if timing.throughput:
            rates[cell_id] = timing.throughput.ratio
    by_rate = sorted(rates, key=rates.__getitem__)

    def interest(cell: JudgedCell) -> tuple[bool, bool, float]:
        return cell.is_baseline, cell.id in by_rate[:1] + by_rate[-1:], max(_shares(cell).values(), default=0)

    sound = sorted(having(group.members, "expected", "pass", "baseline"), key=interest, reverse=True)
    notable = {cell.id for cell in sound[: max(MAX_ROWS - len(troubled), MAX_ROWS // 4)]}
    return troubled + [cell for cell in group.members if cell.id in notable]


def _shares(cell: JudgedCell) -> dict[str, float]:
    """Returns the cell's divergence and tracer error, each as a share of what is allowed."""
    shares = {}
    if tracer := cells.tracer_summary(cell):
        shares["tracer"] = tracer.times_bound
    score = score_summary(cell)
    if score and score.share_of_bound is not None:
        shares["divergence"] = score.share_of_bound
    return shares


def _label_text(cell: JudgedCell, name: CellName) -> str:
    text = name.short
    status = shown_status(cell)
    if status not in ("pass", "baseline"):
        text = f"{GLYPHS[status]} {status}: {text}"
    if name.build:
        text += f", {name.build}"
    if cell.cell.faulty:
        text += f" (fault: {cell.cell.fault})"
    return one_line(text)


def _plot(title: str, caption: str, scale: Scale, labelled: Labelled, tracks_of: TracksOf) -> Plot | None:
    """Gives a row to each cell that has the figure or is in trouble."""
    rows = []
    for cell, label in labelled:
        if tracks := tracks_of(cell):
            rows.append((label, tracks))
        elif shown_status(cell) in TROUBLE:
            why = "stopped early" if cell.result.evidence.stopped_early else "no figure"
            rows.append((label, [Track(why)]))
    svg = track_plot(rows, scale)
    return Plot(title, caption, svg) if svg else None


def _accuracy_tracks(cell: JudgedCell) -> list[Track]:
    score = score_summary(cell)
    if not score or not score.paired:
        return []
    text = change(score.paired.drop)
    if score.partial:
        text += f" (n={score.paired.n})"
    least, most = score.paired.drop_interval
    interval = (-100 * most, -100 * least)
    return [Track(text, -100 * score.paired.drop, interval, score.partial, not score.has_power)]


def _share_tracks(figure: str, cell: JudgedCell) -> list[Track]:
    share = _shares(cell).get(figure)
    if share is None:
        return []
    shown = max(min(MAX_SHARE, share), 1 / MAX_SHARE)  # In this order NaN becomes the largest.
    return [Track(error_in_words(share), math.log10(shown))]


def _share_tick(exponent: float) -> str:
    return f"{100 * 10**exponent:g}%" if exponent <= 0 else error_in_words(10**exponent)


def _speed_tracks(metric: str, cell: JudgedCell, baseline: JudgedCell | None) -> list[Track]:
    """Draws a ratio only with its interval, at the lowest, middle and highest concurrency."""
    shown = [each for each in cells.speed_changes(cell, baseline, "baseline") if each.metric == metric]
    flaw = cells.timing_flaw(cell)
    if flaw and not shown:
        return [Track(f"timing {flaw}: not compared")]
    if len(shown) > 3:
        shown = [shown[0], shown[len(shown) // 2], shown[-1]]
    tracks = []
    for each in shown:
        if each.ratio_interval:
            low, high = each.ratio_interval
            text = f"at {each.concurrency}: {cells.ratio_text(each)}"
            interval = (low, min(high, 2 * each.ratio))
            tracks.append(Track(text, each.ratio, interval, faint=flaw == "disturbed", dotted=not each.paired))
        else:
            tracks.append(Track(f"at {each.concurrency}: too few repeats or starts"))
    return tracks


def _memory_tracks(cell: JudgedCell) -> list[Track]:
    score = score_summary(cell)
    if not score or not (memory := score.memory):
        return []
    ends = accumulate((0, memory.used_bytes, memory.tail_bytes, memory.padding_bytes))
    spans = pairwise(end / 2**20 for end in ends)
    bars = [(span, *look) for span, look in zip(spans, MEMORY_BARS, strict=True)]
    return [Track(f"{memory.wasted_share:.0%} wasted", bars=bars)]


def _trade_off(labelled: Labelled, group: CellGroup) -> Plot | None:
    timings = top_timings(group)
    points = []
    for cell, label in labelled:
        lead = cell.totals.answers.lead
        timing = timings.get(cell.id)
        if not (lead and timing):
            continue
        y_interval = (100 * lead.interval[0], 100 * lead.interval[1])
        speed = timing.throughput
        if cell.is_baseline:
            points.append(ScatterPoint(label, 1, 100 * lead.value, None, y_interval))
        elif speed and speed.ratio_interval and timing.state != "disturbed":
            points.append(ScatterPoint(label, speed.ratio, 100 * lead.value, speed.ratio_interval, y_interval))
    if len(points) < 2:
        return None
    top = max(next(iter(timings.values())).levels)
    svg = scatter_plot(points, f"output tokens/s at concurrency {top}, times the baseline's", "score, %")
    caption = "With 95% intervals. A cell without a reliable ratio is left out."
    return Plot("Accuracy against throughput", caption, svg)
