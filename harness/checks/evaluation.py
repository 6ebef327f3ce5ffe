"""Serves a cell's real model, and measures its accuracy and speed."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

from harness.checks.turns import Turns
from harness.core.cell import Cell, Result
from harness.core.evidence import Geometry
from harness.engine.command import serve_command
from harness.engine.deployment import Deployment
from harness.engine.launchers import Launchers
from harness.engine.run import run_engine
from harness.engine.server import StartFailure, Timeouts
from harness.evals.session import EvalWorkload, ShouldStop, measure


def _with_further_starts(result: Result, turns: Turns) -> Result:
    started = time.monotonic()
    try:
        result = replace(result, evidence=turns.finish(result.evidence))
    except StartFailure as failure:
        return replace(result, state="error", reason=f"when started again for its timings, {failure}")
    if result.evidence.failures:
        result = replace(result, state="error", reason=f"a timed request failed: {result.evidence.failures[0]}")
    return replace(result, seconds=result.seconds + time.monotonic() - started)


def run_evaluation(
    cell: Cell,
    workload: EvalWorkload,
    should_stop: ShouldStop,
    launchers: Launchers,
    log: Path,
    timeouts: Timeouts,
    turns: Turns | None = None,
) -> Result:
    """Asks the questions and the probes. With `turns`, a cell that has answered them all is then timed."""

    def take_measure(server: Deployment, geometry: Geometry | None) -> Result:
        evidence = asyncio.run(measure(server.endpoint, geometry, workload, should_stop))
        if turns and not (evidence.failures or evidence.stopped_early):
            evidence = replace(evidence, timings=turns.begin(server))
        if evidence.failures and not evidence.stopped_early:
            crashed = not server.responsive
            return Result("error", f"a request failed: {evidence.failures[0]}", evidence, crashes=int(crashed))
        return Result("measured", evidence=evidence)

    def on_start() -> None:
        workload.on_phase("starting the engine")

    keep = turns.keep if turns else None
    result = run_engine(cell, serve_command(cell), take_measure, launchers, log, timeouts, on_start, keep)
    if turns and result.state == "measured" and result.evidence.timings:
        return _with_further_starts(result, turns)
    return result
