"""Runs one known bug, broken and fixed."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.api.runs import RunResult
from harness.api.sweep_grid import GridRequest, run_grid
from harness.core.faults import FAULTS
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION, UsageError, choose

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedCell


def reproduce(name: str, overrides: Sequence[str]) -> RunResult:
    from harness.config.compose import read_command_line, sweep_config
    from harness.config.grid import trigger_overrides

    request = GridRequest()
    fault = name.strip().lower()
    has_preset = any(line.lower().lstrip("+").startswith("experiment=") for line in overrides)
    implied = ["early_stop=false", "canary=none"]
    if not has_preset:  # A preset brings its own name and cell.
        implied.append(f"name=reproduce-{fault}")
    try:
        choose("case", name, FAULTS)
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


def _evaluation_statuses(cell: "JudgedCell") -> set[str]:
    return {each.status for each in cell.verdict.comparisons if each.reference != "tracer"}


def reproduction_exit_code(broken: "JudgedCell", fixed: "JudgedCell") -> int:
    """Returns 0 if the broken engine was caught and the fixed one passed."""
    is_caught = broken.verdict.status == "regression"
    is_sound = fixed.verdict.status == "pass"
    if fixed.excused:  # A known bug fails both tracers, so only the evaluations tell the two apart.
        is_caught = "regression" in _evaluation_statuses(broken)
        is_sound = _evaluation_statuses(fixed) == {"pass"}
    elif fixed.verdict.status == "regression":
        return EXIT_REGRESSION
    return EXIT_OK if is_caught and is_sound else EXIT_NO_VERDICT
