"""status.json: what a CI job reads."""

import json
from dataclasses import asdict
from typing import Any

from harness.analysis.judged_run import JudgedRun
from harness.report.entry import CellView
from harness.report.overview import Overview, as_overview

FORMAT_VERSION = 1


def _tracer(view: CellView) -> dict[str, Any] | None:
    comparison = view.tracer_comparison
    if comparison is None:
        return None
    return {"status": comparison.status, "reason": comparison.reason, **(view.trace.as_json() if view.trace else {})}


def status_json(judged: JudgedRun | Overview) -> str:
    overview = as_overview(judged)
    run = overview.run
    cells = [
        {
            "cell": view.id,
            "baseline": view.judged.is_baseline,
            "dataset": view.judged.exam.dataset,
            "fault": view.judged.cell.fault,
            "status": view.status,
            "reason": view.reason,
            "hardware": view.judged.hardware or run.hardware,
            "vllm_version": view.geometry.vllm_version,
            "canary": view.judged.canary,
            "known_failure": view.judged.known_failure and asdict(view.judged.known_failure),
            "fixed": view.fixed,
            "expected": view.judged.excused,
            "detectors": view.judged.verdict.detectors,
            "accuracy_tested": view.judged.verdict.accuracy_tested,
            "not_covered": view.uncovered,
            "rerun": view.rerun,
            "timing": view.timing,
            "timing_reason": view.timing_reason,
            "tracer": _tracer(view),
            "gate": view.gate and asdict(view.gate),
        }
        for view in overview.entries
    ]
    status = {
        "format": FORMAT_VERSION,
        "name": run.name,
        "started_at": run.started_at,
        "hardware": overview.hardware,
        "against": run.against,
        "anchor": run.anchor,
        "status": overview.status,
        "exit_code": run.exit_code,
        "headline": overview.headline,
        "next": overview.next_command or None,
        "counts": overview.counts,
        "notes": overview.notes,
        "cells": cells,
    }
    return json.dumps(status, indent=2) + "\n"
