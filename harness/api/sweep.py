"""`sweep`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.api.runs import RunResult, run_result
from harness.util.errors import UsageError

if TYPE_CHECKING:
    from harness.config.baselines import BaselineGroup
    from harness.config.grid import Grid


def _lines(overrides: Sequence[str], keys: dict[str, Any]) -> list[str]:
    from harness.api.overrides import override_lines

    if not all(isinstance(line, str) for line in overrides):
        raise UsageError('positional arguments are overrides, each a string such as "backend=sdpa,paged"')
    return [*overrides, *override_lines(keys)]


def refuse_sweep(overrides: Sequence[str], keys: dict[str, Any], config_dir: Path | None, error: UsageError) -> None:
    """Withdraws the earlier report, which may be green, of a sweep whose arguments cannot all be read."""
    from harness.api.overrides import override_lines
    from harness.sweep.destination import withdraw_refused

    readable = [line for line in overrides if isinstance(line, str)]
    for key, value in keys.items():
        with suppress(UsageError):
            readable += override_lines({key: value})
    withdraw_refused(readable, config_dir, error)


def checked_groups(grid: "Grid") -> Sequence["BaselineGroup"]:
    """The grid's cells by baseline, after every check that needs no engine."""
    from harness.config.baselines import families
    from harness.config.named_inputs import check_named_inputs
    from harness.config.parallelism import needs_workers

    groups = families(grid)
    needs_workers(grid.config)  # Refuses settings that no worker could serve.
    check_named_inputs(grid.config, groups)
    return groups


def run_grid(grid: "Grid", typed: Sequence[str], quiet: bool) -> RunResult:
    """Measures, judges and reports a grid. `typed` is stored as the run's command line."""
    from harness.config.parallelism import needs_workers
    from harness.engine.command import serve_command
    from harness.engine.launchers import Launchers
    from harness.sweep.destination import Destination, report_withdrawn

    destination = Destination.of(grid.config)
    console = Console(quiet=quiet, force_jupyter=False)  # In a notebook, rich's live line would need ipywidgets.
    with report_withdrawn(destination):
        groups = checked_groups(grid)
        with Launchers(grid.config.fork) as launchers:
            if not needs_workers(grid.config):  # vLLM's imports then overlap ours.
                launchers.launcher_for(serve_command(groups[0].baseline.cell))

            from harness.sweep.main import run_sweep

            judged = run_sweep(grid.config, groups, typed, console, launchers)
    return run_result(judged, destination.run, destination.report / "index.html")


@checked
@isolated()
def sweep(
    *overrides: str,
    config_dir: StrPath | None = None,
    dry_run: bool = False,
    check: bool = False,
    quiet: bool = False,
    **keys: Any,
) -> Result:
    """Runs a grid of engine configurations against their baseline, and writes the report.

    `overrides` are Hydra's, as on the command line. `keys` are config keys, and win over them: a list sweeps an
    axis, and a dict sets nested keys. `dry_run` lists the cells; `check` also asks the backends what they refuse.
    """
    from harness.config.grid import expand
    from harness.sweep.destination import expand_for_sweep

    folder = None if config_dir is None else as_path(config_dir)
    if dry_run or check:
        from harness.api.dry_run import list_cells

        grid = expand(_lines(overrides, keys), folder)
        return list_cells(grid.config, checked_groups(grid), with_refusals=check)

    try:
        lines = _lines(overrides, keys)
    except UsageError as error:
        refuse_sweep(overrides, keys, folder, error)
        raise
    grid = expand_for_sweep(lines, folder)
    if folder:
        lines.append(f"--config-dir={folder}")
    return run_grid(grid, lines, quiet)
