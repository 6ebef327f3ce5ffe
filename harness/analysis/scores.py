"""A cell's own scores. A failed request is no answer, so it is never a wrong one."""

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
        """The score that stands for the cell where there is room for one."""
        return self.scores.get(FLEXIBLE) or next(iter(self.scores.values()), None)


def short_name(filter_name: str) -> str:
    return {STRICT: "strict", FLEXIBLE: "flexible"}.get(filter_name, filter_name)


def tally(samples: Sequence[Sample]) -> Answers:
    answered = [sample for sample in samples if not sample.completion.error]
    filters = dict.fromkeys(name for sample in answered for name in sample.correct)
    return Answers(
        n=len(answered),
        failed=len(samples) - len(answered),
        empty=sum(not sample.completion.text.strip() for sample in answered),
        cut=sum(sample.completion.finish_reason == "length" for sample in answered),
        scores={name: _score(name, answered) for name in filters},
    )


def _score(name: str, samples: Sequence[Sample]) -> Score:
    marks = [sample.correct[name] for sample in samples if name in sample.correct]
    return Score(name, len(marks), sum(marks) / len(marks), _wilson(sum(marks), len(marks)))


@cache
def _wilson(right: int, n: int) -> tuple[float, float]:
    low, high = binomtest(right, n).proportion_ci(method="wilson")
    return float(low), float(high)
