"""`sweep(from_file=...)`: one sweep for each of vLLM's config files."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from harness.api.overrides import override_lines
from harness.api.result import ListResult, Result
from harness.config.compose import read_command_line
from harness.config.override_line import literal
from harness.config.vllm_gates.as_sweep import sweep_keys
from harness.engine.build import find_build
from harness.util.errors import EXIT_NO_VERDICT, EXIT_REGRESSION, UsageError
from harness.util.text import count


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if str(path) in str(error):
            raise
        raise UsageError(f"{path}: {error}") from error


def run_name(path: Path, user_lines: Sequence[str], in_list: bool) -> str:
    """A run is named after its file. In a list, the user's name comes before that."""
    typed = read_command_line(user_lines).overrides.get("name")
    if typed is None:
        return path.stem
    return f"{typed.value()}-{path.stem}" if in_list else str(typed.value())


def _read_by_vllm(env: dict[str, str], python: Any, path: Path) -> dict[str, str]:
    """vLLM's files outlive some of its variables. Its own test sets them to no effect, and we would refuse them."""
    known = find_build(python and (shutil.which(python) or python)).variable_names()
    stale = [name for name in env if known and name.startswith("VLLM_") and name not in known]
    for name in stale:
        print(f"kvharness: {path.name}: {name} is left out, since this vLLM has no such variable", file=sys.stderr)
    return {name: value for name, value in env.items() if name not in stale}


def lines_of(path: Path, user_lines: Sequence[str], name: str) -> list[str]:
    """The file's overrides, and then the user's, which win."""
    typed = read_command_line(user_lines)
    keys = sweep_keys(path, typed.keys)
    python = typed.overrides.get("engine.python")
    if not (python and python.is_sweep_override()):
        keys["engine.env"] = _read_by_vllm(keys.get("engine.env", {}), python and python.value(), path)
    return [*override_lines(keys), *user_lines, literal("name", name)]


def together(results: dict[str, Result]) -> ListResult:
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
