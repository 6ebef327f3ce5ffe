"""Computes speed figures as `vllm bench serve` defines them, and compares them with a reference's."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import stats

from harness.core.evidence import TimedBatch
from harness.verdict.disturbance import disturbance
from harness.verdict.records import Rules, SpeedChange, alpha

PERCENTILES = (50, 90, 99)
# The figure behind each metric, and the sign that makes its logarithm grow as the engine slows down.
METRICS: dict[Literal["ttft", "throughput"], tuple[str, int]] = {
    "ttft": ("ttft_p50_ms", 1),
    "throughput": ("output_tokens_per_s", -1),
}


def by_concurrency(batches: Sequence[TimedBatch]) -> dict[int, list[TimedBatch]]:
    levels: dict[int, list[TimedBatch]] = {}
    for batch in sorted(batches, key=lambda batch: batch.concurrency):
        levels.setdefault(batch.concurrency, []).append(batch)
    return levels


def figures(batches: Sequence[TimedBatch]) -> dict[str, float]:
    """Gives `output_tokens_per_s` and `{ttft,tpot,itl,latency}_p{50,90,99}_ms` of the requests that succeeded."""
    series: dict[str, list[float]] = {"ttft": [], "tpot": [], "itl": [], "latency": []}
    output_tokens = 0
    for batch in batches:
        for request in batch.requests:
            if request.error:
                continue
            output_tokens += request.output_tokens
            series["ttft"].append(request.ttft_ms)
            series["itl"] += request.itl_ms
            series["latency"].append(request.latency_ms)
            if request.output_tokens > 1:
                series["tpot"].append((request.latency_ms - request.ttft_ms) / (request.output_tokens - 1))
    if not series["ttft"]:
        return {}
    summary = {"output_tokens_per_s": output_tokens / sum(batch.window_s for batch in batches)}
    for name, values in series.items():
        if values:
            for percentile, value in zip(PERCENTILES, np.percentile(values, PERCENTILES), strict=True):
                summary[f"{name}_p{percentile}_ms"] = float(value)
    return summary


def _load(batches: Sequence[TimedBatch]) -> set[tuple[int, int, int]]:
    shapes = set()
    for batch in batches:
        for request in batch.requests:
            shapes.add((len(batch.requests), request.prompt_tokens, request.output_tokens))
    return shapes


def _log_figures(batches: Sequence[TimedBatch], figure: str) -> np.ndarray:
    """Gives one value for each repeat in which a request succeeded."""
    logs = []
    for batch in batches:
        if summary := figures([batch]):
            logs.append(math.log(summary[figure]))
    return np.array(logs)


def half_interval(values: Sequence[float] | np.ndarray) -> float:
    """Returns half the width of Student's 95% interval for the mean of two or more values."""
    return float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))


def throughput_interval(batches: Sequence[TimedBatch]) -> tuple[float, float] | None:
    """Gives the 95% interval in tokens/s over the repeats of one level. A single repeat has none."""
    log_rates = _log_figures(batches, "output_tokens_per_s")
    if len(log_rates) < 2:
        return None
    half_width = half_interval(log_rates)
    mean = np.mean(log_rates)
    return math.exp(mean - half_width), math.exp(mean + half_width)


def compare_speed(
    reference: Sequence[TimedBatch], cell: Sequence[TimedBatch], rules: Rules, gate: bool
) -> tuple[SpeedChange, ...]:
    """Compares like loads that were not disturbed. With `gate`, a slowdown past the margin is an alarm."""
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
