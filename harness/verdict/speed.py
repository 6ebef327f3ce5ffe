"""Computes speed figures as `vllm bench serve` defines them, and compares those that nothing disturbed."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import stats

from harness.core.evidence import Contention, Evidence, TimedBatch
from harness.verdict.records import Rules, SpeedChange, alpha

MAX_LOST_SHARE = 0.10
MAX_SHARE_OF_CORES = 0.25
TICK_ERROR_S = 0.05  # Of one batch: the kernel reports CPU time in steps of 10 ms, for each core and process.

PERCENTILES = (50, 90, 99)
# The figure behind each metric, and the sign that makes its logarithm grow as the engine slows down.
METRICS: dict[Literal["ttft", "throughput"], tuple[str, int]] = {
    "ttft": ("ttft_p50_ms", 1),
    "throughput": ("output_tokens_per_s", -1),
}


def checked(batches: Sequence[TimedBatch]) -> bool:
    """Tells whether other work was measured throughout, on the GPUs too."""
    return all(batch.contention and batch.contention.gpu_processes is not None for batch in batches)


def disturbance(batches: Sequence[TimedBatch]) -> str:
    """Names what disturbed these batches: all together, which shows it in short ones, or any one."""
    readings = [batch.contention for batch in batches if batch.contention]
    if not readings:
        return ""
    if cause := _cause(readings):
        return cause
    causes = [cause for reading in readings if (cause := _cause([reading]))]
    return f"{causes[0]}, in {len(causes)} of {len(batches)} batches" if causes else ""


def _cause(readings: Sequence[Contention]) -> str:
    if any(reading.gpu_processes for reading in readings):
        return "another process was on the GPU"

    error_s = TICK_ERROR_S * math.sqrt(len(readings))
    elapsed_s = sum(reading.elapsed_s for reading in readings)
    busy_s = sum(reading.busy_s for reading in readings)
    others_s = busy_s - sum(reading.own_s for reading in readings)
    waited_s = sum(math.inf if reading.waited_s is None else reading.waited_s for reading in readings)
    cores = max(reading.cores for reading in readings)
    # Our threads also wait for each other, and others may run on cores that we do not need: it takes both.
    lost_s = min(others_s - error_s, waited_s)
    if lost_s > MAX_LOST_SHARE * elapsed_s or others_s - error_s > MAX_SHARE_OF_CORES * cores * elapsed_s:
        return f"other processes used {others_s / elapsed_s:.1f} of {cores} cores"

    stolen_s = sum(reading.stolen_s for reading in readings)
    if stolen_s - error_s > MAX_LOST_SHARE * (busy_s + stolen_s):
        return f"the hypervisor took {stolen_s / (busy_s + stolen_s):.0%} of the CPU time"

    throttled_s = sum(reading.throttled_s for reading in readings)
    if throttled_s > MAX_LOST_SHARE * elapsed_s:
        return f"a CPU quota throttled the engine for {throttled_s:.2g} s"
    return ""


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


def lost_acceptance(reference: Evidence, evidence: Evidence, rules: Rules) -> str | None:
    """Says how the acceptance length fell on the same questions, if by more than the speed margin and by chance.

    A step accepts from none to all of its drafts, so Hoeffding's inequality bounds what chance can do.
    """
    before = reference.acceptance
    after = evidence.acceptance
    drafts = evidence.geometry and evidence.geometry.draft_tokens
    if not (before and after and before.steps and drafts):
        return None
    if {sample.id for sample in reference.samples} != {sample.id for sample in evidence.samples}:
        return None
    per_step = 1 / before.steps + 1 / (after.steps or before.steps)
    by_chance = drafts * math.sqrt(-math.log(alpha(rules, "speed")) * per_step / 2)
    if before.length <= (after.length + by_chance) * (1 + rules.speed_margin_percent / 100):
        return None
    return f"the acceptance length fell from {before.length:.2f} to {after.length:.2f}"
