"""Compares the block policies of a hybrid model, by the cache that each engine really held."""

from dataclasses import dataclass

from harness.analysis.judged_run import JudgedCell
from harness.core.evidence import Geometry
from harness.kv.packing import LayerShare, Lengths
from harness.kv.planner import AttentionSize, CacheShape, Plan, parse_lengths, typical_lengths
from harness.plugin.settings import LENGTHS
from harness.report.axes import Names, varying
from harness.report.cells import (
    geometry_of,
    having,
    ratio_text,
    shown_status,
    speed_changes,
    timing_flaw,
    timing_summary,
    was_evaluated,
)
from harness.report.groups import CellGroup
from harness.util.text import MISSING, number, size

METRIC_OF = {"ttft_p50_ms": "ttft", "output_tokens_per_s": "throughput"}
SPEEDS = {"TTFT ms": "ttft_p50_ms", "TPOT ms": "tpot_p50_ms", "tok/s": "output_tokens_per_s"}
UNRELIABLE = "†"


@dataclass(frozen=True)
class PolicyTable:
    title: str
    caption: str
    columns: list[str]
    rows: list[list[str]]


def held_plan(geometry: Geometry) -> Plan | None:
    """Returns None unless the worker reported every page of a hybrid model."""
    attention = []
    states_bytes = []
    layers: list[LayerShare] = []
    groups = []
    for group in geometry.groups:
        if not (group.page_bytes and group.padded_page_bytes and group.block_tokens):
            return None
        groups.append(list(range(len(layers), len(layers) + group.layers)))
        if group.kind == "MambaSpec":
            states_bytes += [group.page_bytes] * group.layers
            layers += [LayerShare(group.padded_page_bytes)] * group.layers
        else:
            attention += [AttentionSize(group.page_bytes // group.block_tokens, group.window_tokens)] * group.layers
            layers += [LayerShare(group.padded_page_bytes, group.block_tokens, group.window_tokens)] * group.layers
    block_tokens = geometry.attention and geometry.attention.block_tokens
    if not (states_bytes and block_tokens):
        return None
    return Plan(CacheShape(tuple(attention), tuple(states_bytes)), block_tokens, tuple(layers), groups)


def policy_tables(groups: list[CellGroup], names: Names) -> list[PolicyTable]:
    """Returns a table for each group whose cells ran a hybrid model under several policies."""
    tables = []
    for group in groups:
        planned = []
        for cell in filter(was_evaluated, group.members):
            if plan := held_plan(geometry_of(cell)):
                planned.append((cell, plan))
        if len({cell.cell.block_policy for cell, _ in planned}) > 1:
            tables.append(_table(group, planned, names))
    return tables


def _table(group: CellGroup, planned: list[tuple[JudgedCell, Plan]], names: Names) -> PolicyTable:
    cells = [cell for cell, _ in planned]
    lengths = _lengths(cells[0])
    waste_bytes = {cell.id: float(plan.waste_bytes(lengths)) for cell, plan in planned}
    first_waste = waste_bytes[cells[0].id]
    manual = [cell for cell in having(cells, "pass", "baseline") if cell.cell.block_policy == "manual"]
    hand_tuned = min(manual, key=lambda cell: waste_bytes[cell.id], default=None)
    varied = varying([names[cell.id].axes for cell in group.swept])
    other_axes = [axis for axis in varied if axis not in ("block_policy", "block_size")]

    rows = []
    for cell, plan in planned:
        policy = "hand-tuned" if cell is hand_tuned else cell.cell.block_policy
        name = " ".join([policy, *(f"{axis}={names[cell.id].axes[axis]}" for axis in other_axes)])
        if cell.is_baseline and cell.cell.block_policy == cell.cell.allocator == "stock":
            name = "stock vLLM"
        ratio = f"{waste_bytes[cell.id] / first_waste:.2f}" if first_waste else MISSING
        fit = plan.sequences((geometry_of(cell).blocks or 0) * plan.block_bytes, lengths)
        memory = [name, shown_status(cell), str(plan.block_tokens), size(waste_bytes[cell.id]), ratio, str(fit)]
        for speeds in _speeds(cell):
            rows.append(memory + speeds)
            memory = [""] * len(memory)

    spans = ", ".join(" to ".join(dict.fromkeys((str(span[0]), str(span[-1])))) for span in lengths)
    caption = f"Waste per sequence, and how many sequences fit the pool, over lengths of {spans} tokens."
    if any(cell.result.evidence.reference_timings for cell in cells):
        caption += " A speed with a 95% interval is a ratio to the baseline's."
    if hand_tuned:
        caption += " Hand-tuned is the passing manual size that wastes least."
    if flaws := sorted(set(filter(None, map(timing_flaw, cells)))):
        caption += f" {UNRELIABLE} Timing {' or '.join(flaws)}: not to be compared."
    if any(timing and timing.state == "unchecked" for timing in map(timing_summary, cells)):
        caption += " Timings are unchecked for other work on the machine."
    columns = ["policy", "status", "block", "waste", "ratio", "fit", "batch", *SPEEDS]
    return PolicyTable(f"Block policies: {group.title}", caption, columns, rows)


def _lengths(cell: JudgedCell) -> Lengths:
    if mix := cell.cell.env.get(LENGTHS):
        return parse_lengths(mix)
    return typical_lengths(geometry_of(cell).max_model_tokens or 1)


def _speeds(cell: JudgedCell) -> list[list[str]]:
    """Returns one row for each concurrency."""
    timing = timing_summary(cell)
    if timing is None:
        return [[MISSING] * (1 + len(SPEEDS))]
    mark = UNRELIABLE if timing.unreliable else ""
    changes = speed_changes(cell, None, "baseline")
    ratios: dict[tuple[str | None, int], str] = {
        (each.metric, each.concurrency): ratio_text(each) for each in changes if each.paired
    }
    rows = []
    for concurrency, figures in timing.levels.items():
        row = [str(concurrency)]
        for key in SPEEDS.values():
            ratio = ratios.get((METRIC_OF.get(key), concurrency))
            row.append((ratio or number(figures.get(key))) + mark)
        rows.append(row)
    return rows
