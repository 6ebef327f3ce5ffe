"""The block policies of a hybrid model side by side, worked out from the cache that each engine really held."""

from dataclasses import dataclass

from harness.core.evidence import Geometry
from harness.kv.packing import Layer, Lengths
from harness.kv.planner import Attention, CacheShape, Plan, parse_lengths, typical_lengths
from harness.plugin.settings import LENGTHS
from harness.report.entry import CellView
from harness.report.family import CellGroup
from harness.util.text import MISSING, number, size

SPEEDS = {"TTFT ms": "ttft_p50_ms", "TPOT ms": "tpot_p50_ms", "tok/s": "output_tokens_per_s"}
SPOILED = "†"


@dataclass(frozen=True)
class PolicyTable:
    title: str
    caption: str
    columns: list[str]
    rows: list[list[str]]


def held_plan(geometry: Geometry) -> Plan | None:
    """None unless the worker reported every page of a hybrid model."""
    attention = []
    states_bytes = []
    layers: list[Layer] = []
    groups = []
    for group in geometry.groups:
        if not (group.page_bytes and group.padded_page_bytes and group.block_tokens):
            return None
        groups.append(list(range(len(layers), len(layers) + group.layers)))
        if group.kind == "MambaSpec":
            states_bytes += [group.page_bytes] * group.layers
            layers += [Layer(group.padded_page_bytes)] * group.layers
        else:
            attention += [Attention(group.page_bytes // group.block_tokens, group.window_tokens)] * group.layers
            layers += [Layer(group.padded_page_bytes, group.block_tokens, group.window_tokens)] * group.layers
    block_tokens = geometry.attention and geometry.attention.block_tokens
    if not (states_bytes and block_tokens):
        return None
    return Plan(CacheShape(tuple(attention), tuple(states_bytes)), block_tokens, tuple(layers), groups)


def _lengths(view: CellView) -> Lengths:
    mix = view.judged.cell.env.get(LENGTHS)
    return parse_lengths(mix) if mix else typical_lengths(view.geometry.max_model_tokens or 1)


def _name(view: CellView, group: CellGroup, hand_tuned: CellView | None) -> str:
    cell = view.judged.cell
    if view.judged.is_baseline and (cell.block_policy, cell.allocator) == ("stock", "stock"):
        return "stock vLLM"
    name = "hand-tuned" if view is hand_tuned else cell.block_policy
    others = [axis for axis in view.axes if axis not in ("block_policy", "block_size")]
    varied = [axis for axis in others if len({other.axes[axis] for other in group.cells}) > 1]
    return " ".join([name, *(f"{axis}={view.axes[axis]}" for axis in varied)])


def _speeds(view: CellView) -> list[list[str]]:
    """One row for each concurrency."""
    mark = SPOILED if view.timing_mark else ""
    rows = []
    for concurrency, figures in view.speed.items():
        rows.append([str(concurrency), *(number(figures.get(key)) + mark for key in SPEEDS.values())])
    return rows or [[MISSING] * (1 + len(SPEEDS))]


def _table(group: CellGroup) -> PolicyTable | None:
    plans = {view: plan for view in group.members if view.scored and (plan := held_plan(view.geometry))}
    if len({view.judged.cell.block_policy for view in plans}) < 2:
        return None
    first = next(iter(plans))
    lengths = _lengths(first)
    waste_bytes = {view: float(plan.waste_bytes(lengths)) for view, plan in plans.items()}
    manual = [view for view in plans if view.judged.cell.block_policy == "manual" and view.status == "pass"]
    hand_tuned = min(manual, key=waste_bytes.__getitem__, default=None)
    rows = []
    for view, plan in plans.items():
        memory = [
            _name(view, group, hand_tuned),
            view.standing,
            str(plan.block_tokens),
            size(waste_bytes[view]),
            f"{waste_bytes[view] / waste_bytes[first]:.2f}" if waste_bytes[first] else MISSING,
            str(plan.sequences((view.geometry.blocks or 0) * plan.block_bytes, lengths)),
        ]
        for speeds in _speeds(view):
            rows.append(memory + speeds)
            memory = [""] * len(memory)
    spans = ", ".join(" to ".join(dict.fromkeys((str(span[0]), str(span[-1])))) for span in lengths)
    caption = f"Waste per sequence, and how many sequences fit the pool, over lengths of {spans} tokens."
    if hand_tuned:
        caption += " Hand-tuned is the passing manual size that wastes least."
    if marks := sorted({view.timing_mark for view in plans if view.timing_mark}):
        caption += f" {SPOILED} Timing {' or '.join(marks)}: not to be compared."
    if any(view.timing == "unchecked" for view in plans):
        caption += " Timings are unchecked for other work on the machine."
    columns = ["policy", "status", "block", "waste", "ratio", "fit", "batch", *SPEEDS]
    return PolicyTable(f"Block policies: {group.title}", caption, columns, rows)


def policy_tables(families: list[CellGroup]) -> list[PolicyTable]:
    return [table for group in families if (table := _table(group))]
