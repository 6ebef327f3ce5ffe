"""status.json: what a CI job reads."""

import json
from dataclasses import asdict

from harness.report.overview import Overview

FORMAT_VERSION = 1


def status_json(overview: Overview) -> str:
    run = overview.run
    cells = [
        {
            "cell": entry.id,
            "baseline": entry.judged.is_baseline,
            "dataset": entry.judged.exam.dataset,
            "fault": entry.judged.cell.fault,
            "status": entry.status,
            "reason": entry.reason,
            "hardware": entry.judged.hardware or run.hardware,
            "vllm_version": entry.geometry.vllm_version,
            "canary": entry.judged.canary,
            "known_failure": entry.judged.known_failure and asdict(entry.judged.known_failure),
            "expected": entry.judged.excused,
            "detectors": entry.judged.verdict.detectors,
            "accuracy_tested": entry.judged.verdict.accuracy_tested,
            "not_covered": entry.uncovered,
            "rerun": entry.rerun,
            "timing": entry.timing,
            "timing_reason": entry.timing_reason,
        }
        for entry in overview.entries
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
        "counts": overview.counts,
        "notes": overview.notes,
        "cells": cells,
    }
    return json.dumps(status, indent=2) + "\n"
