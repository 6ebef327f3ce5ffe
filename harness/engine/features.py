"""Whether an engine can have the features that a cell asks for, whether it has them, and what they did."""

import asyncio

from harness.client.http import Client, least_counts
from harness.core.cell import AUTO, FEATURES, NIXL, OFF, ON, Activity, Cell, Speculation
from harness.core.evidence import Geometry
from harness.core.trace import Trace
from harness.engine.build import Build
from harness.engine.deployment import Deployment
from harness.engine.feature_flags import typed
from harness.tracer.conditions import ADAPTER


def _method(cell: Cell) -> str | None:
    asked = None if cell.speculation in (AUTO, OFF) else Speculation.parse(cell.speculation)
    return asked.method if asked else None


def _cpu_refusal(cell: Cell, has_v1_runner: bool) -> str | None:
    if cell.cascade_attention == ON:
        return "cascade attention needs FLASH_ATTN on a GPU"
    if _method(cell) and not has_v1_runner:
        return "this vLLM's CPU runner takes no draft tokens"
    if _method(cell) not in (None, "ngram"):
        return "the CPU platform speculates with ngram alone"
    if cell.kv_connector not in (AUTO, OFF, NIXL, "OffloadingConnector") and "." not in cell.kv_connector:
        return "of vLLM's connectors, the CPU platform runs NixlConnector and OffloadingConnector"
    return None


def feature_refusal(cell: Cell, build: Build) -> str | None:
    has_v1_runner = (build.folder / "v1/worker/gpu_model_runner.py").exists()
    if cell.runner == "v1" and not has_v1_runner:
        return f"vLLM {build.version} has no V1 runner"
    if cell.cascade_attention != AUTO and not has_v1_runner:
        return f"vLLM {build.version} has no cascade attention"
    if cell.cascade_attention == ON and cell.runner == "v2":
        return "only the V1 runner has cascade attention"
    if cell.kv_connector == "ExampleConnector":
        return "ExampleConnector fails on chunked prompts, and keeps one server's blocks for the next"
    return _cpu_refusal(cell, has_v1_runner) if cell.platform == "cpu" else None


def _is_as_asked(name: str, asked: str, used: str | None) -> bool:
    if name == "cuda_graphs" and asked == ON:
        return used not in (None, OFF)
    if name == "kv_connector":
        return used == asked.rpartition(".")[2]
    if name == "speculation" and asked != OFF and (speculation := Speculation.parse(asked)):
        method = "mtp" if speculation.method.endswith("_mtp") else speculation.method  # vLLM renames these.
        return used == f"{method}-{speculation.tokens}"
    return used == asked


def feature_mismatches(cell: Cell, geometry: Geometry | None) -> list[str]:
    """An engine that does not say is not taken at its flags' word."""
    in_use = (geometry or Geometry()).features
    problems = []
    for name in FEATURES:
        asked = getattr(cell, name)
        used = in_use[name]
        if asked != AUTO and not _is_as_asked(name, asked, used):
            instead = f"used {used}" if used else "does not say what it used"
            problems.append(f"asked for {name}={asked}, but the engine {instead}")
    return problems


def _contradicts(asked: object, used: object) -> bool:
    """Only values of one kind can. vLLM turns `8k` into a number, and a relative path into another."""
    if isinstance(asked, str) and isinstance(used, str):
        return asked.isidentifier() and used.isidentifier()
    return isinstance(asked, int | float) and isinstance(used, int | float)


def check_flags(cell: Cell, server: Deployment) -> tuple[tuple[str, ...], list[str]]:
    """The names in `cell.flags` that the worker's config confirms, and a problem for each that it contradicts."""
    asked = dict(cell.flags)
    answers = server.servers[0].call_workers("kvharness_config_values", *asked) if asked else []
    in_config = answers[0] if answers else {}
    confirmed = []
    problems = []
    for name, used in in_config.items():
        value = typed(asked[name])
        if value == used or asked[name].lower() == str(used).lower():
            confirmed.append(name)
        elif _contradicts(value, used):
            problems.append(f"asked for flags.{name}={asked[name]}, but the engine used {used}")
    return tuple(confirmed), problems


def start_counting(cell: Cell, server: Deployment) -> None:
    if cell.features or cell.workers > 1:
        server.call_workers("kvharness_activity")


def read_activity(deployment: Deployment, trace: Trace | None) -> Activity:
    """Reads vLLM's metrics, each worker's counts since `start_counting`, and the adapter's steps under a tracer."""

    async def fetch_metrics() -> dict[str, int]:
        async with Client(deployment.endpoint) as client:
            return await client.metrics()

    metrics = asyncio.run(fetch_metrics())
    counts = least_counts(deployment.servers[0].call_workers("kvharness_activity"))
    workers = []
    for server in deployment.servers:
        for rank, own_counts in enumerate(server.call_workers("kvharness_activity")):
            workers.append(Activity(**own_counts, role=server.role, rank=rank))
    return Activity(
        prefix_hit_tokens=metrics.get("cached_tokens"),
        external_hit_tokens=metrics.get("external_hit_tokens"),
        draft_tokens=metrics.get("draft_tokens"),
        accepted_tokens=metrics.get("accepted_tokens"),
        transferred_bytes=metrics.get("transferred_bytes"),
        graph_replays=counts.get("graph_replays"),
        cascade_steps=counts.get("cascade_steps"),
        failed_loads=counts.get("failed_loads"),
        cancelled_loads=counts.get("cancelled_loads"),
        adapter_steps=trace.coverage.counts.get(ADAPTER) if trace else None,
        workers=tuple(workers),
    )
