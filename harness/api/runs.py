"""Judges a stored run, and rebuilds its report."""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.api.arguments import StrPath, as_path, checked
from harness.api.result import Result
from harness.util.errors import UsageError

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedRun
    from harness.store.run import RunFolder


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RunResult(Result):
    judged: "JudgedRun"

    _shown_columns = ("cell", "status", "n", "exact_match_flexible", "ttft_p50_ms", "output_tokens_per_s", "reason")


def run_result(judged: "JudgedRun", run_dir: Path, report: Path | None = None) -> RunResult:
    """Makes the table at once, since a later sweep may replace the files that it is read from."""
    from harness.report.status import status_json
    from harness.report.table import cells_frame

    details = json.loads(status_json(judged))
    return RunResult(
        status=details["status"],
        reason=details["headline"],
        exit_code=judged.exit_code,
        details=details,
        report=report,
        run_dir=run_dir,
        judged=judged,
        _rows=cells_frame(judged),
    )


def _judge(run_dir: Path) -> "JudgedRun":
    from harness.store.run import RunFolder

    folder = RunFolder(run_dir)
    folder.manifest()  # Refuses a damaged index before the slow imports.

    from harness.analysis.judging import judge_run

    return judge_run(folder)


@checked
def load_run(run_dir: StrPath) -> RunResult:
    """Judges a stored run, as the sweep that made it did. It starts no engine and writes nothing."""
    run_dir = as_path(run_dir)
    return run_result(_judge(run_dir), run_dir)


def _holds_report_of(run: "RunFolder", folder: Path, is_usual_folder: bool) -> bool:
    """Says whether the folder's report was made from this run, and could be made from it again."""
    from harness.report.unfinished import read_status

    is_pruned = not (run.path / "cells").is_dir()
    if is_pruned:
        return False
    try:
        sweeps = [index.unlinked_manifest() for index in (run, *run.earlier())]
        status = read_status(folder)
    except (UsageError, OSError, ValueError):
        return is_usual_folder
    if not isinstance(status, dict):
        return False
    return any((status.get("name"), status.get("started_at")) == (sweep.name, sweep.started_at) for sweep in sweeps)


@checked
def report(run_dir: StrPath, out: StrPath | None = None) -> RunResult:
    """Rebuilds the report of a stored run, by default where the sweep put it."""
    from harness.report.unfinished import refuse_foreign_files
    from harness.store.records import Manifest
    from harness.store.run import RunFolder
    from harness.sweep.destination import Destination

    run = RunFolder(as_path(run_dir))
    reports_dir = Manifest.reports_dir
    with suppress(UsageError):
        reports_dir = run.reports_dir()
    usual_folder = Path(reports_dir, run.path.resolve().name).expanduser()
    folder = usual_folder if out is None else as_path(out)

    with ExitStack() as stack:
        # Only this run's own report gives way before there is a new one.
        if _holds_report_of(run, folder, folder == usual_folder):
            stack.enter_context(Destination(run.path, folder).rewriting("the report has not been rebuilt yet"))
        refuse_foreign_files(folder)
        judged = _judge(run.path)

        from harness.report.write import write_report

        write_report(judged, folder)
    return run_result(judged, run.path, folder / "index.html")
