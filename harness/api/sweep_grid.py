"""Runs a grid's checks: `sweep` both of them, and `verify` the tracer alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from harness.api.arguments import StrPath, as_path
from harness.api.result import Result
from harness.api.runs import RunResult, run_result
from harness.util.errors import UsageError, warn

if TYPE_CHECKING:
    from harness.config.grid import Grid


def run_grid(grid: "Grid", quiet: bool = False, command: str | None = None) -> RunResult:
    """Measures, judges and reports a grid. `command` replaces the grid's own in the report."""
    from harness.config.named_inputs import check_named_inputs
    from harness.config.parallelism import needs_workers
    from harness.engine.command import serve_command
    from harness.engine.launchers import Launchers
    from harness.sweep.destination import Destination

    destination = Destination.of(grid.config)
    console = Console(quiet=quiet, force_jupyter=False)  # Jupyter's display needs ipywidgets.
    with destination.rewriting(), Launchers(grid.config.fork) as launchers:
        check_named_inputs(grid)
        if not needs_workers(grid.config):  # vLLM's imports then overlap ours.
            first = grid.groups[0].baseline if grid.groups else grid.entries[0]
            launchers.launcher_for(serve_command(first.cell))

        from harness.sweep.main import run_sweep

        judged = run_sweep(grid, console, launchers, command)
    return run_result(judged, destination.run, destination.report / "index.html")


def typed_lines(overrides: Sequence[str], keys: dict[str, Any]) -> list[str]:
    from harness.api.overrides import override_lines

    if not all(isinstance(line, str) for line in overrides):
        raise UsageError('positional arguments are overrides, each a string such as "backend=sdpa,paged"')
    return [*overrides, *override_lines(keys)]


def readable_lines(overrides: Sequence[str], keys: dict[str, Any]) -> list[str]:
    """Returns the overrides that can be read, which may still name a refused command's report."""
    lines = [line for line in overrides if isinstance(line, str)]
    for key, value in keys.items():
        with suppress(UsageError):
            lines += typed_lines([], {key: value})
    return lines


@dataclass(frozen=True)
class GridRequest:
    """Says what is to be done with a grid."""

    config_dir: StrPath | None = None
    dry_run: bool = False
    check: bool = False
    quiet: bool = False
    verify: bool = False

    @property
    def folder(self) -> Path | None:
        return None if self.config_dir is None else as_path(self.config_dir)

    @property
    def starts_nothing(self) -> bool:
        return self.dry_run or self.check

    def expand(self, lines: Sequence[str], implied: Sequence[str] = ()) -> "Grid":
        from harness.config.grid import expand

        grid = expand(lines, self.folder, self.verify, implied)
        for note in grid.notes:
            warn(note)
        return grid

    def withdraw_report(self, lines: Sequence[str], error: BaseException) -> None:
        """Withdraws the earlier report of a command that was refused, since it may be green."""
        from harness.sweep.destination import find_destination

        if self.starts_nothing:
            return
        if self.verify:
            lines = ["name=verify", *lines]
        if destination := find_destination(lines, self.folder):
            destination.withdraw_after(error)

    def carry_out(self, grid: "Grid", command: str | None = None) -> Result:
        if not self.starts_nothing:
            return run_grid(grid, self.quiet, command)
        from harness.api.dry_run import list_cells

        return list_cells(grid, with_refusals=self.check)

    def run(self, overrides: Sequence[str], keys: dict[str, Any]) -> Result:
        try:
            grid = self.expand(typed_lines(overrides, keys))
        except BaseException as error:
            self.withdraw_report(readable_lines(overrides, keys), error)
            raise
        return self.carry_out(grid)
