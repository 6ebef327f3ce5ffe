"""One cell's tracer: a fresh engine with the cell's settings, held against the oracle and stopped."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.cases.engines import Engines
from harness.cases.verification import Check, check_server, keep_failure
from harness.client.http import Client
from harness.core.cell import AUTO, Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.core.serve_command import ServeCommand, settings_of
from harness.core.settings import TRACER, TracerSettings
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment
from harness.engine.kernels_run import with_kernels
from harness.engine.launchers import Launchers
from harness.engine.run import run_engine
from harness.engine.server import Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.kinds.base import CannotMirror
from harness.store.run import CellFolder
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError


def _with_features_kept(cell: Cell, tracer_command: ServeCommand) -> Cell:
    """Without the features that the tracer's command has dropped or changed, such as a draft model."""
    own = settings_of(serve_command(cell))
    of_tracer = settings_of(tracer_command)

    def is_kept(name: str) -> bool:
        flag = "--" + name.partition(".")[0]
        return own.get(flag) == of_tracer.get(flag)

    flags = tuple((name, value) for name, value in cell.flags if is_kept(name))
    return replace(cell, flags=flags, speculation=cell.speculation if is_kept("speculative-config") else AUTO)


def run_tracer(
    cell: Cell,
    settings: TracerSettings,
    launchers: Launchers,
    folder: CellFolder,
    timeouts: Timeouts,
    on_phase: Callable[[str], None],
) -> Result:
    try:
        engine = tracer_engine(serve_command(cell), settings.layers)
    except CannotMirror as reason:
        return Result("unsupported", f"no tracer mirrors this model: {reason}")
    except UsageError as error:
        return Result("error", f"the model's config.json could not be read: {error}")
    expected = _with_features_kept(cell, engine.command)
    lost = [f"{name}={value}" for name, value in cell.features.items() if name not in expected.features]
    if lost and cell.dataset == TRACER:
        return Result("unsupported", f"the tracer cannot run with {', '.join(lost)}; a sweep tests the real model")
    engine.write_model()

    checks: list[Check] = []

    async def check(server: Deployment, geometry: Geometry) -> Check:
        async with Client(server.endpoint) as client:
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry, settings.preempt))
            session = Session(sender, geometry, settings.seed, engine.effort.scaled(settings.effort))
            return await check_server(session, geometry, settings.minutes)

    def measure(server: Deployment, geometry: Geometry | None) -> Result:
        on_phase("checking the tracer")
        checks.append(asyncio.run(check(server, geometry or Geometry())))
        trace = replace(checks[0].trace, notes=engine.notes, effort=settings.effort, preempt=settings.preempt)
        trace = replace(trace, not_mirrored=tuple(lost))
        trace = with_kernels(trace, server, engine.command, engine.limits(geometry or Geometry()))
        if not trace.failures:
            return Result("measured", evidence=Evidence(geometry), trace=trace)
        crashes = int(not server.responsive)
        return Result(
            "error", f"a request failed: {trace.failures[0]}", Evidence(geometry), crashes=crashes, trace=trace
        )

    on_start = partial(on_phase, "starting the tracer's engine")
    expected = replace(expected, dtype=engine.spec.dtype, window=engine.spec.window)
    result = run_engine(expected, engine.command, measure, launchers, folder.log, timeouts, on_start)
    if result.trace is None or checks[0].first is None:
        return result
    on_phase("reducing the failure")
    engines = Engines(launchers, folder.replay, timeouts)
    trace = keep_failure(replace(checks[0], trace=result.trace), folder.replay, (engine, engines))
    return replace(result, trace=trace)
