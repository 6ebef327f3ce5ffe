"""Stops a cell early, but only on an alarm that the final verdict will raise too."""

from collections import Counter
from functools import lru_cache

import numpy as np

from harness.core.evidence import Evidence, ProbeBatchResult, Sample
from harness.verdict.distance import answers_in
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor
from harness.verdict.paired import first_call
from harness.verdict.records import Rules, alpha


@lru_cache(maxsize=1024)  # Most samples are no flip, and leave the totals as they were.
def _called(lost: int, gained: int, level: float) -> bool:
    return first_call(np.array([lost]), np.array([gained]), level) is not None


class Watch:
    """Sees each sample in the seeded order, then each batch of probes, and says when to stop."""

    def __init__(self, reference: Evidence, floor: Floor, rules: Rules) -> None:
        self.rules = rules
        self.thresholds = Thresholds(reference, floor, rules)
        self.correct = {(sample.id, sample.prompt_hash): sample.correct for sample in reference.samples}
        self.lost: Counter[str] = Counter()
        self.gained: Counter[str] = Counter()

    def __call__(self, news: Sample | ProbeBatchResult) -> bool:
        diverged = any(self.thresholds.first_wrong_step(answer) is not None for answer in answers_in(news))
        return diverged or (isinstance(news, Sample) and self._collapsed(news))

    def _collapsed(self, sample: Sample) -> bool:
        before = self.correct.get((sample.id, sample.prompt_hash), {})
        filters = before.keys() & sample.correct.keys()
        for name in filters:
            self.lost[name] += before[name] > sample.correct[name]
            self.gained[name] += before[name] < sample.correct[name]
        level = alpha(self.rules, "early accuracy", len(filters))
        return any(_called(self.lost[f], self.gained[f], level) for f in filters)
