"""Throughput of the integrated allocator against vLLM's, on a uniform model.

Each figure comes from a fresh engine, and the two take turns, so the interval includes the noise between starts.
Arguments are those of `kvharness sweep`, such as model=... or timing.repeats=10.
"""

import argparse
import asyncio
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

from harness.client.http import Client, Endpoint
from harness.config.baselines import families
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.core.evidence import TimedBatch
from harness.core.settings import TimingSettings
from harness.engine.build import hardware
from harness.engine.checks import mismatches
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.evals.timing import time_server
from harness.evals.words import vocabulary
from harness.verdict.disturbance import disturbance
from harness.verdict.latency import figures

ALLOCATORS = ("stock", "integrated")


async def _time(endpoint: Endpoint, settings: TimingSettings) -> tuple[TimedBatch, ...]:
    async with Client(endpoint) as client:
        return await time_server(client, await vocabulary(client), settings)


def tokens_per_s(cell: Cell, settings: TimingSettings, launchers: Launchers) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(serve_command(cell), launchers, Path(folder, "server.log"), Timeouts()) as server,
    ):
        problems = mismatches(cell, server.geometry())
        batches = asyncio.run(_time(server.endpoint, settings))
    problems += [request.error for batch in batches for request in batch.requests if request.error]
    if problems:
        raise SystemExit(problems[0])
    if cause := disturbance(batches):
        raise SystemExit(f"the timings were disturbed: {cause}")
    return figures(batches)["output_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--pairs", type=int, choices=range(2, 101), default=4, metavar="N")
    args = parser.parse_args()
    grid = expand(["timing.concurrency=[8]", *args.overrides])
    cell = families(grid)[0].baseline.cell
    print(f"{cell.model} on {hardware(cell.platform)}, {grid.config.timing}")
    log_ratios = []
    with Launchers() as launchers:
        for pair in range(args.pairs):
            order = ALLOCATORS[::-1] if pair % 2 else ALLOCATORS
            rates = {name: tokens_per_s(replace(cell, allocator=name), grid.config.timing, launchers) for name in order}
            log_ratios.append(math.log(rates["integrated"] / rates["stock"]))
            print(", ".join(f"{name} {rates[name]:.1f} tokens/s" for name in ALLOCATORS), flush=True)
    low, high = np.expm1(stats.ttest_1samp(log_ratios, 0).confidence_interval(0.95))
    print(f"integrated against stock: {np.expm1(np.mean(log_ratios)):+.1%} (95% interval {low:+.1%} to {high:+.1%})")


if __name__ == "__main__":
    main()
