"""Runs a tracer's check, and turns its failure into a small case with a replay."""

import asyncio
import os
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from harness.cases.case import Case, write_bundle
from harness.cases.engines import Engines
from harness.cases.failure import Failure, Symptom, failure_in_words, requests_in_flight
from harness.cases.reduce import LONG_HISTORY_ROUNDS, Reducer, guess_with_restarts
from harness.cases.tracer_player import FailureRecorder, TracerPlayer
from harness.cases.trials import Budget, Start, TrialRunner, plays_of
from harness.client.http import Endpoint
from harness.core.serve_command import ServeCommand
from harness.core.trace import Trace
from harness.engine.tracer_model import TracerEngine
from harness.tracer.session import Session
from harness.verdict.tracer import judge_trace

# A check reduces for this long on its own server, and then within these limits on restarted engines.
RUNNING_SERVER_S = 20
RESTARTS_S = 120
MAX_RESTARTS = 8


@dataclass(frozen=True)
class Check:
    """Holds what a check found: its `first` failure, and the `guess` that it was reduced to on the same server."""

    trace: Trace
    player: TracerPlayer
    first: Failure | None = None
    guess: Failure | None = None  # None if the server did not survive.
    wrong_widths: frozenset[int] = frozenset()


async def check_server(session: Session, minutes: float = 0, reduce_s: float = RUNNING_SERVER_S) -> Check:
    """Runs the session. If it fails and the server lives, the failure is reduced there, which takes no restart."""
    recorder = FailureRecorder(session)
    with threadpool_limits(max((os.cpu_count() or 1) // 4, 1)):  # The oracle's idle threads would spin.
        trace = await session.run(minutes)
    outcome = await recorder.outcome()
    if crash := outcome.failures.get(Symptom.CRASH):
        trace = replace(trace, in_flight=requests_in_flight(crash))

    sender = session.sender
    player = TracerPlayer(sender.client.endpoint, session.geometry, sender.tracer, sender.limits)
    first = outcome.first_failure
    guess = None
    if first and reduce_s and not outcome.failed_request:
        budget = Budget(reduce_s)
        runner = TrialRunner(None, first.symptom, budget, running=player)
        guess = await asyncio.to_thread(Reducer(runner.on_any_engine, budget).reduce, first)
    return Check(trace, player, first, guess, frozenset(recorder.wrong_widths))


def smallest_on_a_fresh_engine(start: Start, first: Failure, guess: Failure | None) -> Failure:
    """Returns the smallest failure that a fresh engine has shown. At worst, that is `first`."""
    budget = Budget(RESTARTS_S, MAX_RESTARTS - 1)
    guess = guess or guess_with_restarts(start, first, budget)
    last_start = Budget(starts=1)  # It is kept back, since a guess is worth nothing until it is confirmed.
    runner = TrialRunner(start, first.symptom, last_start)
    confirmed = Reducer(runner.on_fresh_engines, last_start).confirm(guess)
    if confirmed and len(confirmed.rounds) <= LONG_HISTORY_ROUNDS:
        return confirmed
    reducer = Reducer(TrialRunner(start, first.symptom, budget).on_fresh_engines, budget)
    return reducer.on_filled_pool(confirmed or first) or confirmed or reducer.isolate(first)


def keep_failure(check: Check, folder: Path, restart: tuple[TracerEngine, Engines] | None = None) -> Trace:
    """Writes the replay of the check's failure, and returns its trace with the smallest case.

    With `restart`, the check's own engine must have stopped. Without it, the server is someone else's.
    """
    first = check.first
    if first is None:
        return check.trace
    server: ServeCommand | Endpoint = check.player.endpoint
    smallest = check.guess or first
    try:
        if restart:
            engine, engines = restart
            server = engine.command
            smallest = first
            smallest = smallest_on_a_fresh_engine(lambda _: engines.start_tracer(engine), first, check.guess)
    finally:  # An interrupt leaves the replay too.
        trace = replace(check.trace, smallest=failure_in_words(smallest))
        if smallest.symptom is Symptom.WRONG:
            trace = replace(trace, smallest_step=(smallest.phase, smallest.context))
        attempts = [smallest.rounds] * plays_of(smallest.rounds)
        if first.rounds not in attempts:
            attempts.append(first.rounds)
        case = Case(server, tuple(attempts), check.player.tracer.spec, first.symptom, check.player.limits)
        write_bundle(folder, case, _finding(trace))
    return trace


def _finding(trace: Trace) -> str:
    lines = [judge_trace(trace).reason]
    if trace.in_flight:
        lines.append(f"In flight at the crash: {'; '.join(trace.in_flight)}")
    lines.append(f"Smallest case: {trace.smallest}")
    return "\n".join(lines)
