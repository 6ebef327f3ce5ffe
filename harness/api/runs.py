"""A stored run as a result: `load_run`, and what `kvharness report` does."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.api.arguments import StrPath, as_path, checked
from harness.api.result import Result
from harness.util.errors import UsageError

if TYPE_CHECKING:
    from harness.analysis.judged_run import JudgedRun
    from harness.sweep.destination import Destination

NOT_REBUILT = "No verdict: the report has not been rebuilt yet"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RunResult(Result):
    judged: "JudgedRun"

    _shown_columns = ("cell", "status", "n", "exact_match_flexible", "ttft_p50_ms", "output_tokens_per_s", "reason")


def run_result(judged: "JudgedRun", run_dir: Path, report: Path | None = None) -> RunResult:
    """The table is made at once: a later sweep of the same name replaces the files that it is read from."""
    import pandas as pd

    from harness.report.overview import Overview
    from harness.report.status import status_json
    from harness.report.table import cells_frame

    overview = Overview(judged)
    details = json.loads(status_json(overview))
    cells = cells_frame(overview.entries)
    cells["canary"] = [view.judged.canary for view in overview.entries]
    cells["directory"] = pd.array([str(view.judged.directory) for view in overview.entries], "string[python]")
    cells["rerun"] = pd.array([view.rerun for view in overview.entries], "string[python]")
    return RunResult(
        status=details["status"],
        reason=details["headline"],
        exit_code=judged.exit_code,
        details=details,
        report=report,
        run_dir=run_dir,
        judged=judged,
        _rows=cells,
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


def report_destination(run_dir: Path, out: Path | None) -> "Destination":
    """By default the report goes where the sweep put it."""
    from harness.store.records import Manifest
    from harness.store.run import RunFolder
    from harness.sweep.destination import Destination

    reports_dir = Manifest.reports_dir
    with suppress(UsageError):
        reports_dir = RunFolder(run_dir).reports_dir()
    return Destination(run_dir, out or Path(reports_dir, run_dir.resolve().name).expanduser())


def rebuild_report(destination: "Destination") -> "JudgedRun":
    from harness.sweep.destination import report_withdrawn

    with report_withdrawn(destination, NOT_REBUILT):
        judged = _judge(destination.run)

        from harness.report.write import write_report

        write_report(judged, destination.report)
    return judged
