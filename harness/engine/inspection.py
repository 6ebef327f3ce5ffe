"""Checks that every worker of a running deployment has what its cell asked for, and reads what its features did."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.client.http import Client, least_counts
from harness.core.cell import AUTO, FEATURES, OFF, ON, Activity, Cell, Extension, Speculation
from harness.core.evidence import Geometry
from harness.engine.command import backend_name, needs_plugin, typed
from harness.engine.deployment import Deployment
from harness.engine.server import Server
from harness.plugin.settings import CPU_BACKENDS


def mismatches(cell: Cell, geometry: Geometry | None) -> list[str]:
    """Lists the settings that a worker overrode. With several workers, each problem names its rank."""
    if geometry is None:
        problems = feature_mismatches(cell, None)
        if needs_plugin(cell):
            problems.insert(0, "the worker did not answer the geometry probe")
        return problems
    problems = []
    for worker in geometry.workers:
        asked = cell
        if worker.role == "prefill" and cell.prefill:
            # The sides share the model, whose dtype and window a tracer may have changed.
            asked = replace(cell.prefill, dtype=cell.dtype, window=cell.window)
        where = ""
        if geometry.peers:
            where = f" ({worker.role} rank {worker.rank})"
        for problem in _cache_mismatches(asked, worker) + feature_mismatches(asked, worker):
            problems.append(problem + where)
    return problems


def _cache_mismatches(cell: Cell, worker: Geometry) -> list[str]:
    """Compares the cache's settings. What an unknown vLLM version does not report is not held against it."""
    paging = [group for group in worker.groups if group.kind != "MambaSpec"]
    backend = backend_name(cell)
    if backend.startswith("vllm."):  # The probe reports vLLM's own backends by name.
        backend = AUTO
    for name, path in CPU_BACKENDS.items():
        if backend == path:
            backend = name
    block_size = cell.block_size
    if cell.block_policy in ("aggregate", "least-waste") and len(paging) < len(worker.groups):
        block_size = None  # On a hybrid model these policies choose among its multiples.
    kv_cache_dtypes = [worker.kv_cache_dtype]
    if worker.kv_cache_dtype == "fp8_ds_mla":  # FlashMLA's sparse backends have no other fp8, and take it for this.
        kv_cache_dtypes.append("fp8")
    settings: list[tuple[str, object, Sequence[object]]] = [
        ("dtype", cell.dtype, [worker.dtype]),
        ("kv_cache_dtype", cell.kv_cache_dtype, kv_cache_dtypes),
        ("tp", cell.tp, [worker.tp]),
        ("pp", cell.pp, [worker.pp]),
        ("dcp", cell.dcp, [worker.dcp]),
        ("layout", cell.layout, [worker.layout]),
        ("padding", cell.padding, [worker.padding]),
        ("block_policy", cell.block_policy, [worker.block_policy]),
        ("allocator", cell.allocator if cell.allocator == "integrated" else "stock", [worker.allocator]),
        ("backend", backend, [group.backend for group in paging]),
        ("block_size", block_size, [group.block_tokens for group in paging]),
    ]
    if worker.window_tokens or cell.pp == 1:  # A pipeline stage may hold no layer with a window.
        settings.append(("window", cell.window, [worker.window_tokens or 0]))
    problems = []
    for name, asked, used in settings:
        is_reported = any(value is not None for value in used)
        if asked not in (AUTO, None) and is_reported and asked not in used:
            problems.append(f"asked for {name}={asked}, but the engine used {used[0]}")
    return problems


def feature_mismatches(cell: Cell, worker: Geometry | None) -> list[str]:
    """Compares the features. An engine that does not report one is not taken at its flags' word."""
    in_use = (worker or Geometry()).features
    problems = []
    for name in FEATURES:
        asked = getattr(cell, name)
        used = in_use[name]
        if asked != AUTO and not _is_as_asked(name, asked, used):
            instead = f"used {used}" if used else "does not say what it used"
            problems.append(f"asked for {name}={asked}, but the engine {instead}")
    return problems


