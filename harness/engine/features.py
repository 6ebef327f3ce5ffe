"""Whether an engine can have the features that a cell asks for, whether it has them, and what they did."""

import asyncio
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from harness.client.http import Client
from harness.core.cell import AUTO, FEATURES, OFF, ON, Activity, Cell, Speculation
from harness.core.evidence import Geometry
from harness.core.trace import Trace
from harness.engine.build import Build
from harness.engine.feature_flags import typed
from harness.engine.server import Server
from harness.tracer.conditions import ADAPTER

METRICS = {
    "vllm:prefix_cache_hits_total": "prefix_hit_tokens",
    "vllm:external_prefix_cache_hits_total": "external_hit_tokens",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
}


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
    if cell.kv_connector not in (AUTO, OFF, "OffloadingConnector") and "." not in cell.kv_connector:
        return "of vLLM's connectors, the CPU platform runs OffloadingConnector alone"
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


def check_flags(cell: Cell, server: Server) -> tuple[tuple[str, ...], list[str]]:
    """The names in `cell.flags` that the worker's config confirms, and a problem for each that it contradicts."""
    asked = dict(cell.flags)
    in_config = server.call_worker("kvharness_config_values", *asked) if asked else None
    confirmed = []
    problems = []
    for name, used in (in_config or {}).items():
        value = typed(asked[name])
        if value == used or asked[name].lower() == str(used).lower():
            confirmed.append(name)
        elif _contradicts(value, used):
            problems.append(f"asked for flags.{name}={asked[name]}, but the engine used {used}")
    return tuple(confirmed), problems


def start_counting(cell: Cell, server: Server) -> None:
    if cell.features:
        server.call_worker("kvharness_activity")


def read_activity(server: Server, trace: Trace | None) -> Activity:
    """vLLM's own metrics, the worker's counts since `start_counting`, and the scheduler's steps under a tracer."""

    async def fetch_metrics() -> str:
        async with Client(server.endpoint) as client:
            return await client.fetch("/metrics") or ""

    counts = server.call_worker("kvharness_activity") or {}
    with suppress(ValueError):
        for family in text_string_to_metric_families(asyncio.run(fetch_metrics())):
            for sample in family.samples:
                if name := METRICS.get(sample.name):
                    counts[name] = counts.get(name, 0) + int(sample.value)
    return Activity(**counts, adapter_steps=trace.coverage.counts.get(ADAPTER) if trace else None)
