"""`sweep`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.api.runs import RunResult, run_result
from harness.util.errors import UsageError

if TYPE_CHECKING:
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


def check_grid(grid: "Grid") -> None:
    """Makes every check that needs no engine."""
    from harness.config.named_inputs import check_named_inputs
    from harness.config.parallelism import needs_workers

    for note in grid.notes:
        print(f"kvharness: {note}", file=sys.stderr)
    needs_workers(grid.config)  # Refuses settings that no worker could serve.
    check_named_inputs(grid)


def run_grid(grid: "Grid", quiet: bool) -> RunResult:
    """Measures, judges and reports a grid."""
    from harness.config.parallelism import needs_workers
    from harness.engine.command import serve_command
    from harness.engine.launchers import Launchers
    from harness.sweep.destination import Destination, report_withdrawn

    destination = Destination.of(grid.config)
    console = Console(quiet=quiet, force_jupyter=False)  # In a notebook, rich's live line would need ipywidgets.
    with report_withdrawn(destination):
        check_grid(grid)
        with Launchers(grid.config.fork) as launchers:
            if not needs_workers(grid.config):  # vLLM's imports then overlap ours.
                launchers.launcher_for(serve_command(grid.cells[0]))

            from harness.sweep.main import run_sweep

            judged = run_sweep(grid, console, launchers)
    return run_result(judged, destination.run, destination.report / "index.html")


@dataclass(frozen=True)
class _Request:
    """What `sweep` was asked to do with a grid."""

    config_dir: Path | None
    dry_run: bool
    check: bool
    quiet: bool

    def run(self, lines: Sequence[str]) -> Result:
        from harness.config.grid import expand
        from harness.sweep.destination import expand_for_sweep

        if self.dry_run:
            from harness.api.dry_run import list_cells

            grid = expand(lines, self.config_dir)
            check_grid(grid)
            return list_cells(grid, with_refusals=self.check)
        grid = expand_for_sweep(lines, self.config_dir)
        return run_grid(grid, self.quiet)


def _sweep_file(path: Path, user_lines: Sequence[str], request: _Request) -> Result:
    """Every file of a list is checked before the first one runs."""
    from harness.api.from_file import lines_of, naming, run_name, together
    from harness.config.override_line import literal
    from harness.config.vllm_gates.files import listed_files

    listed = None
    sweeps = {}
    planned = {}
    try:
        listed = listed_files(path)
        for file in listed or [path]:
            name = run_name(file, user_lines, in_list=bool(listed))
            if name in sweeps:
                raise UsageError(f"{path} lists two files named {file.stem}, whose runs would share a folder")
            with naming(file):
                sweeps[name] = lines_of(file, user_lines, name)
                planned[name] = replace(request, dry_run=True).run(sweeps[name])
    except UsageError as error:
        for file in [] if request.dry_run else listed or [path]:
            name_line = literal("name", run_name(file, user_lines, in_list=bool(listed)))
            refuse_sweep([*user_lines, name_line], {}, request.config_dir, error)
        raise
    results = planned if request.dry_run else {name: request.run(lines) for name, lines in sweeps.items()}
    return together(results) if listed else results[name]


@checked
@isolated()
def sweep(
    *overrides: str,
    config_dir: StrPath | None = None,
    dry_run: bool = False,
    check: bool = False,
    quiet: bool = False,
    from_file: StrPath | None = None,
    **keys: Any,
) -> Result:
    """Runs a grid of engine configurations against their baseline, and writes the report.

    `overrides` are Hydra's, as on the command line. `keys` are config keys, and win over them: a list sweeps an
    axis, and a dict sets nested keys. `dry_run` lists the cells; `check` also asks the backends what they refuse.
    `from_file` is a config or list file of vLLM's own accuracy tests, over which the other arguments are laid.
    """
    folder = None if config_dir is None else as_path(config_dir)
    request = _Request(folder, dry_run or check, check, quiet)
    if from_file is not None:
        return _sweep_file(as_path(from_file), _lines(overrides, keys), request)
    try:
        lines = _lines(overrides, keys)
    except UsageError as error:
        if not request.dry_run:
            refuse_sweep(overrides, keys, folder, error)
        raise
    return request.run(lines)
