"""Which cells the plots of one baseline name, and how each looks. Both are the same in all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from textwrap import wrap

from harness.report.entry import CellView
from harness.report.family import CellGroup
from harness.util.text import GLYPHS, one_line

MAX_ROWS = 16
MAX_TROUBLED = 64
LINE_CHARS = 60
MAX_LABEL_LINES = 4

INK = "#1f2933"
# These read on white and on black. Eight colours and nine markers make 72 looks.
COLOURS = ("#2b83d3", "#d98a00", "#0a9e74", "#cc79a7", "#3fb0d9", "#9068d0", "#8f9a1f", "#a9744f")
MARKERS = "os^vP<>p*"

# What can make a sound cell worth a row. Higher stands out more.
STANDS_OUT: tuple[Callable[[CellView], float | None], ...] = (
    lambda view: view.paired.drop if view.paired else None,
    lambda view: view.share_of_bound,
    lambda view: view.trace.times_bound if view.trace else None,
    lambda view: view.ttft_p50_ms,
    lambda view: -view.output_tokens_per_s if view.output_tokens_per_s else None,
    lambda view: view.output_tokens_per_s,
    lambda view: view.memory.wasted_share if view.memory else None,
)


@dataclass(frozen=True, eq=False)
class PlottedCell:
    view: CellView
    colour: str
    marker: str
    in_timing_plot: bool = False

    @property
    def label(self) -> str:
        view = self.view
        label = view.name
        if view.standing not in ("pass", "baseline"):
            label = f"{GLYPHS[view.standing]} {view.standing}: {label}"
        if view.build:
            label += f", {view.build}"
        if view.fault_mark:
            label += f" (fault: {view.judged.cell.fault})"
        if self.in_timing_plot and view.timing_mark:
            label += f" ({view.timing_mark})"
        return one_line(label)

    @cached_property
    def label_lines(self) -> list[str]:
        return wrap(self.label, LINE_CHARS, break_on_hyphens=False, max_lines=MAX_LABEL_LINES, placeholder="…")


def plotted_cells(group: CellGroup) -> list[PlottedCell]:
    """The cells in trouble, and then as many others as there is room for, in the sweep's order."""
    troubled = group.troubled[:MAX_TROUBLED]
    sound = [view for view in group.members if not view.troubled and view.status != "unsupported"]
    room = max(MAX_ROWS - len(troubled), MAX_ROWS // 4)
    notable = _most_notable(sound, group)[:room]
    looks = zip(cycle(COLOURS), cycle(MARKERS))
    cells = []
    for view in troubled + [view for view in sound if view in notable]:
        colour, marker = (INK, "D") if view is group.baseline else next(looks)
        cells.append(PlottedCell(view, colour, marker))
    return cells


def _most_notable(sound: list[CellView], group: CellGroup) -> list[CellView]:
    """The baseline, the fastest cell and expected failures. Then the first by each figure, the second, and so on."""
    best_rank = dict.fromkeys(sound, len(sound))
    for figure in STANDS_OUT:
        values = {view: value for view in sound if (value := figure(view)) is not None}
        if len(set(values.values())) < 2:
            continue
        for rank, view in enumerate(sorted(values, key=values.__getitem__, reverse=True)):
            best_rank[view] = min(best_rank[view], rank)

    def priority(view: CellView) -> tuple[bool, bool, bool, int]:
        return view is not group.baseline, view is not group.fastest, view.standing != "expected", best_rank[view]

    return sorted(sound, key=priority)
