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
    attention, states_bytes, layers, groups = [], [], list[Layer](), []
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


def _lengths(entry: CellView) -> Lengths:
    mix = entry.judged.cell.env.get(LENGTHS)
    return parse_lengths(mix) if mix else typical_lengths(entry.geometry.max_model_tokens or 1)


def _name(entry: CellView, family: CellGroup, hand_tuned: CellView | None) -> str:
    cell = entry.judged.cell
    if entry.judged.is_baseline and (cell.block_policy, cell.allocator) == ("stock", "stock"):
        return "stock vLLM"
    name = "hand-tuned" if entry is hand_tuned else cell.block_policy
    others = [axis for axis in entry.axes if axis not in ("block_policy", "block_size")]
    varied = [axis for axis in others if len({other.axes[axis] for other in family.cells}) > 1]
    return " ".join([name, *(f"{axis}={entry.axes[axis]}" for axis in varied)])


def _speeds(entry: CellView) -> list[list[str]]:
    rows = [[str(level), *(number(found.get(key)) for key in SPEEDS.values())] for level, found in entry.speed.items()]
    if entry.timing_mark:
        rows = [[level, *(f"{figure}{SPOILED}" for figure in figures)] for level, *figures in rows]
    return rows or [[MISSING] * (1 + len(SPEEDS))]


def _table(family: CellGroup) -> PolicyTable | None:
    plans = {entry: plan for entry in family.members if entry.scored and (plan := held_plan(entry.geometry))}
    if len({entry.judged.cell.block_policy for entry in plans}) < 2:
        return None
    first = next(iter(plans))
    lengths = _lengths(first)
    waste_bytes = {entry: float(plan.waste_bytes(lengths)) for entry, plan in plans.items()}
    manual = [entry for entry in plans if entry.judged.cell.block_policy == "manual" and entry.status == "pass"]
    hand_tuned = min(manual, key=waste_bytes.__getitem__, default=None)
    rows = []
    for entry, plan in plans.items():
        memory = [
            _name(entry, family, hand_tuned),
            entry.standing,
            str(plan.block_tokens),
            size(waste_bytes[entry]),
            f"{waste_bytes[entry] / waste_bytes[first]:.2f}" if waste_bytes[first] else MISSING,
            str(plan.sequences((entry.geometry.blocks or 0) * plan.block_bytes, lengths)),
        ]
        lead, *rest = _speeds(entry)
        rows += [memory + lead, *([""] * len(memory) + speeds for speeds in rest)]
    spans = ", ".join(" to ".join(dict.fromkeys((str(span[0]), str(span[-1])))) for span in lengths)
    caption = f"Waste per sequence, and how many sequences fit the pool, over lengths of {spans} tokens."
    caption += " Hand-tuned is the passing manual size that wastes least." if hand_tuned else ""
    if marks := sorted({entry.timing_mark for entry in plans if entry.timing_mark}):
        caption += f" {SPOILED} Timing {' or '.join(marks)}: not to be compared."
    if any(entry.timing == "unchecked" for entry in plans):
        caption += " Timings are unchecked for other work on the machine."
    columns = ["policy", "status", "block", "waste", "ratio", "fit", "batch", *SPEEDS]
    return PolicyTable(f"Block policies: {family.title}", caption, columns, rows)


def policy_tables(families: list[CellGroup]) -> list[PolicyTable]:
    return [table for family in families if (table := _table(family))]
