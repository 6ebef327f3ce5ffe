"""The cells that a sweep would run."""

from harness.api.result import Result
from harness.config.grid import Grid
from harness.core.cell import AUTO
from harness.engine.command import serve_command
from harness.engine.preflight import BackendAnswer, ask_backends
from harness.sweep.identity import label
from harness.util.errors import EXIT_OK

AXES = ("model", "dataset", "dtype", "backend", "block_size", "block_policy", "padding", "allocator", "fault")


def list_cells(grid: Grid, with_refusals: bool) -> Result:
    """`with_refusals` asks the engine's backends about each cell, which imports vLLM in another process."""
    names = ["baseline", "noise floor"] * len(grid.groups) + [label(entry.cell) for entry in grid.entries]
    cells = grid.cells
    answers = [BackendAnswer()] * len(cells)
    if with_refusals:
        answers = ask_backends(cells, grid.config.compute_capability)

    rows = []
    for name, cell, answer in zip(names, cells, answers, strict=True):
        row: dict[str, str | None] = {"cell": name}
        for axis in AXES:
            row[axis] = str(getattr(cell, axis) or AUTO)
        row["command"] = serve_command(cell).shell()
        row["unsupported"] = answer.refusal
        row["not_checked"] = answer.unknown
        rows.append(row)
    reason = f"{len(grid.entries)} cell(s), {names.count('baseline')} baseline(s)"
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details={"cells": rows}, _rows=rows)
