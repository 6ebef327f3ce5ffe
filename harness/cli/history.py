"""Plot each cell over stored runs, and name the first bad run and what changed in it."""

import argparse
import json
import sys
from pathlib import Path

from harness.util.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs_dirs",
        nargs="*",
        type=Path,
        default=[Path("runs")],
        metavar="RUNS_DIR",
        help="a run, or a folder with runs up to two levels below it (default: runs)",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("reports/history"), help="the page's folder (default: %(default)s)"
    )
    parser.add_argument("--since", metavar="DATE", help="leave out earlier runs, and so accept the steps in them")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _withdraw(page: Path, headline: str) -> None:
    """An earlier page, which may be green."""
    from harness.report.unfinished import placeholder_page
    from harness.util.files import write_atomic

    if page.is_file() and b"<title>kvharness" in page.read_bytes():
        page.unlink()
        write_atomic(page, placeholder_page("No verdict", headline, "`kvharness history` draws this page again."))


def refused(args: argparse.Namespace, error: UsageError) -> None:
    _withdraw(args.out / "index.html", f"The last command was refused: {error}")


def run(args: argparse.Namespace) -> int:
    if args.out.exists() and not args.out.is_dir():
        raise UsageError(f"--out {args.out}: not a folder")

    from harness.history.events import history_of
    from harness.history.page import history_html
    from harness.history.runs import load_runs, moment
    from harness.history.summary import summary_json, summary_text
    from harness.util.files import write_atomic
    from harness.util.text import one_line

    def say(message: str) -> None:
        print(f"kvharness: {one_line(message)}", file=sys.stderr)

    page = args.out / "index.html"
    try:
        _withdraw(page, "The history has not been drawn yet.")
        since = None if args.since is None else moment(args.since)
        history = history_of(load_runs(args.runs_dirs, since, say))
    except UsageError as error:
        refused(args, error)
        raise
    write_atomic(page, history_html(history))
    if args.json:
        print(json.dumps(summary_json(history) | {"page": str(page)}))
    else:
        print(f"{summary_text(history)}\nPage: {page}")
    return history.exit_code
