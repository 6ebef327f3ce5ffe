"""The reports that history links to. They are copied beside its page, so that the folder can be moved or uploaded."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.history.runs import Run, Say
from harness.store.figures import unfinished_cells
from harness.store.pages import load_page, save_page
from harness.util.errors import UsageError
from harness.util.files import digest, write_atomic

FOLDER = "runs"
OUR_FILE = re.compile(r"\d{4}-\d\d-\d\d-[0-9a-f]{8}\.html")


def copy_reports(runs: Iterable[Run], out: Path, say: Say) -> dict[Run, str]:
    """The address of each run's page, relative to `out`, if it has one. Copies that are no longer needed go."""
    addresses = {}
    for run in runs:
        if page := load_page(run.folder, run.manifest) or _drawn_now(run, say):
            unique = digest([str(run.folder.path.resolve()), run.manifest.started_at])[:8]
            addresses[run] = f"{FOLDER}/{run.started:%Y-%m-%d}-{unique}.html"
            write_atomic(out / addresses[run], page)
    for path in (out / FOLDER).glob("*.html"):
        if OUR_FILE.fullmatch(path.name) and f"{FOLDER}/{path.name}" not in addresses.values():
            path.unlink()
    return addresses


def _drawn_now(run: Run, say: Say) -> bytes | None:
    """For a run that has no kept page. None unless its cells are still the ones that its figures came from."""
    if unfinished_cells(run.folder, run.manifest):
        return None

    from harness.report.overview import Overview
    from harness.report.page import index_html

    try:
        if not all(run.still_has(cell_id) for cell_id in run.figures):
            return None
        say(f"drawing the report of {run.label}")
        page = index_html(Overview(judge_run(run.folder))).encode()
    except (UsageError, OSError, LookupError, ValueError, ArithmeticError) as error:  # Its figures stand without it.
        say(f"no report of {run.label}: {error}")
        return None
    with suppress(OSError):  # A read-only run is drawn every time.
        save_page(run.folder, run.manifest, page)
    return page
