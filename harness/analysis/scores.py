"""Tallies a cell's own scores. A failed request is no answer, so it is never a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from scipy.stats import binomtest

from harness.core.evidence import FLEXIBLE, STRICT, Sample


@dataclass(frozen=True)
class Score:
    filter: str
    n: int
    value: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Answers:
    n: int
    failed: int
    empty: int
    cut: int
    scores: dict[str, Score]

    @property
    def lead(self) -> Score | None:
        """Returns the score that stands for the cell where there is room for one."""
        return self.scores.get(FLEXIBLE) or next(iter(self.scores.values()), None)


def short_name(filter_name: str) -> str:
    return {STRICT: "strict", FLEXIBLE: "flexible"}.get(filter_name, filter_name)


def tally(samples: Sequence[Sample]) -> Answers:
    answered = [sample for sample in samples if not sample.completion.error]
    marks: dict[str, list[bool]] = {}
    for sample in answered:
        for name, is_right in sample.correct.items():
            marks.setdefault(name, []).append(is_right)
    scores = {}
    for name, found in marks.items():
        right, n = sum(found), len(found)
        scores[name] = Score(name, n, right / n, _wilson(right, n))
    return Answers(
        n=len(answered),
        failed=len(samples) - len(answered),
        empty=sum(not sample.completion.text.strip() for sample in answered),
        cut=sum(sample.completion.finish_reason == "length" for sample in answered),
        scores=scores,
    )


@cache
def _wilson(right: int, n: int) -> tuple[float, float]:
    low, high = binomtest(right, n).proportion_ci(method="wilson")
    return float(low), float(high)
