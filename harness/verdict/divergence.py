"""Two tests on decode-path logprobs: one request far outside the floor (peak), or all somewhat (shift)."""

import math
from collections import defaultdict

import numpy as np
from scipy import stats

from harness.evidence import Evidence
from harness.verdict.budget import alpha
from harness.verdict.distance import Answer, answers, distances, first_answers
from harness.verdict.floor import MIN_REQUESTS, RESOLUTION_NATS, Floor
from harness.verdict.records import Divergence, Outlier, Rules

MAX_RATIO_TO_FLOOR = 2.0
MIN_TOKENS = 100


class Yardstick:
    """A reference's answers and the bound around them. Both are fixed before the cell answers anything."""

    def __init__(self, reference: Evidence, floor: Floor, rules: Rules) -> None:
        asked = answers(reference)
        self.expected = first_answers(asked)
        self.bound_nats = floor.peak_bound_nats(alpha(rules, "peak", len(asked)))

    def nats(self, answer: Answer) -> list[float]:
        expected = self.expected.get(answer.prompt_hash)
        return distances(expected, answer.completion) if expected else []

    def first_wrong_step(self, answer: Answer) -> int | None:
        return next((step for step, nats in enumerate(self.nats(answer)) if nats > self.bound_nats), None)


def _ratio_to_floor(means: dict[str, list[float]], floor: Floor, level: float) -> tuple[float, float, float] | None:
    """The geometric mean over prompts of distance / floor, its lower bound at `level`, and its upper 95% bound."""
    logs = [
        math.log((float(np.mean(values)) + RESOLUTION_NATS) / (floor.means[prompt] + RESOLUTION_NATS))
        for prompt, values in means.items()
        if prompt in floor.means
    ]
    if len(logs) < MIN_REQUESTS:
        return None
    centre, error, t = float(np.mean(logs)), float(stats.sem(logs)), stats.t(len(logs) - 1)
    return math.exp(centre), math.exp(centre - t.isf(level) * error), math.exp(centre + t.isf(0.05) * error)


def diverge(reference: Evidence, cell: Evidence, floor: Floor, rules: Rules) -> Divergence | None:
    yardstick = Yardstick(reference, floor, rules)
    seen: list[float] = []
    means, outlier = defaultdict(list), None
    for answer in answers(cell):
        nats = yardstick.nats(answer)
        if outlier is None and (step := yardstick.first_wrong_step(answer)) is not None:
            expected = yardstick.expected[answer.prompt_hash].steps[step].token
            actual = answer.completion.steps[step].token
            outlier = Outlier(answer.label, step, nats[step], len(seen) + step + 1, expected, actual)
        if nats:
            seen += nats
            means[answer.prompt_hash].append(float(np.mean(nats)))
    if not seen:
        return None
    ratio = _ratio_to_floor(means, floor, alpha(rules, "shift"))
    alarm = outlier is not None or (ratio is not None and ratio[1] > MAX_RATIO_TO_FLOOR)
    # Without a floor, only distances that every possible floor would admit are shown to be inside it.
    negligible = np.mean(seen) < RESOLUTION_NATS and max(seen) < 10 * RESOLUTION_NATS
    inside = ratio[2] < MAX_RATIO_TO_FLOOR if ratio else negligible
    return Divergence(
        requests=sum(map(len, means.values())),
        tokens=len(seen),
        mean_nats=float(np.mean(seen)),
        peak_nats=max(seen),
        floor_mean_nats=float(np.mean(list(floor.means.values()))) if floor.means else None,
        peak_bound_nats=yardstick.bound_nats,
        ratio_to_floor=ratio[0] if ratio else None,
        ratio_bound=ratio[2] if ratio else None,
        outlier=outlier,
        alarm=alarm,
        within_bound=bool(inside and not alarm and len(means) >= MIN_REQUESTS and len(seen) >= MIN_TOKENS),
    )
