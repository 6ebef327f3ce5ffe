"""Replaces a report's files together, and by a placeholder for as long as there is no verdict.

harness.nightly.notice uses this where the installation failed, so it needs nothing but the standard library.
"""

from __future__ import annotations

import html
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.util.credentials import blank
from harness.util.errors import UsageError
from harness.util.files import write_atomic
from harness.util.text import one_line, printable

FORMAT_VERSION = 1
# They are written in this order: junit.xml marks the folder as ours, and status.json as complete.
REPORT_FILES = ("junit.xml", "index.html", "summary.md", "cells.csv", "status.json")
PAGE = """\
<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>kvharness: {title}</title><body style="font-family: sans-serif; margin: 2em; overflow-wrap: anywhere">
<h1>{title}</h1><p>{reason}</p></body></html>
"""


def _holds(path: Path, *marks: bytes) -> bool:
    with suppress(OSError, ValueError):
        content = path.read_bytes()
        return all(mark in content for mark in marks)
    return False


def _own_files(directory: Path) -> list[str]:
    """Names the report's files that kvharness wrote, and not a user's of the same names."""
    own = []
    if _holds(directory / "status.json", b'"format"', b'"exit_code"', b'"headline"', b'"cells"'):
        own.append("status.json")
    if _holds(directory / "junit.xml", b"<testsuites", b' name="kvharness"'):
        own.append("junit.xml")
    if not own:
        return []
    if _holds(directory / "index.html", b"kvharness"):
        own.append("index.html")
    if _holds(directory / "cells.csv", b"cell", b"status"):
        own.append("cells.csv")
    return [*own, "summary.md"]


def _foreign_files(directory: Path) -> list[str]:
    own = _own_files(directory)
    return [name for name in REPORT_FILES if name not in own and os.path.lexists(directory / name)]


def refuse_foreign_files(directory: Path) -> None:
    if foreign := _foreign_files(directory):
        raise UsageError(f"{directory / foreign[0]} is not part of a report; move it, or choose another folder")


def holds_report(directory: Path) -> bool:
    return bool(_own_files(directory))


def holds_verdict(directory: Path) -> bool:
    """Says whether the report is no placeholder, which has no table of cells."""
    return "cells.csv" in _own_files(directory)


def read_status(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "status.json").read_bytes())


def remove_report(directory: Path) -> None:
    """Removes our own files. One that cannot be removed does not spare the others."""
    errors = []
    for name in reversed(_own_files(directory)):
        try:
            (directory / name).unlink(missing_ok=True)
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def replace_report(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Replaces all of our files, and none of the user's. A failed write leaves no file of ours."""
    foreign = _foreign_files(directory)
    remove_report(directory)
    try:
        for name in REPORT_FILES:
            if name in files and name not in foreign:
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
    """Writes a report in which every file says `headline`. It has no cells.csv."""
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
