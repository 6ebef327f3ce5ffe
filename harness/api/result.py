"""Defines what every function of the API returns."""

import html
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from harness.util.errors import EXIT_OK
from harness.util.text import count, one_line, printable

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["pass", "regression", "inconclusive", "unsupported", "error", "planned"]

MAX_SHOWN_ROWS = 100
MAX_EXPLAINED_CELLS = 10
EVIDENCE_COLUMNS = ("reason", "detectors", "directory", "rerun")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """Holds a command's outcome. `status` is "planned" where nothing was measured by design."""

    status: Status
    reason: str
    exit_code: int
    details: dict[str, Any] = field(default_factory=dict)
    report: Path | None = None
    run_dir: Path | None = None
    _rows: "list[dict[str, Any]] | pd.DataFrame"

    _shown_columns: ClassVar[tuple[str, ...]] = ()  # All, if empty.

    @cached_property
    def cells(self) -> "pd.DataFrame":
        import pandas as pd

        with pd.option_context("mode.string_storage", "python"):  # Arrow refuses a lone surrogate in a log or path.
            return pd.DataFrame(self._rows)

    def assert_passed(self) -> None:
        """Raises AssertionError, with the evidence, unless every cell passed.

        This is stricter than exit code 0, which allows for unsupported cells and known failures.
        """
        __tracebackhide__ = True
        failing = [row for row in self.cells.to_dict("records") if not _is_as_it_should_be(row)]
        if self.status == "pass" and not failing:
            return
        if self.status == "pass":
            lines = [f"{count(len(failing), 'cell')} did not pass"]
        else:
            lines = [f"{self.status}: {self.reason}"]
        for row in failing[:MAX_EXPLAINED_CELLS]:
            lines.append(f"{row['cell']}: {row['status']}")
            lines += [f"  {column}: {row[column]}" for column in EVIDENCE_COLUMNS if _has_text(row.get(column))]
        if len(failing) > MAX_EXPLAINED_CELLS:
            lines.append(f"and {count(len(failing) - MAX_EXPLAINED_CELLS, 'more cell')}")
        if self.report:
            lines.append(f"Report: {self.report}")
        raise AssertionError(printable("\n".join(lines)))

    def __bool__(self) -> bool:
        """Is true for exit code 0, so that `assert kvharness.sweep(...)` can fail."""
        return self.exit_code == EXIT_OK

    def __repr__(self) -> str:
        return f"<kvharness {self.status}: {one_line(self.reason)}>"

    def _repr_html_(self) -> str:
        shown = self.cells[list(self._shown_columns or self.cells.columns)]
        table = shown.to_html(escape=True, index=False, na_rep="", max_rows=MAX_SHOWN_ROWS)
        heading = f"<p><b>{html.escape(self.status)}</b>: {html.escape(self.reason)}</p>"
        # Without these classes a notebook sets the text between two dollar signs as mathematics.
        return printable(f'<div class="tex2jax_ignore mathjax_ignore">{heading}{table}</div>')


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ListResult(Result):
    """Stands for the worst of `results`, which are by the names of their runs."""

    results: dict[str, Result]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckoutResult(Result):
    markdown: str  # The block for a pull request.


def _is_as_it_should_be(row: dict[str, Any]) -> bool:
    expected = "regression" if row.get("canary") else "pass"
    return row.get("status", expected) == expected


def _has_text(value: object) -> bool:
    return isinstance(value, str) and value != ""
