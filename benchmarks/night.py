"""Rehearses the nightly preset's verify stage without a GPU, and measures the harness's own share of its time."""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from multiprocessing.synchronize import Event

import numpy as np

from benchmarks.night_server import StandInServer
from benchmarks.table import Options, Table
from harness.cases.verification import check_server
from harness.client.http import Client, Endpoint
from harness.config.grid import expand
from harness.core.cell import Cell
from harness.core.evidence import Geometry, GroupGeometry
from harness.core.trace import Trace
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import Layer, ModelLayers
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.mla import MlaLayer
from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.plugin.pool import kept_ids, wanted_blocks
from harness.tracer.limits import Effort, Limits
from harness.tracer.mirror import FULL, mirror
from harness.tracer.model.oracle import Exact, Tracer
from harness.tracer.sending import Sender
from harness.tracer.session import Session
from harness.util.errors import UsageError
from harness.verdict.tracer import judge_trace

TARGET_MINUTES = 30
POOL_BYTES = 70 * 2**30
TIE_EVERY = 10  # So two cells part ways at one token in twenty, as rounding makes engines do.
# vLLM's defaults on an H100.
MAX_REQUESTS = 1024
GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


@dataclass(frozen=True)
class Shape:
    """Describes a model of the preset, so that the rehearsal needs no hub."""

    pattern: tuple[Layer, ...]
    token_bytes: int  # In one cache group of its tracer.
    auto_block_tokens: int = 16
    groups: int = 1


OSS_LAYER = AttentionLayer(64, 8, 64, 64, sinks=True)
SHAPES = {
    "Qwen/Qwen3-235B-A22B-Instruct-2507": Shape((AttentionLayer(64, 4, 128, 128),), 8192),
    "deepseek-ai/DeepSeek-V3": Shape((MlaLayer(128, 512, 64, 128, 128),), 4608, 64),
    "openai/gpt-oss-120b": Shape((replace(OSS_LAYER, window=128), OSS_LAYER), 4096, groups=2),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": Shape(
        (*[DeltaNetLayer(16, 32, 128, 128, 4)] * 3, AttentionLayer(16, 2, 256, 256)), 4096, 544, groups=3
    ),
    "ibm-granite/granite-4.0-h-small": Shape(
        (*[Mamba2Layer(128, 64, 128, 1, 4)] * 9, AttentionLayer(32, 8, 128, 128)), 8192, 528, groups=3
    ),
}


def _logit_table(seed: int) -> np.ndarray:
    """Returns the logits that follow each token. Some have a tie, which each seed breaks in its own way."""
    table = np.random.default_rng(0).normal(size=(VOCABULARY_SIZE, BANK_SIZE))
    table[::TIE_EVERY, 1:3] = table.max()
    return table + np.random.default_rng(seed).normal(scale=1e-6, size=table.shape)


class ReplayedTracer(Tracer):
    """Computes every answer in full, and then expects the table that the server replays.

    A server that asked the oracle for each token of each answer would need days.
    """

    table = _logit_table(0)

    def exact(self, sequence: np.ndarray, positions: np.ndarray) -> Exact:
        return replace(super().exact(sequence, positions), logits=self.table[sequence[positions]])


_tracer_of = lru_cache(maxsize=1)(ReplayedTracer)  # A sweep, too, keeps a tracer from one cell to the next.


def _geometry(cell: Cell) -> Geometry:
    shape = SHAPES[cell.model]
    block_tokens = cell.block_size or shape.auto_block_tokens
    return Geometry(
        blocks=POOL_BYTES // (shape.token_bytes * block_tokens),
        chunk_tokens=cell.chunk_tokens,
        max_model_tokens=cell.max_model_len,
        max_requests=MAX_REQUESTS,
        prefix_caching=True,
        groups=(GroupGeometry("FullAttentionSpec", 4, block_tokens=block_tokens),),
        cuda_graphs="full_and_piecewise",
        graph_sizes=GRAPH_SIZES,
    )


