"""Runs a tracer's check, and turns its failure into a small case with a replay."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from harness.cases.case import Case, on_each_server, write_bundle
from harness.cases.failure import Failure, Symptom, failure_in_words, requests_in_flight
from harness.cases.reduce import Reducer, smallest_on_a_fresh_engine
from harness.cases.tracer_player import FailureRecorder, TracerPlayer
from harness.cases.trials import Budget, NoEngine, TrialRunner, plays_of
from harness.client.http import Endpoint
from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand
from harness.core.trace import Trace
from harness.engine import logs
from harness.engine.deployment import prefill_log, serve
from harness.engine.launchers import Launchers
from harness.engine.server import StartFailure, Timeouts
from harness.engine.tracer_model import TracerEngine
from harness.tracer.model.oracle import tracer_of
from harness.tracer.session import Session
from harness.verdict.tracer import judge_trace

# A check reduces for this long on its own server, and then within these limits on restarted engines.
RUNNING_SERVER_S = 20
RESTARTS_S = 120
MAX_RESTARTS = 8


@dataclass
class Engines:
    """Starts one engine at a time. Each gets a new log in the `logs/` of the bundle's folder."""

    launchers: Launchers
    bundle: Path
    timeouts: Timeouts = field(default_factory=Timeouts)
    say: Callable[[str], None] = lambda _: None
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # Variables that no command may show.
    logs: list[Path] = field(default_factory=list)
    last_failure: str = ""

    def next_log(self) -> Path:
        number = len(self.logs) + 1
        while (log := self.bundle / "logs" / f"{number:03}.log").exists() or log in self.logs:
            number += 1
        self.logs.append(log)
        return log

    def last_cause(self) -> str:
        """Returns the error that the last engine's log ends with."""
        log = self.logs[-1]
        text = logs.read_log(prefill_log(log)) + logs.read_log(log)
        return logs.refusal(text) or logs.cause(text) or f"see {log}"

    @contextmanager
    def start(self, command: ServeCommand) -> Iterator[tuple[Endpoint, Geometry]]:
        log = self.next_log()
        self.last_failure = ""
        self.say(f"  starting an engine (logs/{log.name})")
        command = on_each_server(command, lambda each: replace(each, env=each.env | self.secrets))
        try:
            with serve(command, self.launchers, log, self.timeouts) as deployment:
                yield deployment.endpoint, deployment.geometry() or Geometry()
        except StartFailure as failure:
            self.last_failure = f"{failure}: {self.last_cause()}"
            raise NoEngine(self.last_failure) from failure

    @contextmanager
    def start_tracer(self, engine: TracerEngine, preempt: bool | None = None) -> Iterator[TracerPlayer]:
        engine.write_model()
        with self.start(engine.command) as (endpoint, geometry):
            yield TracerPlayer(endpoint, geometry, tracer_of(engine.spec), engine.limits(geometry, preempt))


@dataclass(frozen=True)
class Check:
    """Holds what a check found: its `first` failure, and the `guess` that it was reduced to on the same server."""

    trace: Trace
    player: TracerPlayer
    first: Failure | None = None
    guess: Failure | None = None  # None if the server did not survive.
    wrong_widths: frozenset[int] = frozenset()


async def check_server(
    session: Session, minutes: float = 0, reduce_s: float = RUNNING_SERVER_S, full_map: bool = False
) -> Check:
    """Runs the session. If it fails and the server lives, the failure is reduced there, which takes no restart."""
    recorder = FailureRecorder(session)
    with threadpool_limits(max((os.cpu_count() or 1) // 4, 1)):  # The oracle's idle threads would spin.
        trace = await session.run(minutes, full_map)
    outcome = await recorder.outcome()
    if crash := outcome.failures.get(Symptom.CRASH):
        trace = replace(trace, in_flight=requests_in_flight(crash))

    sender = session.sender
    player = TracerPlayer(sender.client.endpoint, session.geometry, sender.tracer, sender.limits)
    first = outcome.first_failure
    guess = None
    if first and reduce_s and not outcome.failed_request and not session.has_an_excuse():
        budget = Budget(reduce_s)
        runner = TrialRunner(None, first.symptom, budget, running=player)
        guess = await asyncio.to_thread(Reducer(runner.on_any_engine, budget).reduce, first)
    return Check(trace, player, first, guess, frozenset(recorder.wrong_widths))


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
            budget = Budget(RESTARTS_S, MAX_RESTARTS - 1)
            smallest = smallest_on_a_fresh_engine(lambda _: engines.start_tracer(engine), first, check.guess, budget)
    finally:  # An interrupt leaves the replay too.
        trace = replace(check.trace, smallest=failure_in_words(smallest))
        if smallest.symptom is Symptom.WRONG:
            phase = "decode" if smallest.in_one_token_chunk else smallest.phase
            trace = replace(trace, smallest_step=(phase, smallest.context))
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
