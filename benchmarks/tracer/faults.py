"""Every fault in bfloat16: the known ones, the three named ones, and the further ones from public reports."""

import json
from pathlib import Path

from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.catalogue import FURTHER, NAMED, overrides_of
from benchmarks.tracer.table import Table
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


def measure(cells: Cells, sample: int | None) -> Table:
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
    trials = [Trial(name, faults[name]) for faults in groups.values() for name in list(faults)[:sample]]
    outcomes = dict(zip((trial.label for trial in trials), cells.verify(trials), strict=True))
    for group, faults in groups.items():
        caught = []
        for name in list(faults)[:sample]:
            outcome = outcomes[name]
            caught.append(outcome.caught)
            label = f"[`{name}`]({reports[name]})" if reports.get(name) else f"`{name}`"
            table.rows.append([label, group, *_result(outcome), first_results.get(name, "")])
            if miss := miss_of(outcome, 1 if group == "further" else MIN_MARGIN):
                table.misses.append(f"{name}: {miss}")
        table.notes.append(f"Caught {sum(caught)} of {len(caught)} {group} faults.")

    caught_at_first = sum(first_results[fault.__name__] == "caught" for fault in FURTHER)
    table.notes.append(
        f"At their first try, with the workload of commit {first_try['workload']}, {caught_at_first} of the "
        f"{len(FURTHER)} further faults were caught. The targets are all faults, and {MIN_MARGIN} times the bound "
        "for the known and the named ones."
    )
    return table
