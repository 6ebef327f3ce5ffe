"""Writes a run's report folder."""

from pathlib import Path

from harness.analysis.judged_run import JudgedRun
from harness.report.markdown import summary_md
from harness.report.page import index_html
from harness.report.status import junit_xml, status_json
from harness.report.table import cells_csv
from harness.report.unfinished import remove_report, replace_report


def write_report(run: JudgedRun, directory: Path) -> None:
    """Leaves in the folder this run's five files or, if anything fails, none."""
    try:
        files = {
            "cells.csv": cells_csv(run),
            "junit.xml": junit_xml(run),
            "summary.md": summary_md(run),
            "index.html": index_html(run),
            "status.json": status_json(run),
        }
    except BaseException:
        remove_report(directory)
        raise
    replace_report(directory, files)
