"""Serves a cell's real model, and measures its accuracy and speed."""

import asyncio
from pathlib import Path

from harness.core.cell import Cell, Result
from harness.core.evidence import Geometry
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment
from harness.engine.launchers import Launchers
from harness.engine.run import run_engine
from harness.engine.server import Timeouts
from harness.evals.session import EvalWorkload, ShouldStop, measure


def run_evaluation(
    cell: Cell,
    workload: EvalWorkload,
    should_stop: ShouldStop,
    launchers: Launchers,
    log: Path,
    timeouts: Timeouts,
) -> Result:
    def take_measure(server: Deployment, geometry: Geometry | None) -> Result:
        evidence = asyncio.run(measure(server.endpoint, geometry, workload, should_stop))
        if evidence.failures and not evidence.stopped_early:
            crashed = not server.responsive
            return Result("error", f"a request failed: {evidence.failures[0]}", evidence, crashes=int(crashed))
        return Result("measured", evidence=evidence)

    def on_start() -> None:
        workload.on_phase("starting the engine")

    return run_engine(cell, serve_command(cell), take_measure, launchers, log, timeouts, on_start)
