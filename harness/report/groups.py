"""Gathers each baseline with its cells, lays them out as a heat map, and ranks them by speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.core.cell import AUTO, FLAG_PREFIX
from harness.report.axes import DEPLOYMENT_AXES, PREFILL, Names, group_key, is_set, varying
from harness.report.cells import TimingSummary, geometry_of, ratio_text, severity, timing_summary
from harness.util.text import count
from harness.verdict.records import SpeedChange

MAX_COLUMNS = 10
ROOMY_COLUMNS = 6
ROOMY_CELLS = 12

Key = tuple[str, ...]


@dataclass(frozen=True)
class CellGroup:
    """Holds cells whose figures can be compared. `members` starts with the baseline, if any."""

    title: str
    protocol: str
    baseline: JudgedCell | None
    members: list[JudgedCell]

    @property
    def evaluated(self) -> bool:
        return self.members[0].checks.evaluation

    @property
    def swept(self) -> list[JudgedCell]:
        return [cell for cell in self.members if not (cell.is_baseline or cell.canary)]


def cell_groups(run: JudgedRun, names: Names) -> list[CellGroup]:
    """Groups cells by their baseline, or else by model and dtype. The worst group comes first."""
    members: dict[object, list[JudgedCell]] = {}
    for cell in sorted(run.cells, key=lambda cell: not cell.is_baseline):
        members.setdefault(group_key(cell), []).append(cell)
    groups = []
    for cells in members.values():
        baseline = cells[0] if cells[0].is_baseline else None
        groups.append(CellGroup(_title(cells, names), _protocol(cells), baseline, cells))
    return sorted(groups, key=lambda group: min(map(severity, group.members)))


def _title(cells: list[JudgedCell], names: Names) -> str:
    first = cells[0]
    parts = [first.cell.model]
    dtypes = [geometry_of(cell).dtype for cell in cells]
    dtype = next(filter(None, dtypes), first.cell.dtype)
    if dtype != AUTO:
        parts.append(dtype)
    if first.checks.evaluation:
        parts.append(first.question_set.dataset)
    parts += [_shared_deployment(cells, names), names[first.id].hardware]
    return " · ".join(filter(None, parts))


def _shared_deployment(cells: list[JudgedCell], names: Names) -> str:
    """Names the parallelism and features that all cells have, and that no label therefore shows."""
    table = [names[cell.id].axes for cell in cells if not (cell.is_baseline or cell.canary)]
    differing = varying(table)
    words = []
    for name in next(iter(table), ()):
        is_deployment = name in DEPLOYMENT_AXES or name.startswith((PREFILL, FLAG_PREFIX))
        if is_deployment and is_set(table[0], name) and name not in differing:
            words.append(f"{name}={table[0][name]}")
    return " ".join(words)


def _protocol(cells: list[JudgedCell]) -> str:
    if not cells[0].checks.evaluation:
        return "Checked by a tracer"
    asked = cells[0].question_set
    shots = f"{asked.shots}-shot"
    if asked.shared_shots:
        shots += " (shared shots)"
    lengths = f"answers of {asked.min_tokens} to {asked.max_tokens} tokens"
    questions = count(len(asked.questions), "question")
    return ", ".join([questions, shots, *asked.manner, lengths, f"seed {asked.seed}"])


@dataclass(frozen=True)
class HeatMap:
    row_axes: list[str]
    column_axes: list[str]
    rows: list[Key]
    columns: list[Key]
    slots: dict[tuple[Key, Key], list[JudgedCell]]

    @property
    def dense(self) -> bool:
        return len(self.columns) > ROOMY_COLUMNS or len(self.slots) > ROOMY_CELLS

    def headings(self, level: int) -> list[tuple[str, int]]:
        """Lists the values of one column axis, each with the number of columns that it spans."""
        spans = groupby(self.columns, key=lambda column: column[: level + 1])
        return [(prefix[-1], len(list(columns))) for prefix, columns in spans]


def heat_map(cells: Sequence[JudgedCell], names: Names) -> HeatMap:
    """Puts the first axis down the rows, with as many more as it takes for the rest to fit."""
    table = [names[cell.id].axes for cell in cells]
    varied = varying(table) or ["backend"]
    places = {name: [axes[name] for axes in table].index for name in varied}

    def keys(axis_names: list[str]) -> list[Key]:
        in_order = sorted(table, key=lambda axes: [places[name](axes[name]) for name in axis_names])
        return list(dict.fromkeys(tuple(axes[name] for name in axis_names) for axes in in_order))

    split = min(1, len(varied) - 1)
    while len(keys(varied[split:])) > MAX_COLUMNS:
        split += 1
    slots: dict[tuple[Key, Key], list[JudgedCell]] = {}
    for cell, axes in zip(cells, table, strict=True):
        key = tuple(axes[name] for name in varied)
        slots.setdefault((key[:split], key[split:]), []).append(cell)
    return HeatMap(varied[:split], varied[split:], keys(varied[:split]), keys(varied[split:]), slots)


def top_timings(group: CellGroup) -> dict[str, TimingSummary]:
    """Returns, by cell id, the timings that reach the group's highest concurrency."""
    timings = {}
    for cell in group.members:
        if timing := timing_summary(cell):
            timings[cell.id] = timing
    top = max((max(timing.levels) for timing in timings.values()), default=0)
    return {cell_id: timing for cell_id, timing in timings.items() if top in timing.levels}


def speed_ranking(group: CellGroup, names: Names) -> str:
    """Names the passing cell that is shown to be faster than every other, or says why none is."""
    timings = top_timings(group)
    passing = {}
    for cell in group.swept:
        if cell.id in timings and cell.verdict.status == "pass" and not cell.cell.faulty:
            passing[cell.id] = timings[cell.id]
    if len(passing) < 2:
        return ""
    if disturbed := sum(timing.state == "disturbed" for timing in passing.values()):
        return f"No ranking by speed: the timings of {count(disturbed, 'passing cell')} are disturbed."
    ratios = {cell_id: timing.throughput for cell_id, timing in passing.items() if timing.throughput}
    if len(ratios) < len(passing):
        return "No ranking by speed: not every passing cell was timed together with the baseline."
    leader = max(ratios, key=lambda cell_id: ratios[cell_id].ratio)
    fastest = ratios.pop(leader)
    if not all(_is_faster(fastest, rival) for rival in ratios.values()):
        return "No ranking by speed: the timings do not separate the cells."

    sentence = f"Fastest passing cell: {names[leader].label}, {ratio_text(fastest)} times the baseline's tokens/s"
    sentence += f" at concurrency {fastest.concurrency}"
    if any(timing.state == "unchecked" for timing in passing.values()):
        sentence += " (unchecked for other work on the machine)"
    return f"{sentence}."


def _is_faster(one: SpeedChange, other: SpeedChange) -> bool:
    return bool(one.ratio_interval and other.ratio_interval and one.ratio_interval[0] > other.ratio_interval[1])