def _serve(cell: Cell, tag: str, seed: int, socket_path: str, is_up: Event) -> None:
    geometry = _geometry(cell)
    block_tokens = [geometry.block_tokens or 0] * SHAPES[cell.model].groups
    wanted = wanted_blocks(block_tokens, cell.max_model_len or 0, MAX_REQUESTS)
    table = _logit_table(seed)

    async def serve() -> None:
        free = kept_ids(geometry.blocks or 0, wanted)
        server = StandInServer(geometry, free, tag, lambda sequence, positions: table[sequence[positions]])
        await server.start(socket_path)
        is_up.set()
        await server.run()

    asyncio.run(serve())


async def _check(cell: Cell, tracer: Tracer, socket_path: str) -> Trace:
    geometry = _geometry(cell)
    async with Client(Endpoint(f"unix:{socket_path}", "tracer")) as client:
        session = Session(Sender(client, tracer, Limits.of(geometry, tracer)), geometry, 0, Effort())
        return (await check_server(session)).trace


def _rehearse(cell: Cell, seed: int) -> Trace:
    model = ModelLayers(SHAPES[cell.model].pattern * 4, max_tokens=2**17)
    tracer = _tracer_of(mirror(model, cell.model, FULL, cell.dtype, cell.kv_cache_dtype, cell.max_model_len))
    with tempfile.TemporaryDirectory() as folder:
        socket_path = f"{folder}/socket"
        is_up = multiprocessing.Event()
        server = multiprocessing.Process(target=_serve, args=(cell, tracer.spec.tag, seed, socket_path, is_up))
        server.start()
        try:
            is_up.wait(60)
            return asyncio.run(_check(cell, tracer, socket_path))
        finally:
            server.terminate()
            server.join()


def _groups(options: Options) -> dict[tuple[str, int | None], list[Cell]]:
    """Groups the stage's cells by model and block size, which decide the workload."""
    cells = defaultdict(list)
    for entry in expand(["experiment=nightly", *options.overrides]).entries:
        model = entry.cell.model
        is_chosen = not options.names or any(name in model for name in options.names)
        if is_chosen and not entry.checks.evaluation:
            if model not in SHAPES:
                raise UsageError(f"benchmarks/night.py has no shape for {model}")
            cells[model, _geometry(entry.cell).block_tokens].append(entry.cell)
    if not cells:
        raise UsageError(f"no model of the verify stage has {' or '.join(options.names)} in its name")
    return cells


def measure(options: Options) -> Table:
    """Runs each cell. With a sample, it runs so many of each group, and the last stands for the rest."""
    table = Table("The night's verify stage", ["model", "block", "requests", "steps", "CPU seconds", "verdict"])
    total_seconds = 0.0
    total_cells = 0
    for (model, block_tokens), cells in _groups(options).items():
        seconds = []
        for seed, cell in enumerate(cells[: options.sample]):
            started = time.process_time()
            trace = _rehearse(cell, seed)
            seconds.append(time.process_time() - started)
            verdict = judge_trace(trace)
            table.rows.append([model, block_tokens, trace.requests, trace.steps, round(seconds[-1]), verdict.status])
            print(*table.rows[-1], *trace.notes, file=sys.stderr)
            if verdict.status != "pass":
                table.misses.append(f"{model}: {verdict.reason}")
        total_seconds += sum(seconds) + (len(cells) - len(seconds)) * seconds[-1]
        total_cells += len(cells)
    table.figures[f"Our own share of {total_cells} cells"] = f"{total_seconds / 60:.1f} minutes of one core"
    if total_seconds > 60 * TARGET_MINUTES:
        table.misses.append(f"our share is over {TARGET_MINUTES} minutes")
    table.notes.append(
        f"{len(table.rows)} of the cells ran the whole workload against a stand-in server with a 70 GiB pool, "
        f"batches of up to 512 and {len(GRAPH_SIZES)} graph sizes. The figure is the CPU time of the client, the "
        "oracle and the tally. The oracle computes every answer, but the server replays a table of logits, so this "
        "checks no answer. Starting vLLM and the GPU's own work are left out."
    )
    return table
