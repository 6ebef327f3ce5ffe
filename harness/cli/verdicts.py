"""Prints the verdicts of `compare`, `check` and `verify --url`."""

import json
from collections.abc import Iterator

from harness.api.verdicts import VerdictResult
from harness.verdict.records import Verdict

VERDICT_HELP = {
    "margin": "the drop in score, in points, that a pass rules out",
    "require": "with `accuracy`, only the scores can pass a cell",
}


def _verdict_lines(name: str, verdict: Verdict) -> Iterator[str]:
    yield f"{name}: {verdict.status}"
    yield f"  {verdict.reason}"
    for comparison in [each for each in verdict.comparisons if each.scores][:1]:
        for score in comparison.scores:
            low, high = score.drop_interval
            yield (
                f"  {score.filter}: {score.reference_score:.4f} -> {score.score:.4f} on {score.n} questions, "
                f"{score.lost} lost, {score.gained} gained, drop {score.drop * 100:.1f} points "
                f"(95%: {low * 100:.1f} to {high * 100:.1f}), p={score.p_value:.2g}"
            )


def _lines(result: VerdictResult) -> Iterator[str]:
    for name, verdict in result.verdicts.items():
        yield from _verdict_lines(name, verdict)
    for title, remarks in result.remarks.items():
        for remark in remarks:
            yield f"{title.replace('_', ' ')}: {remark}"
    if len(result.verdicts) > 1:
        yield f"overall: {result.status}"


def print_verdicts(result: VerdictResult, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.details))
        return
    for line in _lines(result):
        print("".join(char if char.isprintable() else " " for char in line))
