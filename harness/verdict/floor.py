"""Measures the noise floor: how far apart two healthy computations lie that round differently."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from harness.core.evidence import Evidence
from harness.verdict.distance import answers, distances, first_answers
from harness.verdict.soundness import flaws

RESOLUTION_NATS = 1e-4  # Added before taking logs: differences far below it mean nothing.
MIN_REQUESTS = 8
MIN_TOKENS = 100
MIN_RELATIVE_SPREAD = 0.2
GUMBEL_SPREAD_VARIANCE = 1.1  # n times the relative variance of the standard deviation of n Gumbel draws.
# No rounding moves logprobs further than this.
FLOAT32_CEILING_NATS = 0.05
HALF_CEILING_NATS = 3.0


@dataclass(frozen=True)
class Floor:
    """Holds each prompt's mean and largest distance. It is empty if no floor could be measured."""

    ceiling_nats: float
    means: dict[str, float] = field(default_factory=dict)
    peaks: tuple[float, ...] = ()

    def peak_bound_nats(self, level: float) -> float:
        """Returns what one more healthy request exceeds with probability `level`.

        A peak is a maximum over tokens, so a Gumbel law is fitted by moments, with its scale at the
        upper 95% limit.
        """
        if not self.peaks:
            return self.ceiling_nats
        mean = float(np.mean(self.peaks))
        spread = max(float(np.std(self.peaks, ddof=1)), MIN_RELATIVE_SPREAD * mean)
        spread *= 1 + stats.norm.isf(0.05) * math.sqrt(GUMBEL_SPREAD_VARIANCE / len(self.peaks))
        predicted = mean + spread * (stats.gumbel_r.isf(level) - stats.gumbel_r.mean()) / stats.gumbel_r.std()
        return float(min(max(predicted, 2 * max(self.peaks), 10 * RESOLUTION_NATS), self.ceiling_nats))


def unmeasured_floor(evidence: Evidence) -> Floor:
    geometry = evidence.geometry
    exact = geometry and geometry.dtype == "float32" and geometry.kv_cache_dtype == "auto"
    return Floor(FLOAT32_CEILING_NATS if exact else HALF_CEILING_NATS)


def _arithmetic(evidence: Evidence) -> tuple[object, ...] | None:
    used = evidence.geometry
    return (used.attention.backend, used.dtype, used.kv_cache_dtype) if used and used.attention else None


def same_arithmetic(one: Evidence, other: Evidence) -> bool:
    """Tells whether both engines are known to have used the same kernel and dtypes."""
    return _arithmetic(one) is not None and _arithmetic(one) == _arithmetic(other)


def measure_floor(baseline: Evidence, other: Evidence | None) -> Floor:
    """Measures a floor, unless the two differ by more than rounding can explain: then one is broken."""
    unmeasured = unmeasured_floor(baseline)
    # One kernel run twice may show no noise at all, and every other kernel would then look broken.
    if other is None or same_arithmetic(baseline, other) or flaws(baseline) or flaws(other):
        return unmeasured
    expected = first_answers(answers(baseline))
    actual = first_answers(answers(other))
    means = {}
    peaks = []
    for prompt in expected:
        if prompt in actual and (nats := distances(expected[prompt], actual[prompt])):
            means[prompt] = float(np.mean(nats))
            peaks.append(max(nats))
    if len(peaks) < MIN_REQUESTS or max(peaks) > unmeasured.ceiling_nats:
        return unmeasured
    return Floor(unmeasured.ceiling_nats, means, tuple(peaks))
