"""Runs one sweep for each of vLLM's config files."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from harness.api.overrides import override_lines
from harness.api.result import ListResult, Result
from harness.api.sweep_grid import GridRequest
from harness.config.compose import read_command_line
from harness.config.grid import Grid
from harness.config.named_inputs import check_named_inputs
from harness.config.override_line import literal
from harness.config.vllm_gates import listed_files, sweep_keys
from harness.engine.build import find_build
from harness.sweep.destination import Destination
from harness.util.errors import EXIT_NO_VERDICT, EXIT_REGRESSION, UsageError, warn
from harness.util.text import count


def _run_name(path: Path, user_lines: Sequence[str], in_list: bool) -> str:
    """Names a run after its file. In a list, the user's name comes before that."""
    typed = read_command_line(user_lines).overrides.get("name")
    if typed is None:
        return path.stem
    if in_list:
        return f"{typed.value()}-{path.stem}"
    return str(typed.value())


def _read_by_vllm(env: dict[str, str], python: Any, path: Path) -> dict[str, str]:
    """Drops the variables that vLLM no longer has, which its own test sets to no effect."""
    known = find_build(python and (shutil.which(python) or python)).variable_names()
    kept = {}
    for name, value in env.items():
        if known and name.startswith("VLLM_") and name not in known:
            warn(f"{path.name}: {name} is left out, since this vLLM has no such variable")
        else:
            kept[name] = value
    return kept


def _grid_of(path: Path, user_lines: Sequence[str], name: str, request: GridRequest) -> Grid:
    """Lays the user's overrides over the file's."""
    try:
        typed = read_command_line(user_lines)
        keys = sweep_keys(path, typed.keys)
        python = typed.overrides.get("engine.python")
        if not (python and python.is_sweep_override()):
            keys["engine.env"] = _read_by_vllm(keys.get("engine.env", {}), python and python.value(), path)
        grid = request.expand([*user_lines, literal("name", name)], implied=override_lines(keys))
        check_named_inputs(grid)
    except UsageError as error:
        if str(path) in str(error):
            raise
        raise UsageError(f"{path}: {error}") from error
    return grid


def _together(results: dict[str, Result]) -> ListResult:
    severity = {EXIT_REGRESSION: 2, EXIT_NO_VERDICT: 1}
    worst_name = max(results, key=lambda name: severity.get(results[name].exit_code, 0))
    worst = results[worst_name]
    tables = [result.cells.assign(file=name) for name, result in results.items()]
    alike = sum(result.status == worst.status for result in results.values())
    return ListResult(
        status=worst.status,
        reason=f"{worst.status} in {alike} of {count(len(results), 'file')}; {worst_name}: {worst.reason}",
        exit_code=worst.exit_code,
        details={"files": {name: result.details for name, result in results.items()}},
        report=worst.report,
        run_dir=worst.run_dir,
        results=results,
        _rows=pd.concat(tables, ignore_index=True),
    )


def sweep_files(path: Path, user_lines: Sequence[str], request: GridRequest) -> Result:
    """Sweeps a config file, or each file of a list. It checks them all before the first runs."""
    listed = None
    grids = {}
    try:
        listed = listed_files(path)
        for file in listed or [path]:
            name = _run_name(file, user_lines, in_list=bool(listed))
            if name in grids:
                raise UsageError(f"{path} lists two files named {file.stem}, whose runs would share a folder")
            grids[name] = _grid_of(file, user_lines, name, request)
    except UsageError as error:
        for file in listed or [path]:
            name = _run_name(file, user_lines, in_list=bool(listed))
            request.withdraw_report([*user_lines, literal("name", name)], error)
        raise
    if not request.starts_nothing:  # No later file's report stays green while the first one runs.
        for grid in grids.values():
            Destination.of(grid.config).withdraw()
    words = ["kvharness", "sweep", "--from", str(path), *user_lines]
    if request.folder:
        words.append(f"--config-dir={request.folder}")
    results = {name: request.carry_out(grid, shlex.join(words)) for name, grid in grids.items()}
    return _together(results) if listed else results[name]
