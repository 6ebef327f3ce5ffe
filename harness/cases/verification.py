"""Checks a running server against its tracer. A failure is reduced on that same server, and leaves a bundle."""

import asyncio
import os
import uuid
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from harness.cases.reduce import Reducer, Rounds, play
from harness.cases.tracer_bundle import write_tracer_bundle
from harness.core.serve_command import ServeCommand
from harness.core.trace import Trace
from harness.tracer.sending import Sender
from harness.tracer.session import Failure, Session
from harness.util.text import count
from harness.verdict.tracer import judge_trace

MIN_REDUCTION_S = 5.0
REDUCTION_SHARE = 0.3  # Of the time that the check itself took.
MAX_REDUCTION_S = 120.0


async def on_emptied_cache(sender: Sender, rounds: Rounds) -> Failure | None:
    """The pool keeps its contents, but nothing in it can be hit: by a reset where that is allowed, else by a salt."""
    if sender.client.endpoint.dev_routes:
        await sender.client.reset_prefix_cache()
    else:
        sender.salt = uuid.uuid4().hex
    return await play(sender, rounds)


async def _reduce(sender: Sender, failure: Failure, budget_s: float) -> Failure:
    loop = asyncio.get_running_loop()

    def trial(rounds: Rounds) -> Failure | None:
        return asyncio.run_coroutine_threadsafe(on_emptied_cache(sender, rounds), loop).result()

    return await asyncio.to_thread(Reducer(trial, budget_s).reduce, failure)


def failure_in_words(failure: Failure, outcome: str = "") -> str:
    request = failure.request
    others = failure.requests - 1
    company = f"with {count(others, 'other request')}" if others else "alone"
    preempted = ", preempted" if failure.rounds[-1].preempt_after else ""
    prompt = f"a prompt of {count(len(request.prompt), 'token')}"
    outcome = outcome or f"is wrong at a context of {failure.position + 1}"
    return f"{prompt}, {company}{preempted}, {outcome}"


async def verify_server(session: Session, minutes: float, command: ServeCommand | None, bundle: Path | None) -> Trace:
    with threadpool_limits(max((os.cpu_count() or 1) // 4, 1)):  # The oracle's idle threads would spin.
        trace = await session.run(minutes)
    if session.failure is None:
        return trace
    smallest = session.failure
    if not trace.failures:
        budget_s = min(max(MIN_REDUCTION_S, REDUCTION_SHARE * trace.seconds), MAX_REDUCTION_S)
        smallest = await _reduce(session.sender, smallest, budget_s)
    trace = replace(trace, smallest=failure_in_words(smallest))
    if bundle:
        finding = f"{judge_trace(trace).reason}\nSmallest case: {trace.smallest}"
        sender = session.sender
        attempts = list(dict.fromkeys([smallest.rounds, session.failure.rounds]))
        server = command or sender.client.endpoint
        write_tracer_bundle(bundle, server, sender.tracer.spec, sender.limits, attempts, finding)
    return trace
