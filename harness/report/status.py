"""Writes what a CI system reads: status.json, and junit.xml with one test case per cell."""

import json
from dataclasses import asdict
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.analysis.earlier_run import is_fixed
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import tracer_comparison
from harness.report import cells, overview
from harness.report.axes import cell_names
from harness.report.next_step import diagnose_command, next_step, rerun_command
from harness.report.unfinished import error_case
from harness.util.text import log_end, one_line, printable

FORMAT_VERSION = 1
LOG_CHARS = 4000
OUTCOMES = {"regression": "failure", "error": "error", "inconclusive": "error", "unsupported": "skipped"}
TOTALS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}


def status_json(run: JudgedRun) -> str:
    status = {
        "format": FORMAT_VERSION,
        "name": run.name,
        "started_at": run.started_at,
        "hardware": overview.hardware_of(run),
        "against": run.against,
        "anchor": run.anchor,
        "status": run.status,
        "exit_code": run.exit_code,
        "headline": overview.headline(run),
        "next": next_step(run).command,
        "counts": overview.status_counts(run),
        "notes": overview.run_notes(run) + overview.tracer_notes(run),
        "untested": run.untested,
        "cells": [cell_status(cell, run) for cell in run.cells],
    }
    return json.dumps(status, indent=2) + "\n"


def cell_status(cell: JudgedCell, run: JudgedRun) -> dict[str, Any]:
    timing = cells.timing_summary(cell)
    threshold = cells.threshold_verdict(cell)
    return {
        "cell": cell.id,
        "baseline": cell.is_baseline,
        "dataset": cells.dataset_of(cell),
        "fault": cell.cell.fault,
        "status": cell.verdict.status,
        "reason": cells.reason_of(cell),
        "hardware": cell.hardware or run.hardware,
        "vllm_version": cells.geometry_of(cell).vllm_version,
        "canary": cell.canary,
        "known_failure": cell.known_failure and asdict(cell.known_failure),
        "fixed": is_fixed(cell),
        "expected": cell.excused,
        "detectors": cell.verdict.detectors,
        "accuracy_tested": cell.verdict.accuracy_tested,
        "not_covered": cells.not_covered(cell),
        "rerun": rerun_command(cell, run),
        "timing": timing and timing.state,
        "timing_reason": timing.reason if timing else "",
        "tracer": _tracer_status(cell),
        "gate": threshold and asdict(threshold),
        "graphs_emulated": cells.emulated_graphs(cell),
        "stand_ins": sorted(cells.stand_ins(cell)),
        "transferred_bytes": cells.transferred_bytes(cell),
    }


def _tracer_status(cell: JudgedCell) -> dict[str, Any] | None:
    if cell.tracer is None:
        return None
    comparison = tracer_comparison(cell.tracer)
    status: dict[str, Any] = {"status": comparison.status, "reason": comparison.reason}
    if summary := cells.tracer_summary(cell):
        status |= summary.as_json()
    return status


def junit_xml(run: JudgedRun) -> str:
    """Writes a file that is green only when the exit code is 0."""
    names = cell_names(run)
    suite = Element("testsuite", name=run.name)
    for cell in run.cells:
        suite.append(_test_case(cell, names[cell.id].context, run))
    if run.untested:
        suite.append(error_case("sweep", "inconclusive", "; ".join(run.untested)))
    elif run.status != "pass" and not cells.having(run.cells, *cells.TROUBLE):
        suite.append(error_case("sweep", run.status, overview.headline(run)))
    totals = {name: str(len(suite.findall(path))) for name, path in TOTALS.items()}
    totals["time"] = f"{sum(cell.result.seconds for cell in run.cells):.1f}"
    suite.attrib.update(totals)
    root = Element("testsuites", {"name": "kvharness"} | totals)
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{printable(tostring(root, encoding="unicode"))}\n'


def _test_case(cell: JudgedCell, context: str, run: JudgedRun) -> Element:
    marks = cells.marks(cell)
    reason = cells.reason_of(cell)
    name = f"{cell.id} [{marks['fault']}]" if "fault" in marks else cell.id
    case = Element("testcase", classname=f"kvharness.{cells.dataset_of(cell)}", name=name)
    case.set("time", f"{cell.result.seconds:.1f}")
    if cell.excused and (known := cell.known_failure):
        message = one_line(f"{known.reason} ({known.link})")
        SubElement(case, "skipped", type="known failure", message=message)
    elif tag := OUTCOMES.get(cells.shown_status(cell)):
        outcome = SubElement(case, tag, type=cell.verdict.status, message=one_line(reason))
        if tag != "skipped":
            outcome.text = log_end(cell.result.log_tail, LOG_CHARS)
    lines = [f"{cell.verdict.status}: {reason}", cells.detector_summary(cell), context]
    lines += [*marks.values(), *overview.emulation([cell])]
    if gaps := cells.not_covered(cell):
        lines.append(f"not tested: {'; '.join(gaps)}")
    lines.append(f"rerun: {rerun_command(cell, run)}")
    if diagnose := diagnose_command(cell):
        lines.append(f"next: {diagnose}")
    SubElement(case, "system-out").text = "\n".join(filter(None, lines))
    return case
