"""Decides what the plots of one baseline show. Colour only repeats what words and shapes say."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import matplotlib.style

from harness.analysis.judged_run import JudgedCell
from harness.report.axes import CellName, Names
from harness.report.cells import (
    TROUBLE,
    cell_anchor,
    having,
    score_summary,
    shown_status,
    speed_changes,
    timing_flaw,
    timing_summary,
    tracer_summary,
)
from harness.report.drawing import GREY, INK, RED, STYLE, Label, Scale, ScatterPoint, Track, scatter_plot, track_plot
from harness.report.groups import CellGroup, top_timings
from harness.report.tracer import error_in_words
from harness.util.text import GLYPHS, change, one_line
from harness.verdict.records import Rules

MAX_ROWS = 16
MAX_TROUBLED = 64
MAX_EXPONENT = 4
# These read on white and on black. Eight colours and nine markers make 72 looks.
COLOURS = ("#2b83d3", "#d98a00", "#0a9e74", "#cc79a7", "#3fb0d9", "#9068d0", "#8f9a1f", "#a9744f")
MARKERS = "os^vP<>p*"
MEMORY_BARS = (("#7da7c9", 9), ("#d98a00", 4), ("#c2589b", 12))
SPEED_TITLES = {
    "ttft": ("Time to first token", "median TTFT, times the baseline's: left is faster"),
    "throughput": ("Throughput", "output tokens/s, times the baseline's: right is faster"),
}

Labelled = Sequence[tuple[JudgedCell, Label]]
Rows = list[tuple[Label, list[Track]]]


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
        labelled.append((cell, Label(text, cell_anchor(cell.id), colour, marker, alarmed)))
    compared = [(cell, label) for cell, label in labelled if not cell.is_baseline]
    with matplotlib.style.context(["default", STYLE]):
        plots = [
            _accuracy(compared, rules.margin_points),
            _against_bound(compared, _divergence, "Divergence from the baseline"),
            _against_bound(labelled, _tracer_error, "Tracer error"),
            _speed(compared, group.baseline, "ttft"),
            _speed(compared, group.baseline, "throughput"),
            _trade_off(labelled, group),
            _memory(labelled),
        ]
    return list(filter(None, plots))


def plotted_cells(group: CellGroup) -> list[JudgedCell]:
    """Takes the cells in trouble, and then the sound ones that come first by some figure."""
    troubled = having(group.members, *TROUBLE)[:MAX_TROUBLED]
    sound = having(group.members, "expected", "pass", "baseline")
    figures = {cell.id: _figures(cell) for cell in sound}
    best_rank = dict.fromkeys(figures, len(sound))
    for name in {name for own in figures.values() for name in own}:
        values = {cell_id: own[name] for cell_id, own in figures.items() if name in own}
        if len(set(values.values())) > 1:
            for rank, cell_id in enumerate(sorted(values, key=values.__getitem__, reverse=True)):
                best_rank[cell_id] = min(best_rank[cell_id], rank)
    sound.sort(key=lambda cell: (not cell.is_baseline, not cell.excused, best_rank[cell.id]))
    room = max(MAX_ROWS - len(troubled), MAX_ROWS // 4)
    notable = {cell.id for cell in sound[:room]}
    return troubled + [cell for cell in group.members if cell.id in notable]


def _figures(cell: JudgedCell) -> dict[str, float]:
    """Returns what can make a sound cell worth a row. Higher stands out more."""
    figures = {"divergence": _divergence(cell), "tracer": _tracer_error(cell)}
    if score := score_summary(cell):
        figures["drop"] = score.paired.drop if score.paired else None
        figures["waste"] = score.memory.wasted_share if score.memory else None
    if timing := timing_summary(cell):
        figures.update(ttft=timing.ttft_ms, fast=timing.tokens_per_s, slow=-timing.tokens_per_s)
    return {name: value for name, value in figures.items() if value is not None}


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


def _rows(labelled: Labelled, tracks_of: Callable[[JudgedCell], list[Track]]) -> Rows:
    """Gives a row to each cell with the figure or in trouble, or none if nothing can be drawn."""
    rows = []
    for cell, label in labelled:
        tracks = tracks_of(cell)
        if not tracks and shown_status(cell) in TROUBLE:
            tracks = [Track("stopped early" if cell.result.evidence.stopped_early else "no figure")]
        if tracks:
            rows.append((label, tracks))
    has_data = any(track.x is not None or track.bars for _, tracks in rows for track in tracks)
    return rows if has_data else []


def _limits(rows: Rows, *included: float) -> tuple[float, float]:
    ends = list(included)
    for _, tracks in rows:
        for track in tracks:
            ends += [span[1] for span, _, _ in track.bars]
            if track.x is not None:
                ends += [track.x, *(track.interval or ())]
    air = 0.05 * (max(ends) - min(ends))
    return min(ends) - air, max(ends) + air


def _accuracy(labelled: Labelled, margin_points: float) -> Plot | None:
    def tracks(cell: JudgedCell) -> list[Track]:
        score = score_summary(cell)
        if not score or not score.paired:
            return []
        text = change(score.paired.drop)
        if score.partial:
            text += f" (n={score.paired.n})"
        least, most = score.paired.drop_interval
        interval = (-100 * most, -100 * least)
        return [Track(text, -100 * score.paired.drop, interval, score.partial, not score.has_power)]

    if not (rows := _rows(labelled, tracks)):
        return None
    rules = [(0, GREY), (-margin_points, RED)]
    scale = Scale("change in score, points", _limits(rows, 0, -margin_points), rules)
    caption = "Paired change with its 95% interval, dotted where the test has no power. Red mark: the margin."
    return Plot("Accuracy against the baseline", caption, track_plot(rows, scale))


def _divergence(cell: JudgedCell) -> float | None:
    score = score_summary(cell)
    return score.share_of_bound if score else None


def _tracer_error(cell: JudgedCell) -> float | None:
    tracer = tracer_summary(cell)
    return tracer.times_bound if tracer else None


def _against_bound(labelled: Labelled, share_of: Callable[[JudgedCell], float | None], title: str) -> Plot | None:
    def tracks(cell: JudgedCell) -> list[Track]:
        share = share_of(cell)
        if share is None:
            return []
        exponent: float = MAX_EXPONENT
        if share < 10**MAX_EXPONENT:  # NaN is not.
            exponent = math.log10(max(share, 10**-MAX_EXPONENT))
        return [Track(error_in_words(share), exponent)]

    def tick_text(exponent: float) -> str:
        return f"{100 * 10**exponent:g}%" if exponent <= 0 else error_in_words(10**exponent)

    if not (rows := _rows(labelled, tracks)):
        return None
    scale = Scale("share of what is allowed", _limits(rows, -2, 1), [(0, RED)], tick_text)
    return Plot(title, "Left of the red mark is rounding.", track_plot(rows, scale))


def _speed_tracks(cell: JudgedCell, baseline: JudgedCell | None, metric: str) -> list[Track]:
    """Draws a ratio only with its interval, at the lowest, middle and highest concurrency."""
    if flaw := timing_flaw(cell):
        return [Track(f"timing {flaw}: not compared")]
    changes = [each for each in speed_changes(cell, baseline, "baseline") if each.metric == metric]
    if len(changes) > 3:
        changes = [changes[0], changes[len(changes) // 2], changes[-1]]
    tracks = []
    for each in changes:
        if not each.ratio_interval:
            tracks.append(Track(f"at {each.concurrency}: too few repeats"))
            continue
        low, high = each.ratio_interval
        text = f"at {each.concurrency}: {each.ratio:.2f} ({low:.2f} to {high:.2f})"
        tracks.append(Track(text, each.ratio, (low, min(high, 2 * each.ratio))))
    return tracks


def _speed(labelled: Labelled, baseline: JudgedCell | None, metric: str) -> Plot | None:
    if not (rows := _rows(labelled, partial(_speed_tracks, baseline=baseline, metric=metric))):
        return None
    title, axis_title = SPEED_TITLES[metric]
    scale = Scale(axis_title, _limits(rows, 0.9, 1.1), [(1, GREY)])
    caption = "One line for each concurrency, with its 95% interval. Grey mark: the baseline."
    return Plot(title, caption, track_plot(rows, scale))


def _trade_off(labelled: Labelled, group: CellGroup) -> Plot | None:
    timings = top_timings(group)
    labels = {cell.id: label for cell, label in labelled}
    points = []
    for cell in [cell for cell, _ in labelled] + [cell for cell in group.members if cell.id not in labels]:
        score = score_summary(cell)
        timing = timings.get(cell.id)
        if not (score and score.answers.lead and timing):
            continue
        label = labels.get(cell.id)
        if label and timing.unreliable:
            label = replace(label, text=f"{label.text} ({timing.state})")
        lead = score.answers.lead
        y_interval = (100 * lead.interval[0], 100 * lead.interval[1])
        x, y = timing.tokens_per_s, 100 * lead.value
        points.append(ScatterPoint(label, x, y, timing.interval, y_interval, timing.unreliable))
    if len(points) < 2:
        return None
    top = max(next(iter(timings.values())).levels)
    svg = scatter_plot(points, f"output tokens/s at concurrency {top}", "score, %")
    caption = "Each cell with its 95% intervals. A regression is ringed, and an unreliable timing is faint."
    if untimed := [label.text for cell, label in labelled if label.alarmed and cell.id not in timings]:
        caption += f" Not timed: {one_line('; '.join(untimed), 300)}."
    return Plot("Accuracy against throughput", caption, svg)


def _memory(labelled: Labelled) -> Plot | None:
    def tracks(cell: JudgedCell) -> list[Track]:
        score = score_summary(cell)
        if not score or not score.memory:
            return []
        parts = (score.memory.used_bytes, score.memory.tail_bytes, score.memory.padding_bytes)
        bars = []
        start = 0.0
        for part, (colour, thickness) in zip(parts, MEMORY_BARS, strict=True):
            bars.append(((start, start + part / 2**20), colour, thickness))
            start += part / 2**20
        return [Track(f"{score.memory.wasted_share:.0%} wasted", bars=bars)]

    if not (rows := _rows(labelled, tracks)):
        return None
    scale = Scale("MiB held by the mean request", (0, _limits(rows, 0)[1]))
    caption = "Blue: used. Thin orange: the unused tail of its last block. Thick pink: padding."
    return Plot("KV memory used and wasted", caption, track_plot(rows, scale))
