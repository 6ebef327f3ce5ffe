"""Splits a noisy sequence, in which higher is worse, into levels.

ruptures proposes change points. Those that are both significant and large enough to matter are kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from ruptures import KernelCPD
from scipy.special import stdtr
from scipy.stats import median_abs_deviation

FALSE_STEP_RATE = 1e-4  # Per sequence, over all the places where a step could be.
PRIOR_RUNS = 6
MAX_AUTOCORRELATION = 0.8
LASTING_RUNS = 3


@dataclass(frozen=True)
class Sensitivity:
    material: float  # The smallest step that matters.
    usual_noise: float  # A prior standard deviation worth PRIOR_RUNS runs, for a short or constant sequence.
    min_runs: int = LASTING_RUNS  # A level that ends sooner is taken for outliers.
    # Can demand a larger step than `material` between the values at two sets of indices.
    between: Callable[[np.ndarray, np.ndarray], float] = lambda left, right: 0.0

    def required(self, left: np.ndarray, right: np.ndarray) -> float:
        return max(self.material, self.between(left, right))


@dataclass(frozen=True)
class Level:
    """Holds the median of the values from `start` to just before `stop`."""

    start: int
    stop: int
    value: float

    @property
    def indices(self) -> np.ndarray:
        return np.arange(self.start, self.stop)


def find_levels(values: np.ndarray, sensitivity: Sensitivity) -> list[Level]:
    if len(values) == 0:
        return []
    parts = _without_outliers(values, _proposed(values, sensitivity), sensitivity.min_runs)
    while len(parts) > 1:  # Merge across the weakest change point, until all that are left are strong enough.
        strengths = _strengths(values, parts, sensitivity)
        weakest = int(np.argmin(strengths))
        if strengths[weakest] >= 1:
            break
        parts[weakest : weakest + 2] = [np.concatenate(parts[weakest : weakest + 2])]
    medians = [float(np.median(values[part])) for part in parts]
    levels = []
    start = 0
    for (left, right), (before, after) in zip(pairwise(parts), pairwise(medians), strict=True):
        stop = _change_point(values, max(int(left[0]), start), int(right[-1]) + 1, before, after)
        levels.append(Level(start, stop, before))
        start = stop
    return [*levels, Level(start, len(values), medians[-1])]


def _proposed(values: np.ndarray, sensitivity: Sensitivity) -> list[np.ndarray]:
    """Returns the indices of each segment that PELT finds."""
    if np.ptp(values) < sensitivity.material:
        return [np.arange(len(values))]
    noise = median_abs_deviation(np.diff(values), scale="normal") / math.sqrt(2)
    penalty = max(2 * noise**2 * math.log(len(values)), sensitivity.material**2 / 3)
    ends = KernelCPD("linear", min_size=1).fit_predict(values - np.median(values), pen=penalty)
    return [np.arange(start, stop) for start, stop in pairwise([0, *ends])]


def _without_outliers(values: np.ndarray, parts: list[np.ndarray], min_runs: int) -> list[np.ndarray]:
    """Drops short segments, except the newest, which may go on.

    A short improvement is dropped whatever `min_runs` is, or the return to normal would be reported as a regression.
    """
    means = [values[part].mean() for part in parts]

    def lasts(at: int) -> bool:
        dip = at > 0 and means[at] < min(means[at - 1], means[at + 1])
        recovery = at > 1 and means[at - 2] < (means[at - 1] + means[at]) / 2
        return len(parts[at]) >= (LASTING_RUNS if dip and not recovery else min_runs)

    return [part for at, part in enumerate(parts[:-1]) if lasts(at)] + parts[-1:]


def _strengths(values: np.ndarray, parts: list[np.ndarray], sensitivity: Sensitivity) -> np.ndarray:
    """Rates each change point by the lesser of its size and significance, as shares of what is needed.

    The test is Student's, with a variance that is widened for autocorrelation.
    """
    segments = [values[part] for part in parts]
    sizes = np.array([len(segment) for segment in segments])
    residuals = np.concatenate([segment - segment.mean() for segment in segments])
    squares = float(residuals @ residuals) + PRIOR_RUNS * sensitivity.usual_noise**2
    freedom = len(residuals) - len(segments) + PRIOR_RUNS
    autocorrelation = float(np.clip(residuals[1:] @ residuals[:-1] / squares, 0, MAX_AUTOCORRELATION))
    widened = np.minimum((1 + autocorrelation) / (1 - autocorrelation) / sizes, 1)
    shifts = np.abs(np.diff([np.median(segment) for segment in segments]))
    p_values = 2 * stdtr(freedom, -shifts / np.sqrt(squares / freedom * (widened[1:] + widened[:-1])))
    significance = np.log(np.maximum(p_values, 1e-300)) / math.log(FALSE_STEP_RATE / len(residuals))
    return np.minimum(significance, shifts / [sensitivity.required(*pair) for pair in pairwise(parts)])


def _change_point(values: np.ndarray, start: int, stop: int, before: float, after: float) -> int:
    """Finds where the level `after` begins. Values are clipped, so that an outlier cannot move it."""
    leaning = np.clip((values[start : stop - 1] - before) / (after - before), 0, 1) - 0.5
    return start + 1 + int(np.argmin(np.cumsum(leaning)))
