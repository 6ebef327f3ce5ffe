"""Times a grid's cells against their baseline, in turns, so that the machine's drift cancels. For the CPU platform.

A group's engines are all up at once, and one works at a time. A second copy of the baseline shows what noise is left.
Arguments are those of `kvharness sweep`, such as experiment=hybrid or timing.repeats=10.
"""

import asyncio
import random
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.table import Options, Table
from harness.client.http import Client, Endpoint
from harness.config.baselines import BaselineGroup
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.core.evidence import TimedBatch
from harness.core.settings import TimingSettings
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.inspection import mismatches
from harness.engine.launchers import Launchers
from harness.engine.server import Timeouts
from harness.evals.timing import cache_hit_error, cached_tokens, time_batch
from harness.evals.words import vocabulary
from harness.util.errors import UsageError
from harness.verdict.speed import figures, half_interval

BASELINE = "baseline"
CONTROL = "baseline again"
MAX_CONTROL_GAP = 0.03
FIGURES = {"ttft_p50_ms": "TTFT", "output_tokens_per_s": "tokens/s"}
WARM_UP = -1
LAUNCHES = 5
ALLOCATOR_ALONE = ("backend=auto", "block_size=auto", "padding=none", "timing.concurrency=[8]", "timing.repeats=15")

Turn = Mapping[str, TimedBatch]  # The same requests on each engine, one after the other.


def labelled_cells(group: BaselineGroup) -> dict[str, Cell]:
    shared = set.intersection(*(set(member.overrides) for member in group.entries))
    cells = {BASELINE: group.baseline.cell, CONTROL: group.baseline.cell}
    for member in group.entries:
        own = [override for override in member.overrides if override not in shared]
        cells[" ".join(own) or f"allocator={member.cell.allocator}"] = member.cell
    return cells


def _shuffled(labels: Sequence[str], rng: random.Random) -> list[str]:
    return rng.sample(labels, len(labels))


async def _take_turns(endpoints: Mapping[str, Endpoint], settings: TimingSettings, rng: random.Random) -> list[Turn]:
    turns: list[Turn] = []
    async with AsyncExitStack() as stack:
        clients = {label: await stack.enter_async_context(Client(endpoint)) for label, endpoint in endpoints.items()}
        words = await vocabulary(clients[BASELINE])
        cached_before = {label: await cached_tokens(client) for label, client in clients.items()}
        for repeat in range(WARM_UP, settings.repeats):
            for concurrency in settings.concurrency:
                order = _shuffled(list(clients), rng)
                turn = {
                    label: await time_batch(clients[label], words, settings, concurrency, repeat) for label in order
                }
                if errors := [request.error for batch in turn.values() for request in batch.requests if request.error]:
                    raise SystemExit(errors[0])
                if repeat != WARM_UP:
                    turns.append(turn)
        for label, client in clients.items():
            if error := await cache_hit_error(client, cached_before[label]):
                raise SystemExit(f"{label}: {error}")
    return turns


def time_launch(cells: Mapping[str, Cell], settings: TimingSettings, launchers: Launchers, seed: int) -> list[Turn]:
    rng = random.Random(seed)
    endpoints = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        for index, label in enumerate(_shuffled(list(cells), rng)):
            log = Path(folder, f"{index}.log")
            server = servers.enter_context(serve(serve_command(cells[label]), launchers, log, Timeouts()))
            if problems := mismatches(cells[label], server.geometry()):
                raise SystemExit(f"{label}: {problems[0]}")
            endpoints[label] = server.endpoint
        return asyncio.run(_take_turns(endpoints, settings, rng))


def _values(turns: Sequence[Turn], label: str, concurrency: int, figure: str) -> np.ndarray:
    return np.array([figures([turn[label]])[figure] for turn in turns if turn[label].concurrency == concurrency])


def change(launches: Sequence[Sequence[Turn]], label: str, concurrency: int, figure: str) -> tuple[float, float]:
    """Against the baseline, with half of its 95% interval. That is over launches, which differ by chance too."""
    log_ratios = []
    for turns in launches:
        ratios = _values(turns, label, concurrency, figure) / _values(turns, BASELINE, concurrency, figure)
        log_ratios.append(np.median(np.log(ratios)))
    return float(np.expm1(np.mean(log_ratios))), float(np.expm1(half_interval(log_ratios)))


def add_changes(table: Table, model: str, launches: Sequence[Sequence[Turn]], levels: Sequence[int]) -> None:
    for label, level in product(launches[0][0], levels):
        if label == BASELINE:
            continue
        changes = {name: change(launches, label, level, figure) for figure, name in FIGURES.items()}
        shown = ", ".join(f"{name} {mean:+.1%} ± {half:.1%}" for name, (mean, half) in changes.items())
        table.rows.append([model, label, level, shown])
        if label != CONTROL:
            table.figures[f"{model}, {label}, {level} streams"] = shown
        elif any(abs(mean) > MAX_CONTROL_GAP for mean, _ in changes.values()):
            table.misses.append(f"{model}: the two baselines differ at {level} streams: {shown}")


def measure(options: Options) -> Table:
    grid = expand(["platform=cpu", *(options.overrides or ALLOCATOR_ALONE)])
    settings = grid.config.timing
    if not settings.concurrency:
        raise UsageError("timing.concurrency is empty, so there is nothing to time")
    table = Table("The cost of the integrated allocator", ["model", "engine", "streams", "against the baseline"])
    with Launchers() as launchers:
        for group in grid.groups:
            cells = labelled_cells(group)
            seeds = range(max(options.sample or LAUNCHES, 2))
            launches = [time_launch(cells, settings, launchers, seed) for seed in seeds]
            add_changes(table, Path(group.baseline.cell.model).name, launches, settings.concurrency)
    table.notes.append(
        "The engines are up together and get the same requests in turns, in shuffled order. A second stock engine "
        f"is the control. The intervals are 95% ones, over {LAUNCHES} launches."
    )
    return table
