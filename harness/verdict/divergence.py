"""Tests logprobs for one request far outside the noise floor (peak), and for all somewhat so (shift).

`Watch` stops a cell early, but only on an alarm that the final verdict will raise too.
"""

import math
from collections import Counter, defaultdict
from functools import cached_property, lru_cache
from statistics import fmean

import numpy as np
from scipy import stats

from harness.core.evidence import Completion, Evidence, ProbeBatchResult, Sample
from harness.verdict import sentences
from harness.verdict.distance import Reply, all_answers, answers, answers_in, distances, first_answers
from harness.verdict.floor import MIN_REQUESTS, MIN_TOKENS, RESOLUTION_NATS, Floor
from harness.verdict.paired import first_call
from harness.verdict.records import Divergence, Outlier, Rules, alpha
from harness.verdict.soundness import first_misspelt, flaws

MAX_RATIO_TO_FLOOR = 2.0
KEPT_PROMPT_CHARS = 300


class Thresholds:
    """Holds a reference's answers and the bound around them. Both are fixed before a cell answers."""

    def __init__(self, reference: Evidence, floor: Floor, rules: Rules) -> None:
        asked = answers(reference)
        self.reference = reference
        self.expected = first_answers(asked)
        self.bound_nats = floor.peak_bound_nats(alpha(rules, "peak", len(asked)))

    @cached_property
    def texts(self) -> dict[str, Completion]:
        """Adds to `expected` the answers that have no logprobs."""
        return first_answers(all_answers(self.reference))

    @cached_property
    def flaw(self) -> str | None:
        """Says why the reference cannot be trusted."""
        if problems := flaws(self.reference):
            return problems[0]
        misspelt = first_misspelt(all_answers(self.reference))
        return misspelt and sentences.misspelt(misspelt)

    def nats(self, answer: Reply) -> list[float]:
        if answer.prompt_hash not in self.expected:
            return []
        return distances(self.expected[answer.prompt_hash], answer.completion)

    def first_wrong_step(self, answer: Reply) -> int | None:
        for step, nats in enumerate(self.nats(answer)):
            if nats > self.bound_nats:
                return step
        return None

    def outlier(self, answer: Reply, tokens_before: int) -> Outlier | None:
        step = self.first_wrong_step(answer)
        if step is None:
            return None
        expected = [each.token for each in self.expected[answer.prompt_hash].steps]
        actual = [each.token for each in answer.completion.steps]
        return Outlier(
            request=answer.label,
            step=step,
            nats=self.nats(answer)[step],
            tokens_seen=tokens_before + step + 1,
            expected=expected[step],
            actual=actual[step],
            shared_text="".join(expected[:step]),
            expected_rest="".join(expected[step + 1 :]),
            actual_rest="".join(actual[step + 1 :]),
            prompt_end=answer.prompt[-KEPT_PROMPT_CHARS:],
        )


def _ratio_to_floor(means: dict[str, list[float]], floor: Floor, level: float) -> tuple[float, ...] | None:
    """Returns the geometric mean of distance over floor, its lower bound at `level` and its upper at 95%."""
    logs = []
    for prompt, values in means.items():
        if prompt in floor.means:
            ratio = (fmean(values) + RESOLUTION_NATS) / (floor.means[prompt] + RESOLUTION_NATS)
            logs.append(math.log(ratio))
    if len(logs) < MIN_REQUESTS:
        return None
    centre = fmean(logs)
    below, above = stats.t.isf([level, 0.05], len(logs) - 1) * float(stats.sem(logs))
    return math.exp(centre), math.exp(centre - below), math.exp(centre + above)


def diverge(thresholds: Thresholds, cell: Evidence, floor: Floor, rules: Rules) -> Divergence | None:
    """Runs both tests. Returns None if no token can be compared."""
    token_nats: list[float] = []
    means = defaultdict(list)
    outlier = None
    for answer in answers(cell):
        nats = thresholds.nats(answer)
        if not nats:
            continue
        if outlier is None and max(nats) > thresholds.bound_nats:
            outlier = thresholds.outlier(answer, len(token_nats))
        token_nats += nats
        means[answer.prompt_hash].append(fmean(nats))
    if not token_nats:
        return None
    mean_nats = fmean(token_nats)
    peak_nats = max(token_nats)
    alarm = outlier is not None
    ratio = ratio_high = None
    if ratios := _ratio_to_floor(means, floor, alpha(rules, "shift")):
        ratio, ratio_low, ratio_high = ratios
        alarm |= ratio_low > MAX_RATIO_TO_FLOOR
        inside = ratio_high < MAX_RATIO_TO_FLOOR
    else:  # Only distances that every possible floor would admit are shown to be inside it.
        inside = mean_nats < RESOLUTION_NATS and peak_nats < 10 * RESOLUTION_NATS
    has_enough = len(means) >= MIN_REQUESTS and len(token_nats) >= MIN_TOKENS
    return Divergence(
        requests=sum(map(len, means.values())),
        tokens=len(token_nats),
        mean_nats=mean_nats,
        peak_nats=peak_nats,
        floor_mean_nats=fmean(floor.means.values()) if floor.means else None,
        peak_bound_nats=thresholds.bound_nats,
        ratio_to_floor=ratio,
        ratio_bound=ratio_high,
        outlier=outlier,
        alarm=alarm,
        within_bound=inside and has_enough and not alarm,
    )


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
