"""Speed against a reference: t intervals on the logs of per-repeat figures."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import stats

from harness.core.evidence import TimedBatch
from harness.verdict.budget import alpha
from harness.verdict.disturbance import disturbance
from harness.verdict.latency import by_concurrency, figures
from harness.verdict.records import Rules, SpeedChange

# The figure behind each metric, and the sign that makes its logarithm grow as the engine slows down.
METRICS: dict[Literal["ttft", "throughput"], tuple[str, int]] = {
    "ttft": ("ttft_p50_ms", 1),
    "throughput": ("output_tokens_per_s", -1),
}


def _load(batches: Sequence[TimedBatch]) -> set[tuple[int, int, int]]:
    return {(len(b.requests), r.prompt_tokens, r.output_tokens) for b in batches for r in b.requests}


def _log_figures(batches: Sequence[TimedBatch], figure: str) -> np.ndarray:
    """One value for each repeat in which a request succeeded."""
    repeats = [figures([batch], ["ttft"]) for batch in batches]
    return np.array([math.log(repeat[figure]) for repeat in repeats if repeat])


def half_interval(values: Sequence[float] | np.ndarray) -> float:
    """Half the width of Student's 95% interval for the mean of two or more values."""
    return float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))


def throughput_interval(batches: Sequence[TimedBatch]) -> tuple[float, float] | None:
    """In tokens/s at 95%, over the repeats of one level. A single repeat has none."""
    log_rates = _log_figures(batches, "output_tokens_per_s")
    if len(log_rates) < 2:
        return None
    half_width = half_interval(log_rates)
    mean = np.mean(log_rates)
    return math.exp(mean - half_width), math.exp(mean + half_width)


def compare_speed(
    reference: Sequence[TimedBatch], cell: Sequence[TimedBatch], rules: Rules, gate: bool
) -> tuple[SpeedChange, ...]:
    """Only like loads are compared, and none that was disturbed.

    With `gate`, a slowdown shown to exceed the margin raises the alarm.
    """
    if disturbance(reference) or disturbance(cell):
        return ()
    before = by_concurrency(reference)
    after = by_concurrency(cell)
    levels = [level for level in after if _load(before.get(level, ())) == _load(after[level])]
    test_level = alpha(rules, "speed", len(METRICS) * len(levels))
    changes = []
    for level in levels:
        for metric, (figure, sign) in METRICS.items():
            old = sign * _log_figures(before[level], figure)
            new = sign * _log_figures(after[level], figure)
            if not (old.size and new.size):
                continue
            interval = None
            alarm = False
            if min(len(old), len(new)) > 1 and np.ptp(old) + np.ptp(new) > 0:
                test = stats.ttest_ind(new, old)
                low, high = np.exp(test.confidence_interval(0.95))
                interval = (float(low), float(high))
                at_least = test.confidence_interval(1 - 2 * test_level).low
                alarm = gate and bool(at_least > math.log1p(rules.speed_margin_percent / 100))
            changes.append(SpeedChange(metric, level, math.exp(new.mean() - old.mean()), interval, alarm))
    return tuple(changes)
