"""What `kvharness reproduce` does: one known bug, broken and fixed."""

from collections.abc import Sequence

from harness.api.runs import RunResult
from harness.api.sweep import run_grid
from harness.core.faults import FAULTS
from harness.util.errors import UsageError, choose


def refuse_reproduction(name: str, overrides: Sequence[str], error: BaseException) -> None:
    from harness.sweep.destination import withdraw_refused

    has_preset = any(line.lower().lstrip("+").startswith("experiment=") for line in overrides)
    if not has_preset:
        overrides = [f"name=reproduce-{name.strip().lower()}", *overrides]
    withdraw_refused(overrides, None, error)


def _sweep_overrides(name: str, overrides: Sequence[str]) -> list[str]:
    fault = choose("case", name, FAULTS)

    from harness.config.override_line import parse_override
    from harness.config.reproduction import reproduction_overrides

    return reproduction_overrides(fault, [str(parse_override(line).input_line) for line in overrides])


def reproduce(name: str, overrides: Sequence[str]) -> RunResult:
    try:
        lines = _sweep_overrides(name, overrides)
    except BaseException as error:
        refuse_reproduction(name, overrides, error)
        raise

    from harness.sweep.destination import Destination, expand_for_sweep

    grid = expand_for_sweep(lines)
    if len(grid.entries) != 2:
        refusal = UsageError("reproduce runs one configuration, broken and fixed; use sweep for a grid")
        Destination.of(grid.config).withdraw(refusal)
        raise refusal
    return run_grid(grid, quiet=False)
