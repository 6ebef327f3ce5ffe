"""The flags and the output that `compare` and `check` share."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from harness.util.errors import EXIT_NO_VERDICT, EXIT_OK, EXIT_REGRESSION, UsageError
from harness.verdict.records import Rules, Verdict, worst


def add_verdict_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--margin", type=float, default=Rules.margin_points, help="points of score that a pass rules out"
    )
    parser.add_argument("--require", type=str.lower, choices=("any", "accuracy"), default="any")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def rules_of(args: argparse.Namespace) -> Rules:
    if not 0 < args.margin <= 100:
        raise UsageError(f"--margin {args.margin}: expected points above 0, at most 100")
    return Rules(margin_points=args.margin, require_accuracy=args.require == "accuracy")


def _lines(name: str, verdict: Verdict) -> list[str]:
    lines = [f"{name}: {verdict.status}", f"  {verdict.reason}"]
    for score in (score for comparison in verdict.comparisons for score in comparison.scores):
        low, high = score.drop_interval
        lines.append(
            f"  {score.filter}: {score.reference_score:.4f} -> {score.score:.4f} on {score.n} questions, "
            f"{score.lost} lost, {score.gained} gained, drop {score.drop * 100:.1f} points "
            f"(95%: {low * 100:.1f} to {high * 100:.1f}), p={score.p_value:.2g}"
        )
    return lines


def announce(verdicts: dict[str, Verdict], as_json: bool, **lists: list[str]) -> int:
    """Prints the verdicts and any named lists of remarks, and returns the exit code."""
    status = worst([verdict.status for verdict in verdicts.values()])
    if as_json:
        reason = next(verdict.reason for verdict in verdicts.values() if verdict.status == status)
        cells: dict[str, Any] = {name: asdict(verdict) for name, verdict in verdicts.items()}
        print(json.dumps({"status": status, "reason": reason, "cells": cells, **lists}))
    else:
        lines = [line for name, verdict in verdicts.items() for line in _lines(name, verdict)]
        lines += [f"{title.replace('_', ' ')}: {item}" for title, items in lists.items() for item in items]
        lines += [f"overall: {status}"] if len(verdicts) > 1 else []
        print("\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines))
    return {"pass": EXIT_OK, "regression": EXIT_REGRESSION}.get(status, EXIT_NO_VERDICT)
