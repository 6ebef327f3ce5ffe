"""`sweep(from_file=...)`: one sweep for each of vLLM's config files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from harness.api.overrides import override_lines
from harness.api.result import ListResult, Result
from harness.config.compose import read_command_line
from harness.config.override_line import literal
from harness.config.vllm_gates.as_sweep import sweep_keys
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


def lines_of(path: Path, user_lines: Sequence[str], name: str) -> list[str]:
    """The file's overrides, and then the user's, which win."""
    user_keys = read_command_line(user_lines).keys
    return [*override_lines(sweep_keys(path, user_keys)), *user_lines, literal("name", name)]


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
