"""A run's report folder."""

from pathlib import Path

from harness.analysis.judged_run import JudgedRun
from harness.report.junit import junit_xml
from harness.report.markdown import summary_md
from harness.report.overview import Overview
from harness.report.page import index_html
from harness.report.status import status_json
from harness.report.table import cells_csv
from harness.report.unfinished import remove_report, replace_report


def write_report(run: JudgedRun, directory: Path) -> None:
    """Afterwards the folder holds this run's five files or, if anything fails, none."""
    try:
        overview = Overview(run)
        files = {
            "cells.csv": cells_csv(overview.entries),
            "junit.xml": junit_xml(overview),
            "summary.md": summary_md(overview),
            "index.html": index_html(overview),
            "status.json": status_json(overview),
        }
    except BaseException:
        remove_report(directory)
        raise
    replace_report(directory, files)
