"""Runs one known bug, broken and fixed."""

import shlex
from collections.abc import Sequence

from harness.api.runs import RunResult
from harness.api.sweep_grid import GridRequest, run_grid
from harness.core.faults import FAULTS
from harness.util.errors import UsageError, choose


def reproduce(name: str, overrides: Sequence[str]) -> RunResult:
    from harness.config.compose import read_command_line, sweep_config
    from harness.config.grid import trigger_overrides

    request = GridRequest()
    fault = choose("case", name, FAULTS)
    has_preset = any(line.lower().lstrip("+").startswith("experiment=") for line in overrides)
    implied = ["early_stop=false", "canary=none"]
    if not has_preset:  # A preset brings its own name and cell.
        implied.append(f"name=reproduce-{fault}")
    try:
        if "fault" in read_command_line(overrides).keys:
            raise UsageError("reproduce sets fault= itself")
        if not has_preset:
            platform = sweep_config(overrides).device_kind
            implied += [*trigger_overrides(fault, platform), "timing=none", "probes.enabled=true"]
        grid = request.expand([*overrides, f"fault={fault},none"], implied)
        if len(grid.entries) != 2:
            raise UsageError("reproduce runs one configuration, broken and fixed; use sweep for a grid")
    except BaseException as error:
        request.withdraw_report([*implied, *overrides], error)
        raise
    return run_grid(grid, command=shlex.join(["kvharness", "reproduce", fault, *overrides]))
