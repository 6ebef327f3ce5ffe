"""Tells CI of a night, also of one that never got as far as a report.

`python3 -m harness.nightly.notice REPORT_DIR` is the workflow's step after `make nightly`. It has to work when the
installation failed, so this module needs nothing but the standard library of Python 3.9.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element

from harness.report.unfinished import error_case, read_status, write_placeholder
from harness.util.errors import EXIT_NO_VERDICT
from harness.util.files import write_atomic
from harness.util.text import one_line

Outcome = Literal["good", "regression", "infrastructure", "undecided"]
TITLES = {
    "good": "Good night",
    "regression": "REGRESSION",
    "infrastructure": "BROKEN INFRASTRUCTURE",
    "undecided": "NO VERDICT",
}


def heading(outcome: Outcome, reason: str) -> str:
    """Puts the reason into an indented block, which stays text in Markdown whatever it holds."""
    return f"# Nightly: {TITLES[outcome]}\n\n    {one_line(reason)}\n\n"


def junit_error(kind: str, reason: str) -> Element:
    return error_case("night", kind, reason)


def write_broken(folder: Path, reason: str, exit_code: int = EXIT_NO_VERDICT) -> None:
    night = {"outcome": "infrastructure", "reason": one_line(reason), "published": False}
    advice = "This night says nothing about the engine."
    title = f"Nightly: {TITLES['infrastructure']}"
    write_placeholder(folder, reason, advice, exit_code, {"night": night}, title, junit_error("infrastructure", reason))


def write_status(folder: Path, status: dict[str, Any]) -> None:
    write_atomic(folder / "status.json", json.dumps(status, indent=2) + "\n")


def _append(variable: str, content: bytes) -> None:
    if path := os.getenv(variable):
        with Path(path).open("ab") as file:
            file.write(content)


def publish(folder: Path) -> None:
    """Adds the summary to the job's, once."""
    status = read_status(folder)
    if not status["night"]["published"]:
        _append("GITHUB_STEP_SUMMARY", (folder / "summary.md").read_bytes())
        status["night"]["published"] = True
        write_status(folder, status)


def main(folder: Path) -> None:
    if not (folder / "status.json").exists():
        write_broken(folder, "The night never started: see the log of `make nightly` for why the installation failed.")
    publish(folder)
    _append("GITHUB_OUTPUT", f"outcome={read_status(folder)['night']['outcome']}\n".encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
