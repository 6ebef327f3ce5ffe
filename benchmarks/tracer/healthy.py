"""Runs healthy engines at full size, with many seeds each. Every run has to pass."""

import asyncio
import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.lanes import in_lanes, lanes_for
from benchmarks.table import Options, Table
from benchmarks.tracer.cells import ONE_CELL, Outcome
from benchmarks.tracer.injected.base import MODELS
from harness.client.http import Client, Endpoint
from harness.config.grid import expand
from harness.core.evidence import Geometry
from harness.core.trace import Trace
from harness.engine.build import PACKAGE
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.engine.stamps import code_stamp
from harness.engine.tracer_model import TracerEngine, tracer_engine
from harness.tracer.model.oracle import tracer_of
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.files import digest, write_atomic
from harness.verdict.tracer import judge_trace

# Each cell with its number of seeds. A model's name is that of a folder in MODELS.
CELLS = {
    "": 14,
    "model=mamba-2 block_size=auto prefix_caching=on": 24,
    "model=mha-32 async_scheduling=on window=64 window_layers=alternate": 8,
    "model=two-heads backend=paged block_size=128 dtype=float16": 10,
    "model=two-heads block_size=48 padding=align dtype=float32 lora=on prefix_caching=off": 5,
    "model=mha-32 backend=paged padding=align allocator=stock flags.scheduling-policy=priority": 7,
    "model=two-heads kv_connector=OffloadingConnector": 7,
    "model=mamba-2 block_size=auto prefix_caching=off block_policy=aggregate async_scheduling=on": 22,
    "model=two-heads speculation=ngram": 2,
    "backend=TRITON_ATTN runner=v2 cuda_graphs=on async_scheduling=on": 1,
}

Runs = tuple[str, range]  # A cell and its seeds.


async def _check(engine: TracerEngine, endpoint: Endpoint, geometry: Geometry, seed: int) -> Trace:
    async with Client(endpoint) as client:
        sender = Sender(client, tracer_of(engine.spec), engine.limits(geometry))
        return await Session(sender, geometry, seed, engine.effort).run()


def _outcome_of(trace: Trace) -> Outcome:
    verdict = judge_trace(trace)
    margin = trace.largest_error / trace.bound
    return Outcome(verdict.status, verdict.reason, margin, steps=trace.steps, seconds=trace.seconds)


def run_cell(options: Options, runs: Runs, launchers: Launchers) -> list[Outcome]:
    """Checks the seeds on one server. Outcomes are kept until the code changes, so a part can resume."""
    cell, seeds = runs
    lines = [word.replace("model=", f"model={MODELS}/") for word in cell.split()]
    lines = [*ONE_CELL, *lines, *options.overrides]
    name = digest([lines, code_stamp(PACKAGE)])[:8]
    kept: dict[int, Path] = {seed: options.folder / f"{name}-{seed}.json" for seed in seeds}
    if missing := [seed for seed in seeds if not kept[seed].exists()]:
        engine = tracer_engine(serve_command(expand(lines, verify=True).entries[0].cell))
        engine.write_model()
        with serve(engine.command, launchers, options.folder / f"{name}.log", Timeouts()) as deployment:
            geometry = deployment.geometry() or Geometry()
            for seed in missing:
                with threadpool_limits(1):
                    outcome = _outcome_of(asyncio.run(_check(engine, deployment.endpoint, geometry, seed)))
                write_atomic(kept[seed], json.dumps(asdict(outcome)))
                print(f"{cell}, seed {seed}: {outcome.status}, {outcome.seconds:.0f} s", file=sys.stderr)
    return [Outcome(**json.loads(path.read_text())) for path in kept.values()]


def _planned(sample: int | None) -> list[Runs]:
    """Gives each run a seed of its own. A sample has so many seeds of each cell."""
    planned = []
    first = 1000
    for cell, count in CELLS.items():
        planned.append((cell, range(first, first + count)[:sample]))
        first += count
    return planned


def measure(options: Options) -> Table:
    header = ["cell", "runs", "passes", "alarms", "steps checked", "largest error, of the bound", "seconds a run"]
    table = Table("Healthy runs", header)
    options.folder.mkdir(parents=True, exist_ok=True)
    planned = _planned(options.sample)
    lanes = lanes_for([*ONE_CELL, *options.overrides], options.lanes)
    everything = []
    for (cell, seeds), outcomes in zip(planned, in_lanes(partial(run_cell, options), planned, lanes), strict=True):
        everything += outcomes
        statuses = [outcome.status for outcome in outcomes]
        steps = sum(outcome.steps for outcome in outcomes)
        largest = max(outcome.margin for outcome in outcomes)
        seconds = sum(outcome.seconds for outcome in outcomes) / len(outcomes)
        counts = [len(outcomes), statuses.count("pass"), statuses.count("regression")]
        table.rows.append([cell or "default", *counts, f"{steps:,}", f"{largest:.1%}", f"{seconds:.0f}"])
        for seed, outcome in zip(seeds, outcomes, strict=True):
            if outcome.status != "pass":
                table.misses.append(f"`{cell} tracer.seed={seed}`: {outcome.status}: {outcome.reason}")

    alarms = sum(outcome.status == "regression" for outcome in everything)
    table.figures["The tracer's false alarms"] = f"{alarms} in {len(everything)} healthy runs"
    table.figures["The largest error"] = f"{max(outcome.margin for outcome in everything):.0%} of the bound"
    table.figures["A default `sdpa` cell, once its server is up"] = f"{table.rows[0][-1]} s"
    table.notes.append(
        f"Each run is the whole default workload with a seed of its own. The runs share the servers of {len(CELLS)} "
        "cells, which span both CPU kernels, both allocators, three dtypes, Mamba-2 hybrids, a window, adapters, "
        "offloading, n-gram drafts, and interpreted Triton kernels under graphs. Most have a narrower model than the "
        "default one. The workload avoids bugs of vLLM 0.30 that it met while it was written: see docs/workload.md."
    )
    return table
