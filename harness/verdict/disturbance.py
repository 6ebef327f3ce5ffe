"""Decides whether other work spoiled a timing. docs/verdicts.md gives the reasons for the limits."""

import math
from collections.abc import Sequence

from harness.core.evidence import Contention, TimedBatch

MAX_LOST_SHARE = 0.10
MAX_SHARE_OF_CORES = 0.25
TICK_ERROR_S = 0.05  # Of one batch: the kernel reports CPU time in steps of 10 ms, for each core and process.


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
