"""Checks several seeds on one real engine."""

import asyncio

from harness.client.http import Client
from harness.config.grid import expand
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.engine.tracer_model import tracer_engine
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session


def healthy_traces(overrides, seeds, launchers, folder):
    """Returns a trace for each seed. None of them has an alarm, or lacks a required condition."""
    cell = ["platform=cpu", "backend=auto", "block_size=auto", "padding=none", *overrides]
    engine = tracer_engine(serve_command(expand(cell, verify=True).entries[0].cell))
    engine.write_model()

    async def check(endpoint, geometry, seed):
        async with Client(endpoint) as client:
            sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry), salt=f"seed-{seed}")
            return await Session(sender, geometry, seed, engine.effort.scaled(0.2)).run()

    traces = []
    with serve(engine.command, launchers, folder / "server.log", Timeouts()) as deployment:
        assert deployment.geometry().prefix_caching
        for seed in range(seeds):
            trace = asyncio.run(check(deployment.endpoint, deployment.geometry(), seed))
            print(f"seed {seed}: {trace.steps} steps, {trace.largest_error / trace.bound:.0%} of the bound")
            assert (trace.wrong_steps, trace.false_hits, trace.failures) == (0, (), ())
            assert not set(trace.coverage.required) & set(trace.coverage.missing)
            traces.append(trace)
    return traces
