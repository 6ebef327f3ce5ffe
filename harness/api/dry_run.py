"""The cells that a sweep would run."""

from collections.abc import Sequence

from harness.api.result import Result
from harness.config.baselines import BaselineGroup
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO
from harness.core.settings import TRACER
from harness.engine.command import serve_command
from harness.engine.preflight import BackendAnswer, ask_backends
from harness.sweep.identity import label
from harness.util.errors import EXIT_OK

AXES = ("model", "dataset", "dtype", "backend", "block_size", "block_policy", "padding", "allocator", "fault")


def list_cells(config: SweepConfig, groups: Sequence[BaselineGroup], with_refusals: bool) -> Result:
    """`with_refusals` asks the engine's backends about each cell, which imports vLLM in another process."""
    names = []
    cells = []
    for group in groups:
        if group.baseline.cell.dataset != TRACER:
            names += ["baseline", "noise floor"]
            cells += [group.baseline.cell, group.floor]
        names += [label(member.cell) for member in group.members]
        cells += [member.cell for member in group.members]
    answers = [BackendAnswer()] * len(cells)
    if with_refusals:
        answers = ask_backends(cells, config.compute_capability)

    rows = []
    for name, cell, answer in zip(names, cells, answers, strict=True):
        row: dict[str, str | None] = {"cell": name}
        for axis in AXES:
            row[axis] = str(getattr(cell, axis) or AUTO)
        row["command"] = serve_command(cell).shell()
        row["unsupported"] = answer.refusal
        row["not_checked"] = answer.unknown
        rows.append(row)
    reason = f"{sum(len(group.members) for group in groups)} cell(s), {names.count('baseline')} baseline(s)"
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details={"cells": rows}, _rows=rows)
