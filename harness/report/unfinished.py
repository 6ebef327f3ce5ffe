"""A report's files are replaced together, and by a placeholder for as long as there is no verdict.

harness.nightly.notice uses this where the installation failed, so it needs nothing but the standard library.
"""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.util.credentials import blank
from harness.util.errors import EXIT_NO_VERDICT
from harness.util.files import write_atomic
from harness.util.text import one_line, printable

FORMAT_VERSION = 1
HEADLINE = "No verdict: the sweep has not finished. The same command carries on"
REPORT_FILES = ("index.html", "summary.md", "junit.xml", "status.json", "cells.csv")
PAGE = """\
<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>kvharness: {title}</title><body style="font-family: sans-serif; margin: 2em; overflow-wrap: anywhere">
<h1>{title}</h1><p>{reason}</p></body></html>
"""


def holds_report(directory: Path) -> bool:
    """Whether a file of ours is there. Someone else's index.html is not ours to withdraw."""
    for name in REPORT_FILES:
        with suppress(OSError, ValueError):
            if b"kvharness" in (directory / name).read_bytes():
                return True
    return False


def holds_verdict(directory: Path) -> bool:
    """A placeholder has no table of cells."""
    return (directory / "cells.csv").is_file()


def remove_report(directory: Path) -> None:
    """A file that cannot be removed does not spare the others."""
    errors = []
    for name in REPORT_FILES:
        try:
            (directory / name).unlink(missing_ok=True)
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def replace_report(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Old and new files never lie side by side. status.json comes last, and a failed write leaves no file."""
    remove_report(directory)
    try:
        for name in sorted(files, key=lambda name: name == "status.json"):
            write_atomic(directory / name, files[name])
    except BaseException:
        with suppress(OSError):
            remove_report(directory)
        raise


def error_case(name: str, kind: str, message: str) -> Element:
    case = Element("testcase", classname="kvharness", name=name)
    SubElement(case, "error", type=kind, message=one_line(message))
    return case


def placeholder_page(title: str, headline: str, advice: str) -> str:
    paragraphs = [html.escape(one_line(headline)), html.escape(advice)]
    return PAGE.format(title=html.escape(title), reason="</p><p>".join(paragraphs))


def write_placeholder(
    directory: Path,
    headline: str,
    advice: str,
    exit_code: int,
    status_fields: Mapping[str, object],
    title: str = "No verdict",
    case: Element | None = None,
) -> None:
    """Every file says `headline`. There is no cells.csv, as there are no cells."""
    headline = one_line(blank(headline))
    advice = printable(advice)
    totals = {"name": "kvharness", "tests": "1", "failures": "0", "errors": "1", "skipped": "0"}
    junit = Element("testsuites", totals)
    suite = SubElement(junit, "testsuite", totals)
    suite.append(error_case("sweep", "error", headline) if case is None else case)
    status = {
        "format": FORMAT_VERSION,
        **status_fields,
        "status": "error",
        "exit_code": exit_code,
        "headline": headline,
        "counts": {},
        "notes": [advice],
        "cells": [],
    }
    files: dict[str, str | bytes] = {
        "index.html": placeholder_page(title, headline, advice),
        # An indented block stays text in Markdown, whatever it holds.
        "summary.md": f"# {title}\n\n" + indent(f"{headline}\n\n{advice}\n", "    "),
        "junit.xml": tostring(junit, encoding="utf-8", xml_declaration=True),
        "status.json": json.dumps(status, indent=2) + "\n",
    }
    replace_report(directory, files)


def mark_unfinished(directory: Path, name: str, started_at: str) -> None:
    """An earlier sweep's green must not outlive the start of this one."""
    advice = "`kvharness report RUN_DIR` shows the cells that are stored so far."
    write_placeholder(directory, HEADLINE, advice, EXIT_NO_VERDICT, {"name": name, "started_at": started_at})
