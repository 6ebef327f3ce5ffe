"""Follows cells over stored runs."""

import sys
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

from harness.api.arguments import StrPath, as_path, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.util.errors import UsageError
from harness.util.files import write_atomic
from harness.util.text import one_line

RUNS_DIR = Path("runs")
REPORT_DIR = Path("reports/history")
DRAW_AGAIN = "`kvharness history` draws this page again."


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class HistoryResult(Result):
    text: str


def _is_history(page: Path) -> bool:
    content = page.read_bytes()
    return b"<title>kvharness history" in content or DRAW_AGAIN.encode() in content


def _withdraw(page: Path, headline: str) -> None:
    """Replaces an earlier history page, which may be green."""
    from harness.report.unfinished import placeholder_page

    if page.is_file() and _is_history(page):
        page.unlink()
        write_atomic(page, placeholder_page("No verdict", headline, DRAW_AGAIN))


def _row(series: dict[str, Any]) -> dict[str, Any]:
    """Returns a cell with its figures in the last run that had it."""
    return {name: series[name] for name in ("cell", "model", "hardware", "points")} | series["last"]


@checked
@isolated()
def history(
    *runs_dirs: StrPath, out: StrPath = REPORT_DIR, since: str | datetime | date | None = None, quiet: bool = False
) -> HistoryResult:
    """Follows each cell over the runs in these folders (by default `runs`), and writes the page to `out`.

    `since` leaves out earlier runs, and so accepts the steps in them.
    """
    out = as_path(out)
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out {out}: not a folder")
    page = out / "index.html"
    if page.is_file() and not _is_history(page):
        raise UsageError(f"--out {out}: its index.html is not a history page; choose another folder")

    from harness.history.events import history_of
    from harness.history.page import write_history
    from harness.history.runs import load_runs, moment
    from harness.history.summary import summary_json, summary_text

    def say(message: str) -> None:
        if not quiet:
            print(f"kvharness: {one_line(message)}", file=sys.stderr)

    try:
        _withdraw(page, "The history has not been drawn yet.")
        folders = [as_path(folder) for folder in runs_dirs or [RUNS_DIR]]
        start = None if since is None else moment(str(since))
        trends = history_of(load_runs(folders, start, say))
    except UsageError as error:
        _withdraw(page, f"The last command was refused: {error}")
        raise
    addresses = write_history(trends, out, say)
    reports = {run: f"{out.absolute().as_uri()}/{address}" for run, address in addresses.items()}
    details = summary_json(trends, reports)
    details["page"] = str(page)
    return HistoryResult(
        status=details["status"],
        reason=trends.headline,
        exit_code=trends.exit_code,
        details=details,
        report=page,
        text=summary_text(trends, reports),
        _rows=[_row(series) for series in details["series"]],
    )