def _is_as_asked(name: str, asked: str, used: str | None) -> bool:
    if name == "cuda_graphs" and asked == ON:
        return used not in (None, OFF)
    if name == "kv_connector":
        return used == asked.rpartition(".")[2]
    if name == "speculation" and asked != OFF and (speculation := Speculation.parse(asked)):
        method = "mtp" if speculation.method.endswith("_mtp") else speculation.method  # vLLM renames these.
        return used == f"{method}-{speculation.tokens}"
    return used == asked


def _contradicts(asked: object, used: object) -> bool:
    """Compares only values of one kind, since vLLM turns `8k` into a number and a relative path into another."""
    if isinstance(asked, str) and isinstance(used, str):
        return asked.isidentifier() and used.isidentifier()
    return isinstance(asked, int | float) and isinstance(used, int | float)


def check_flags(cell: Cell, deployment: Deployment) -> tuple[tuple[str, ...], list[str]]:
    """Returns the names in `cell.flags` that the engine's config confirms, and a problem for each it contradicts."""
    asked = dict(cell.flags)
    if not asked:
        return (), []
    answers = deployment.servers[0].call_workers("kvharness_config_values", *asked) or [{}]
    confirmed = []
    problems = []
    for name, used in answers[0].items():
        value = typed(asked[name])
        if value == used or asked[name].lower() == str(used).lower():
            confirmed.append(name)
        elif _contradicts(value, used):
            problems.append(f"asked for flags.{name}={asked[name]}, but the engine used {used}")
    return tuple(confirmed), problems


def missing_proofs(cell: Cell, deployment: Deployment) -> list[str]:
    """Lists the proofs that fail, of each allocator or backend that is described in YAML."""
    problems = []
    for server in deployment.servers:
        asked = cell
        if server.role == "prefill" and cell.prefill:
            asked = cell.prefill
        for extension in asked.extensions:
            for why in _unproven(extension, server):
                problems.append(f"{extension.name} is not shown to be active: {why}")
    return problems


def _unproven(extension: Extension, server: Server) -> Iterator[str]:
    def failing_in_workers(method: str, claims: Sequence[str]) -> Sequence[str]:
        if not claims:
            return ()
        answers = server.call_workers(method, *claims) or [claims]
        return sorted(set().union(*answers))

    log_text = server.log.read_text(errors="replace")
    for pattern in extension.proof_log:
        if not re.search(pattern, log_text):
            yield f"no log line matches '{pattern}'"
    for module in failing_in_workers("kvharness_missing_modules", extension.proof_modules):
        yield f"the worker has not imported {module}"
    for pattern in extension.proof_absent:
        if match := re.search(pattern, log_text):
            yield f"the log says '{match[0]}'"
    for claim in failing_in_workers("kvharness_false_claims", extension.proof_worker):
        yield f"{claim} does not hold in the worker"


def kernels_that_ran(deployment: Deployment, kind: str) -> tuple[str, ...]:
    """Names the `interpreted` kernels or the `stand_ins` that any worker of the CPU platform has run."""
    names: set[str] = set()
    for kernels in deployment.call_workers("kvharness_kernels"):
        names.update(kernels[kind])
    return tuple(sorted(names))


class ActivityMeter:
    """Counts what a deployment's features do from the meter's creation on."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        deployment.call_workers("kvharness_activity")
        self.metrics_before = asyncio.run(self._metrics())

    async def _metrics(self) -> dict[str, int]:
        async with Client(self.deployment.endpoint) as client:
            return await client.metrics()

    def read(self) -> Activity:
        metrics = asyncio.run(self._metrics())
        for name in metrics:
            metrics[name] -= self.metrics_before.get(name, 0)
        workers = []
        answering = []
        for server in self.deployment.servers:
            for rank, counts in enumerate(server.call_workers("kvharness_activity")):
                workers.append(Activity(**counts, role=server.role, rank=rank))
                if server.role != "prefill":
                    answering.append(counts)
        least: dict[str, Any] = least_counts(answering)
        return replace(
            Activity(**least),
            prefix_hit_tokens=metrics.get("cached_tokens"),
            external_hit_tokens=metrics.get("external_hit_tokens"),
            draft_tokens=metrics.get("draft_tokens"),
            accepted_tokens=metrics.get("accepted_tokens"),
            transferred_bytes=metrics.get("transferred_bytes"),
            workers=tuple(workers),
        )
