"""Two tests on decode-path logprobs: one request far outside the floor (peak), or all somewhat (shift)."""

import math
from collections import defaultdict
from functools import cached_property
from itertools import groupby

import numpy as np
from scipy import stats

from harness.core.evidence import Completion, Evidence
from harness.verdict import sentences
from harness.verdict.budget import alpha
from harness.verdict.distance import Answer, Expected, all_answers, answers, first_answers, unlabelled_answers
from harness.verdict.floor import MIN_REQUESTS, MIN_TOKENS, RESOLUTION_NATS, Floor
from harness.verdict.records import Divergence, Outlier, Rules
from harness.verdict.soundness import first_misspelt, flaws

MAX_RATIO_TO_FLOOR = 2.0
KEPT_PROMPT_CHARS = 300


class Thresholds:
    """A reference's answers and the bound around them. Both are fixed before the cell answers anything."""

    def __init__(self, reference: Evidence, floor: Floor, rules: Rules) -> None:
        asked = unlabelled_answers(reference)
        self.expected = dict(reversed(asked))
        self.bound_nats = floor.peak_bound_nats(alpha(rules, "peak", len(asked)))
        self._prepared: dict[str, Expected] = {}
        self.reference = reference

    @cached_property
    def texts(self) -> dict[str, Completion]:
        """As `expected`, with the answers that have no logprobs too."""
        return first_answers(all_answers(self.reference))

    @cached_property
    def flaw(self) -> str | None:
        """Why the reference cannot be trusted."""
        if problems := flaws(self.reference):
            return problems[0]
        misspelt = first_misspelt(all_answers(self.reference))
        return misspelt and sentences.misspelt(misspelt)

    def distances(self, prompt_hash: str, completion: Completion) -> list[float]:
        """`expected` may gain prompts later, as when a diagnosis shortens one."""
        if prompt_hash not in self.expected:
            return []
        if prompt_hash not in self._prepared:
            self._prepared[prompt_hash] = Expected(self.expected[prompt_hash])
        return self._prepared[prompt_hash].distances(completion)

    def nats(self, answer: Answer) -> list[float]:
        return self.distances(answer.prompt_hash, answer.completion)

    def first_wrong_step(self, answer: Answer) -> int | None:
        return next((step for step, nats in enumerate(self.nats(answer)) if nats > self.bound_nats), None)

    def first_outlier(self, cell: Evidence) -> Outlier | None:
        tokens = 0
        for answer in answers(cell):
            nats = self.nats(answer)
            if (step := self.first_wrong_step(answer)) is not None:
                expected = [each.token for each in self.expected[answer.prompt_hash].steps]
                actual = [each.token for each in answer.completion.steps]
                return Outlier(
                    request=answer.label,
                    step=step,
                    nats=nats[step],
                    tokens_seen=tokens + step + 1,
                    expected=expected[step],
                    actual=actual[step],
                    shared_text="".join(expected[:step]),
                    expected_rest="".join(expected[step + 1 :]),
                    actual_rest="".join(actual[step + 1 :]),
                    prompt_end=answer.prompt[-KEPT_PROMPT_CHARS:],
                )
            tokens += len(nats)
        return None


def _means(series: list[list[float]]) -> list[float]:
    """One numpy call for each run of equal lengths: cycling the pool repeats a prompt thousands of times."""
    means = []
    for _, same_length in groupby(series, len):
        means += np.mean(list(same_length), axis=1).tolist()
    return means


def _ratio_to_floor(means: dict[str, list[float]], floor: Floor, level: float) -> tuple[float, float, float] | None:
    """The geometric mean over prompts of distance / floor, its lower bound at `level`, and its upper 95% bound."""
    logs = [
        math.log((float(np.mean(values)) + RESOLUTION_NATS) / (floor.means[prompt] + RESOLUTION_NATS))
        for prompt, values in means.items()
        if prompt in floor.means
    ]
    if len(logs) < MIN_REQUESTS:
        return None
    centre = float(np.mean(logs))
    below, above = stats.t.isf([level, 0.05], len(logs) - 1) * float(stats.sem(logs))
    return math.exp(centre), math.exp(centre - below), math.exp(centre + above)


def diverge(
    reference: Evidence, cell: Evidence, floor: Floor, rules: Rules, thresholds: Thresholds | None = None
) -> Divergence | None:
    thresholds = thresholds or Thresholds(reference, floor, rules)
    token_nats: list[float] = []
    by_prompt = defaultdict(list)
    for prompt, completion in unlabelled_answers(cell):
        if nats := thresholds.distances(prompt, completion):
            token_nats += nats
            by_prompt[prompt].append(nats)
    if not token_nats:
        return None
    mean_nats = float(np.mean(token_nats))
    peak_nats = max(token_nats)
    outlier = None if peak_nats <= thresholds.bound_nats else thresholds.first_outlier(cell)
    means = {prompt: _means(series) for prompt, series in by_prompt.items()}
    ratio, ratio_low, ratio_high = _ratio_to_floor(means, floor, alpha(rules, "shift")) or (None, None, None)
    alarm = outlier is not None or (ratio_low is not None and ratio_low > MAX_RATIO_TO_FLOOR)
    # Without a floor, only distances that every possible floor would admit are shown to be inside it.
    negligible = mean_nats < RESOLUTION_NATS and peak_nats < 10 * RESOLUTION_NATS
    inside = negligible if ratio_high is None else ratio_high < MAX_RATIO_TO_FLOOR
    return Divergence(
        requests=sum(map(len, means.values())),
        tokens=len(token_nats),
        mean_nats=mean_nats,
        peak_nats=peak_nats,
        floor_mean_nats=float(np.mean(list(floor.means.values()))) if floor.means else None,
        peak_bound_nats=thresholds.bound_nats,
        ratio_to_floor=ratio,
        ratio_bound=ratio_high,
        outlier=outlier,
        alarm=alarm,
        within_bound=bool(inside and not alarm and len(means) >= MIN_REQUESTS and len(token_nats) >= MIN_TOKENS),
    )
