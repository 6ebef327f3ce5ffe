"""Lists the cells that a sweep would run, with their commands and about how long each takes."""

from harness.api.result import Result
from harness.config.grid import Grid
from harness.config.named_inputs import check_named_inputs
from harness.config.parallelism import width
from harness.core.cell import AUTO, Cell
from harness.engine.command import serve_command
from harness.engine.preflight import ask_backends
from harness.store.records import Checks, Entry
from harness.sweep.budget import estimated_seconds
from harness.sweep.identity import label
from harness.util.errors import EXIT_OK
from harness.util.text import count

AXES = ("model", "dataset", "dtype", "backend", "block_size", "block_policy", "padding", "allocator", "fault")


def _row(name: str, cell: Cell, seconds: float) -> dict[str, object]:
    row: dict[str, object] = {"cell": name}
    for axis in AXES:
        row[axis] = str(getattr(cell, axis) or AUTO)
    row["command"] = serve_command(cell).shell_with_prefill()
    row["unsupported"] = None
    row["not_checked"] = None
    row["minutes"] = round(seconds / 60, 1)
    return row


def list_cells(grid: Grid, with_refusals: bool) -> Result:
    """Lists the cells. `with_refusals` also asks the engine's backends about each."""
    config = grid.config
    check_named_inputs(grid)
    planned: list[tuple[str, Cell, float]] = []

    def add(name: str, entry: Entry, role: str = "cell") -> None:
        planned.append((name, entry.cell, estimated_seconds(config, entry.cell, entry.checks, role)))

    for group in grid.groups:
        add("baseline", group.baseline, "baseline")
        floor_checks = Checks(tracer=False, evaluation=True)
        planned.append(("noise floor", group.floor, estimated_seconds(config, group.floor, floor_checks, "floor")))
        for entry in group.entries:
            add(label(entry.cell), entry)
    for entry in grid.entries:
        if not entry.checks.evaluation:
            add(label(entry.cell), entry)

    rows = [_row(*each) for each in planned]
    if with_refusals:
        answers = ask_backends([cell for _, cell, _ in planned], config.compute_capability)
        for row, answer in zip(rows, answers, strict=True):
            row.update(unsupported=answer.refusal, not_checked=answer.unknown)

    minutes = sum(seconds for _, _, seconds in planned) / 60 / min(width(config), len(planned))
    reason = f"{count(len(grid.entries), 'cell')}, {count(len(grid.groups), 'baseline')}"
    reason += f"; an estimated {count(max(round(minutes), 1), 'minute')}"
    if config.budget_minutes and minutes > config.budget_minutes:
        reason += f", which is over budget_minutes={config.budget_minutes:g}"
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details={"cells": rows}, _rows=rows)
