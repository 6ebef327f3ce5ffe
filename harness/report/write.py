"""A run's report folder."""

from pathlib import Path

from harness.files import write_atomic
from harness.outcome import JudgedRun
from harness.report.junit import junit_xml
from harness.report.markdown import summary_md
from harness.report.overview import Overview
from harness.report.page import index_html
from harness.report.status import status_json
from harness.report.table import cells_csv


def write_report(run: JudgedRun, directory: Path) -> None:
    overview = Overview(run)
    write_atomic(directory / "status.json", status_json(overview))
    write_atomic(directory / "cells.csv", cells_csv(overview.entries))
    write_atomic(directory / "junit.xml", junit_xml(overview))
    write_atomic(directory / "summary.md", summary_md(overview))
    write_atomic(directory / "index.html", index_html(overview))
