"""The noise floor: how far two healthy computations that round differently lie apart."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from harness.evidence import Evidence
from harness.verdict.distance import answers, distances, first_answers

RESOLUTION_NATS = 1e-4  # Added before taking logs: differences far below it mean nothing.
MIN_REQUESTS = 8
MIN_LOG_SPREAD = 0.25
FLOAT32_CEILING_NATS, HALF_CEILING_NATS = 0.05, 3.0  # No rounding moves logprobs further.


@dataclass(frozen=True)
class Floor:
    """Per prompt, the mean and the largest distance. Empty when no floor could be measured."""

    ceiling_nats: float
    means: dict[str, float] = field(default_factory=dict)
    peaks: tuple[float, ...] = ()

    def peak_bound_nats(self, level: float) -> float:
        """What one more healthy request exceeds with probability `level`, taking log peaks to be normal."""
        if not self.peaks:
            return self.ceiling_nats
        logs = np.log(np.add(self.peaks, RESOLUTION_NATS))
        spread = max(float(logs.std(ddof=1)), MIN_LOG_SPREAD) * math.sqrt(1 + 1 / len(logs))
        predicted = math.exp(logs.mean() + stats.t.isf(level, len(logs) - 1) * spread)
        return min(max(predicted, 2 * max(self.peaks), 10 * RESOLUTION_NATS), self.ceiling_nats)


def unmeasured_floor(evidence: Evidence) -> Floor:
    geometry = evidence.geometry
    exact = geometry and geometry.dtype == "float32" and geometry.kv_cache_dtype == "auto"
    return Floor(FLOAT32_CEILING_NATS if exact else HALF_CEILING_NATS)


def measure_floor(baseline: Evidence, other: Evidence | None) -> Floor:
    """A pair that differs by more than rounding can explain gives no floor: one of the two is broken."""
    unmeasured = unmeasured_floor(baseline)
    expected = first_answers(answers(baseline))
    actual = first_answers(answers(other)) if other else {}
    nats = {prompt: distances(expected[prompt], actual[prompt]) for prompt in expected if prompt in actual}
    peaks = tuple(max(series) for series in nats.values())
    if len(peaks) < MIN_REQUESTS or max(peaks) > unmeasured.ceiling_nats:
        return unmeasured
    return Floor(unmeasured.ceiling_nats, {prompt: float(np.mean(v)) for prompt, v in nats.items()}, peaks)
