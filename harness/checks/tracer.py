"""Checks one cell with its tracer: it builds the model, has the engine serve it, and reduces a failure."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from harness.cases.verification import RUNNING_SERVER_S, Check, Engines, check_server, keep_failure
from harness.client.http import Client
from harness.core.cell import AUTO, Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.core.known_failure import KnownFailure
from harness.core.serve_command import settings_of
from harness.core.settings import TracerSettings
from harness.core.trace import Trace
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment
from harness.engine.kernels_run import with_kernels
from harness.engine.launchers import Launchers
from harness.engine.run import run_engine
from harness.engine.server import Timeouts
from harness.engine.tracer_model import TracerEngine, tracer_engine
from harness.kinds.base import CannotMirror
from harness.store.run import CellFolder
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError


def _as_served(cell: Cell, engine: TracerEngine) -> Cell:
    """Returns the cell without the features that the tracer's command has dropped or changed."""
    own = settings_of(serve_command(cell))
    of_tracer = settings_of(engine.command)

    def is_kept(name: str) -> bool:
        flag = "--" + name.partition(".")[0]
        return own.get(flag) == of_tracer.get(flag)

    if not engine.spec.draft and not is_kept("speculative-config"):
        cell = replace(cell, speculation=AUTO)
    flags = tuple((name, value) for name, value in cell.flags if is_kept(name))
    return replace(cell, flags=flags, dtype=engine.spec.dtype, window=engine.spec.window)


def run_tracer(
    cell: Cell,
    settings: TracerSettings,
    launchers: Launchers,
    folder: CellFolder,
    timeouts: Timeouts,
    on_phase: Callable[[str], None],
    reduce: bool = True,
    excused: Sequence[KnownFailure] = (),
    max_requests: float = float("inf"),
) -> Result:
    """Checks the cell. A failure that is `excused` neither ends the check nor is reduced."""
    try:
        engine = tracer_engine(serve_command(cell), settings.layers)
    except CannotMirror as reason:
        return Result("unsupported", f"no tracer mirrors this model: {reason}")
    except UsageError as error:
        return Result("error", f"the model's config.json could not be read: {error}")
    engine.write_model()
    served = _as_served(cell, engine)
    lost = [f"{name}={value}" for name, value in cell.features.items() if name not in served.features]
    check: Check | None = None

    def is_excused(trace: Trace) -> bool:
        return any(known.explains(Result("measured", trace=trace)) for known in excused)

    async def run_session(deployment: Deployment, geometry: Geometry) -> Check:
        async with Client(deployment.endpoint) as client:
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry, settings.preempt))
            session = Session(sender, geometry, settings.seed, engine.effort.scaled(settings.effort))
            session.max_requests = max_requests
            if excused:
                session.is_excused = is_excused
            return await check_server(session, settings.minutes, RUNNING_SERVER_S * reduce, settings.full_map)

    def measure(deployment: Deployment, geometry: Geometry | None) -> Result:
        nonlocal check
        on_phase("checking the tracer")
        with launchers.lines.checked_steps():
            check = asyncio.run(run_session(deployment, geometry or Geometry()))
        trace = replace(
            check.trace,
            notes=engine.notes + check.trace.notes,
            not_mirrored=(*check.trace.not_mirrored, *lost),
            effort=settings.effort,
            preempt=settings.preempt,
            layers=settings.layers,
        )
        trace = with_kernels(trace, deployment, engine.command, check.player.limits)
        if trace.failures:
            reason = f"a request failed: {trace.failures[0]}"
            return Result("error", reason, Evidence(geometry), crashes=int(not deployment.responsive), trace=trace)
        return Result("measured", evidence=Evidence(geometry), trace=trace)

    on_start = partial(on_phase, "starting the tracer's engine")
    result = run_engine(served, engine.command, measure, launchers, folder.log, timeouts, on_start)
    if result.trace is None or check is None or check.first is None or not reduce:
        return result
    if is_excused(result.trace):
        return result
    on_phase("reducing the failure")
    engines = Engines(launchers, folder.replay, timeouts)
    trace = keep_failure(replace(check, trace=result.trace), folder.replay, (engine, engines))
    return replace(result, trace=trace)
