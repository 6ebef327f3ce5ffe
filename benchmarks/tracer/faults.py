"""Every fault in bfloat16: the known ones, the three named ones, and the further ones from public reports."""

import json
from pathlib import Path

from benchmarks.table import Options, Table
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.catalogue import FURTHER, NAMED, overrides_of
from harness.config.grid import trigger_overrides
from harness.core.faults import FAULTS

MIN_MARGIN = 5
FIRST_TRY = Path(__file__).with_name("first_try.json")


def miss_of(outcome: Outcome, min_margin: float) -> str | None:
    """A false hit has no size, so it needs no margin."""
    if not outcome.ran:
        return f"{outcome.status}: {outcome.reason}"
    if not outcome.triggered:
        return "its trigger never occurred" if outcome.status == "pass" else "an alarm without its trigger"
    if not outcome.caught:
        return "it occurred, and passed"
    if outcome.margin < min_margin and not outcome.false_hit:
        return f"caught at only {outcome.margin:.1f} times the bound"
    return None


def _result(outcome: Outcome) -> list[object]:
    if not outcome.caught:
        return ["**missed**" if outcome.ran else f"**{outcome.status}**", f"{outcome.margin:.1f}", ""]
    margins = [f"{outcome.margin:,.1f}"] if outcome.margin > 1 else []
    if outcome.false_hit:
        margins.append("false hit")
    return ["caught", ", ".join(margins), outcome.hypothesis or ""]


def measure(options: Options) -> Table:
    cells = Cells(options.folder, options.overrides, options.lanes)
    sample = options.sample
    header = ["fault", "group", "result", "times the bound", "hypothesis", "first try"]
    table = Table("Faults in bfloat16", header)
    first_try = json.loads(FIRST_TRY.read_text())
    first_results = {name: entry["result"] for name, entry in first_try["faults"].items()}
    groups = {
        "known": {name: [f"fault={name}", *trigger_overrides(name, "cpu")] for name in FAULTS},
        "named": {fault.__name__: overrides_of(fault) for fault in NAMED},
        "further": {fault.__name__: overrides_of(fault) for fault in FURTHER},
    }
    reports = {fault.__name__: fault.report for fault in (*NAMED, *FURTHER)}
    trials = []
    for faults in groups.values():  # A margin is the largest error of the whole workload.
        trials += [Trial(name, [*faults[name], "tracer.full_map=true"]) for name in list(faults)[:sample]]
    outcomes = dict(zip((trial.label for trial in trials), cells.verify(trials), strict=True))
    for group, faults in groups.items():
        for name in list(faults)[:sample]:
            outcome = outcomes[name]
            label = f"[`{name}`]({reports[name]})" if reports.get(name) else f"`{name}`"
            table.rows.append([label, group, *_result(outcome), first_results.get(name, "")])
            if miss := miss_of(outcome, 1 if group == "further" else MIN_MARGIN):
                table.misses.append(f"{name}: {miss}")

    caught_at_first = sum(first_results[fault.__name__] == "caught" for fault in FURTHER)
    table.figures["Faults from public reports, caught at first sight"] = f"{caught_at_first} of {len(FURTHER)}"
    caught = sum(outcome.caught for outcome in outcomes.values())
    table.figures["All injected faults, caught now"] = f"{caught} of {len(outcomes)}"
    table.notes.append(
        "Each fault is one cell in bfloat16 with seed 0. Those from public reports were written after the workload "
        f"was frozen at {first_try['workload']}, so their first try is the rate to expect for an unseen fault."
    )
    return table
