"""Whether a cell can run here at all, and whether it got what it asked for."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from harness.core.cell import AUTO, NONE, Cell, Extension
from harness.core.evidence import Geometry
from harness.engine.build import Build, gpus
from harness.engine.command import backend_name, needs_plugin
from harness.engine.interpreted import too_slow_for_questions
from harness.plugin.settings import CPU_BACKENDS, INTERPRETED_BACKENDS, SUPPORTED_VLLM, TRY_ANY_VLLM

if TYPE_CHECKING:  # A dry run does not wait for the HTTP client's imports.
    from harness.engine.deployment import Deployment


def version_refusal(cell: Cell, build: Build) -> str | None:
    if build.supported or not needs_plugin(cell) or cell.env.get(TRY_ANY_VLLM) == "1":
        return None
    supports = f"supports vLLM {' and '.join(SUPPORTED_VLLM)}, not {build.version}"
    anyway = f"To try it anyway, set engine.env.{TRY_ANY_VLLM}=1"
    if cell.platform == "cpu":
        return f"the CPU platform {supports}; that version runs on a GPU with allocator=stock. {anyway}"
    changes = {
        "allocator=stock": cell.allocator == "integrated",
        "padding=none": cell.padding != NONE,
        "block_policy=stock": cell.block_policy != "stock",
        "fault=none": cell.faulty,
    }
    way_out = " ".join(change for change, needed in changes.items() if needed)
    return f"the plugin {supports}; with {way_out} this cell runs without it. {anyway}"


def missing_package(cell: Cell, build: Build) -> str | None:
    for extension in cell.extensions:
        for package in extension.packages:
            if package not in build.packages:
                return f"{extension.name} needs the package {package} in the engine's Python"
    return None


def machine_lack(cell: Cell, build: Build) -> str | None:
    """What this machine would need for the cell. It says nothing about the engine."""
    if cell.platform != "cpu" and len(gpus()) < cell.tp:
        return f"it needs {cell.tp} GPU(s), and this machine has {len(gpus())}"
    for extension in cell.extensions:
        if cell.platform == "cpu" and extension.needs_cuda:
            return f"{extension.name} needs CUDA"
    return missing_package(cell, build)


def refusal_before_launch(cell: Cell, build: Build) -> str | None:
    on_cpu = cell.platform == "cpu"
    backend = backend_name(cell)
    if lack := machine_lack(cell, build):
        return lack
    if on_cpu and backend not in (AUTO, *CPU_BACKENDS, *INTERPRETED_BACKENDS) and "." not in backend:
        others = f"{' and '.join(CPU_BACKENDS)}, and for `verify` also {', '.join(INTERPRETED_BACKENDS)}"
        return f"backend {backend} needs a GPU; on a CPU there are {others}"
    if reason := too_slow_for_questions(cell):
        return reason
    if not on_cpu and backend in CPU_BACKENDS:
        return f"backend {backend} runs on platform=cpu only"
    return version_refusal(cell, build)


def mismatches(cell: Cell, geometry: Geometry | None) -> list[str]:
    """Settings that the engine overrode. What an unknown vLLM version does not report cannot be held against it."""
    if geometry is None:
        return ["the worker did not answer the geometry probe"] if needs_plugin(cell) else []
    paging = [group for group in geometry.groups if group.kind != "MambaSpec"]
    backend = backend_name(cell)
    if backend.startswith("vllm."):  # The probe reports vLLM's own backends by name.
        backend = AUTO
    backend = {path: name for name, path in CPU_BACKENDS.items()}.get(backend, backend)
    # On a hybrid model these policies choose among the multiples of block_size.
    planned = cell.block_policy in ("aggregate", "least-waste") and len(paging) < len(geometry.groups)
    settings: list[tuple[str, object, Sequence[object]]] = [
        ("dtype", cell.dtype, [geometry.dtype]),
        ("kv_cache_dtype", cell.kv_cache_dtype, [geometry.kv_cache_dtype]),
        ("tp", cell.tp, [geometry.tp]),
        ("layout", cell.layout, [geometry.layout]),
        ("padding", cell.padding, [geometry.padding]),
        ("block_policy", cell.block_policy, [geometry.block_policy]),
        ("allocator", cell.allocator if cell.allocator == "integrated" else "stock", [geometry.allocator]),
        ("backend", backend, [group.backend for group in paging]),
        ("block_size", None if planned else cell.block_size, [group.block_tokens for group in paging]),
        ("window", cell.window, [geometry.window_tokens or 0]),
    ]
    return [
        f"asked for {name}={asked}, but the engine used {used[0]}"
        for name, asked, used in settings
        if asked not in (AUTO, None) and any(value is not None for value in used) and asked not in used
    ]


def _unproven(extension: Extension, server: "Deployment", log_text: str) -> Iterator[str]:
    def failing_in_worker(method: str, claims: Sequence[str]) -> Sequence[str]:
        """Returns the claims that fail in any worker, or all of them if none answers."""
        if not claims:
            return ()
        answers = server.call_workers(method, *claims)
        return [claim for claim in claims if not answers or any(claim in failing for failing in answers)]

    for pattern in extension.proof_log:
        if not re.search(pattern, log_text):
            yield f"no log line matches '{pattern}'"
    for module in failing_in_worker("kvharness_missing_modules", extension.proof_modules):
        yield f"the worker has not imported {module}"
    for pattern in extension.proof_absent:
        if match := re.search(pattern, log_text):
            yield f"the log says '{match[0]}'"
    for claim in failing_in_worker("kvharness_false_claims", extension.proof_worker):
        yield f"{claim} does not hold in the worker"


def missing_proofs(cell: Cell, server: "Deployment", log_text: str) -> list[str]:
    return [
        f"{extension.name} is not shown to be active: {why}"
        for extension in cell.extensions
        for why in _unproven(extension, server, log_text)
    ]
