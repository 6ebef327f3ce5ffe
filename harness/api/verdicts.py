"""Builds the result that `compare`, `check` and `verify --url` share."""

from dataclasses import asdict, dataclass
from typing import Any

from harness.api.result import Result
from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION
from harness.verdict.records import Verdict, worst

EXIT_CODES = {"pass": EXIT_OK, "regression": EXIT_REGRESSION}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class VerdictResult(Result):
    verdicts: dict[str, Verdict]
    remarks: dict[str, list[str]]


def _row(name: str, verdict: Verdict) -> dict[str, Any]:
    """Shows the filter with the largest drop, in the first comparison that has scores."""
    paired = max(verdict.scores, key=lambda score: score.drop, default=None)
    return {
        "cell": name,
        "status": verdict.status,
        "reason": verdict.reason,
        "detectors": " ".join(verdict.detectors),
        "accuracy_tested": verdict.accuracy_tested,
        "paired_filter": paired and paired.filter,
        "n": paired and paired.n,
        "reference_score": paired and paired.reference_score,
        "score": paired and paired.score,
        "drop": paired and paired.drop,
        "drop_low": paired and paired.drop_interval[0],
        "drop_high": paired and paired.drop_interval[1],
    }


def verdict_result(verdicts: dict[str, Verdict], **remarks: list[str]) -> VerdictResult:
    """Takes the worst verdict for the whole. Any remark under `not_tested` rules out a pass."""
    status = worst(verdict.status for verdict in verdicts.values())
    reason = next(verdict.reason for verdict in verdicts.values() if verdict.status == status)
    if status in ("pass", "unsupported") and remarks.get("not_tested"):
        status = "inconclusive"
        reason = remarks["not_tested"][0]
    cells = {name: asdict(verdict) for name, verdict in verdicts.items()}
    return VerdictResult(
        status=status,
        reason=reason,
        exit_code=EXIT_CODES.get(status, EXIT_NO_VERDICT),
        details={"status": status, "reason": reason, "cells": cells, **remarks},
        verdicts=verdicts,
        remarks=remarks,
        _rows=[_row(name, verdict) for name, verdict in verdicts.items()],
    )
