"""Estimates how long cells take, and holds a sweep to `budget_minutes`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness.config.schema import SweepConfig
from harness.core.cell import Cell
from harness.core.settings import ALTERNATING_STARTS, KEPT_STARTS, STARTS_SIDE_BY_SIDE
from harness.engine.command import serve_command
from harness.engine.interpreted import is_interpreted
from harness.store.records import Checks

GSM8K_QUESTIONS = 1319
FLOOR_QUESTIONS = 32
# On a CPU, the interpreter and a prefill server each slow a tracer by about this factor.
SLOW_PATH_FACTOR = 5


@dataclass(frozen=True)
class Pace:
    """Holds the seconds that the parts of a launch take with the platform's default model."""

    start: float
    tracer: float
    question: float
    token: float  # Of one stream in the timings.


# A CPU's pace is that of two cores. A GPU's is an assumption for an H100, and was never measured.
# Of its tracer's seconds, about 45 are our own, as benchmarks/night.py finds.
PACES = {
    "cpu": Pace(start=7, tracer=12, question=1.5, token=0.08),
    "gpu": Pace(start=90, tracer=60, question=0.09, token=0.008),
}


def _timing_seconds(config: SweepConfig, cell: Cell, role: str) -> float:
    """Takes a CPU to have room for turns and a GPU to have none. A twin is left out."""
    pace = PACES[cell.platform]
    timing = config.timing
    one_side = pace.token * timing.output_tokens * timing.rounds * len(timing.concurrency) * timing.repeats
    if role == "baseline":
        return one_side
    if cell.platform == "cpu":
        starts = timing.starts or STARTS_SIDE_BY_SIDE
        launches = starts - 1 + max(starts - KEPT_STARTS, 0)
        return 2 * starts * one_side + launches * pace.start
    starts = timing.starts or ALTERNATING_STARTS
    return 2 * starts * one_side + (2 * starts - 1) * pace.start


def estimated_seconds(config: SweepConfig, cell: Cell, checks: Checks, role: str = "cell") -> float:
    """Estimates the time of a cell's checks, without downloads. A larger model takes longer."""
    pace = PACES[cell.platform]
    slowdown = 1.0
    if cell.platform == "cpu":  # All of its workers share the same cores.
        slowdown = (1 + cell.gpus_needed) / 2
    seconds = 0.0
    if checks.tracer:
        workload = pace.tracer * config.tracer.effort
        if cell.platform == "cpu" and (cell.prefill_side or is_interpreted(serve_command(cell))):
            workload *= SLOW_PATH_FACTOR
        seconds += slowdown * pace.start + max(slowdown * workload, 60 * config.tracer.minutes)
    if checks.evaluation:
        questions = config.limit or GSM8K_QUESTIONS
        if role == "floor":
            questions = min(questions, FLOOR_QUESTIONS)
        seconds += slowdown * (pace.start + pace.question * questions)
        if config.timing.concurrency and role != "floor":
            seconds += slowdown * _timing_seconds(config, cell, role)
    return seconds


class BudgetSpent(KeyboardInterrupt):
    """Interrupts a launch as Ctrl-C does, so that asyncio passes it on and the engine stops."""


def _interrupt(*_: object) -> None:
    raise BudgetSpent


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raises BudgetSpent in the body after `seconds`. Only the main thread can be interrupted."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    callers_handler = signal.signal(signal.SIGUSR2, _interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    try:
        timer.start()
        yield
    finally:
        try:
            timer.cancel()
            timer.join()
        finally:
            signal.signal(signal.SIGUSR2, callers_handler)
