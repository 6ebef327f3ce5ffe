"""lm-eval's table of scores, and the paired difference between two of them, in Markdown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from harness.report.markdown_text import grid, table_row
from harness.util.text import change
from harness.verdict.records import PairedScore

SCORE_COLUMNS = ("Tasks", "Version", "Filter", "n-shot", "Metric", "", "Value", "", "Stderr")
PAIRED_COLUMNS = ("score", "questions", "before", "after", "change, points", "95% interval", "lost", "gained")
UNKNOWN = "N/A"


@dataclass(frozen=True)
class ScoreRow:
    """`value` is the mean of `n` marks of 0 or 1."""

    task: str
    version: str | None
    filter: str
    shots: str | None
    metric: str
    value: float
    n: int

    @property
    def stderr(self) -> str:
        """As lm-eval's: from the sample's standard deviation."""
        if self.n < 2:
            return UNKNOWN
        return f"{math.sqrt(self.value * (1 - self.value) / (self.n - 1)):.4f}"


def score_table(scores: Iterable[ScoreRow]) -> str:
    """As lm-eval does, it names a task in its first row only."""
    rows = []
    named = set()
    for score in sorted(scores, key=lambda score: (score.task, score.metric, score.filter)):
        task = ["", ""] if score.task in named else [score.task, score.version or UNKNOWN]
        named.add(score.task)
        figures = ["↑", f"{score.value:.4f}", "±", score.stderr]
        rows.append(table_row([*task, score.filter, score.shots or UNKNOWN, score.metric, *figures], 80))
    return grid(SCORE_COLUMNS, rows)


def paired_table(scores: Iterable[tuple[str, PairedScore]]) -> str:
    """Each score under its name."""
    rows = []
    for name, score in sorted(scores, key=lambda named: named[0]):
        least_drop, most_drop = score.drop_interval
        fields = [
            name,
            f"{score.n:,}",
            f"{score.reference_score:.4f}",
            f"{score.score:.4f}",
            change(score.drop),
            f"{change(most_drop)} to {change(least_drop)}",
            f"{score.lost:,}",
            f"{score.gained:,}",
        ]
        rows.append(table_row(fields, 160))
    return grid(PAIRED_COLUMNS, rows)
