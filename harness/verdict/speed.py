"""Computes speed figures as `vllm bench serve` defines them, and compares a cell's with a reference's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from scipy import stats

from harness.core.evidence import Contention, Evidence, TimedBatch
from harness.verdict.records import Rules, SpeedChange, alpha

MAX_LOST_SHARE = 0.10
MAX_SHARE_OF_CORES = 0.25
TICK_ERROR_S = 0.05  # Of one batch: the kernel reports CPU time in steps of 10 ms, for each core and process.

# Two starts of one engine are taken to differ by this share, as a standard deviation, until further starts show more.
# The assumption weighs as much as so many starts. benchmarks/turns.py checks it.
START_SPREAD = 0.015
START_SPREAD_WEIGHT = 10

PERCENTILES = (50, 90, 99)
# The figure behind each metric, and the sign that makes its logarithm grow as the engine slows down.
METRICS: dict[Literal["ttft", "throughput"], tuple[str, int]] = {
    "ttft": ("ttft_p50_ms", 1),
    "throughput": ("output_tokens_per_s", -1),
}


@dataclass(frozen=True)
class Estimate:
    """Holds the log of a slowdown, and half of its 95% interval. An alarm needs `at_least` to pass the margin."""

    mean: float
    half_width: float | None
    at_least: float

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        return math.exp(self.mean - self.half_width), math.exp(self.mean + self.half_width)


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


def disturbance_of(cell: Evidence) -> str:
    """Names what disturbed a cell's timings. In turns, one bad batch only widens the interval."""
    batches = cell.timings + cell.reference_timings
    readings = [batch.contention for batch in batches if batch.contention]
    if readings and cell.reference_timings and cell.side_by_side:
        return _cause(readings)
    return disturbance(batches)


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


def _half_width(variance: float, freedom: float, tail: float = 0.025) -> float:
    return float(stats.t.isf(tail, freedom) * math.sqrt(variance))


def _half_width_in_turns(by_start: Sequence[np.ndarray]) -> float | None:
    """Adds what differs between starts to the scatter of the turns, which holds all drift that did not cancel."""
    starts = len(by_start)
    repeats = min(map(len, by_start))
    if repeats < 2:
        return _half_width_of_starts(by_start)
    of_turns = float(np.mean([np.var(logs, ddof=1) for logs in by_start])) / repeats
    freedom: float = starts * (repeats - 1)
    variance = of_turns + START_SPREAD**2
    freedom = variance**2 / (of_turns**2 / freedom + START_SPREAD**4 / START_SPREAD_WEIGHT)  # By Satterthwaite.
    if starts > 1:
        observed = float(np.var([logs.mean() for logs in by_start], ddof=1))
        if observed > variance:
            variance = observed
            freedom = min(freedom, starts + 1)
    return _half_width(variance / starts, freedom)


def _half_width_of_starts(by_start: Sequence[np.ndarray]) -> float | None:
    """Takes each pair of starts as one measurement, since the machine drifts between its two halves."""
    means = [logs.mean() for logs in by_start]
    if len(means) < 2:
        return None
    return _half_width(float(np.var(means, ddof=1)) / len(means), len(means) - 1)


def _paired_logs(theirs: Sequence[TimedBatch], ours: Sequence[TimedBatch], figure: str) -> list[np.ndarray]:
    """Returns, for each start, the log of the cell's figure over the reference's in each repeat."""
    by_turn = {(batch.start, batch.repeat): batch for batch in theirs if not batch.error}
    by_start: dict[int, list[float]] = {}
    for batch in ours:
        counterpart = by_turn.get((batch.start, batch.repeat))
        if counterpart and not batch.error:
            ratio = figures([batch])[figure] / figures([counterpart])[figure]
            by_start.setdefault(batch.start, []).append(math.log(ratio))
    return [np.array(logs) for logs in by_start.values()]


def _paired(by_start: Sequence[np.ndarray], side_by_side: bool, test_level: float) -> Estimate:
    logs = np.concatenate(by_start)
    means = [each.mean() for each in by_start]
    half_width = _half_width_in_turns(by_start) if side_by_side else _half_width_of_starts(by_start)
    at_least = -math.inf
    if len(logs) > 1:
        by_chance = _half_width(float(np.var(logs, ddof=1)) / len(logs), len(logs) - 1, test_level)
        at_least = min(logs.mean() - by_chance, *means)
    return Estimate(float(np.mean(means)), half_width, at_least)


def _apart(old: np.ndarray, new: np.ndarray, test_level: float) -> Estimate:
    mean = float(new.mean() - old.mean())
    if min(len(old), len(new)) < 2 or np.ptp(old) + np.ptp(new) == 0:
        return Estimate(mean, None, -math.inf)
    test = stats.ttest_ind(new, old)
    at_least = test.confidence_interval(1 - 2 * test_level).low
    return Estimate(mean, float(test.confidence_interval(0.95).high - mean), at_least)


def counterparts(cell: Evidence, reference: str) -> list[TimedBatch]:
    """Lists the batches that a reference was given when the cell was timed."""
    return [batch for batch in cell.reference_timings if batch.reference == reference]


def compare_speed(name: str, reference: Evidence, cell: Evidence, rules: Rules, gate: bool) -> tuple[SpeedChange, ...]:
    """Compares like loads. With `gate`, a slowdown past the margin is an alarm, unless a timing was disturbed.

    A reference that the cell was not timed against has only its own timings, which count if nothing disturbed either.
    """
    paired = counterparts(cell, name)
    theirs = paired or reference.timings
    is_disturbed = bool(disturbance_of(cell))
    if not paired and (is_disturbed or disturbance_of(reference)):
        return ()
    before = by_concurrency(theirs)
    after = by_concurrency(cell.timings)
    levels = [level for level in after if _load(before.get(level, ())) == _load(after[level])]
    test_level = alpha(rules, "speed", len(METRICS) * len(levels))
    margin = math.log1p(rules.speed_margin_percent / 100)
    changes = []
    for level, (metric, (figure, sign)) in product(levels, METRICS.items()):
        old = sign * _log_figures(before[level], figure)
        new = sign * _log_figures(after[level], figure)
        by_start = [sign * logs for logs in _paired_logs(before[level], after[level], figure)]
        if paired and by_start:
            found = _paired(by_start, cell.side_by_side, test_level)
        elif not paired and old.size and new.size:
            found = _apart(old, new, test_level)
        else:
            continue
        alarm = gate and not is_disturbed and bool(found.at_least > margin)
        changes.append(SpeedChange(metric, level, math.exp(found.mean), found.interval, alarm, bool(paired)))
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
