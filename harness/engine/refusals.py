"""Says why a cell cannot run, before any engine is launched."""

from harness.core.cell import AUTO, NIXL, NONE, OFF, ON, Cell
from harness.engine.build import Build, gpus
from harness.engine.command import backend_name, needs_plugin, speculation_of
from harness.engine.interpreted import too_slow_for_questions
from harness.kinds import draft
from harness.plugin.settings import CPU_BACKENDS, INTERPRETED_BACKENDS, SUPPORTED_VLLM, TRY_ANY_VLLM, V1_RUNNER_FILE

CPU_SPECULATION = ("ngram", *draft.METHODS)
CPU_CONNECTORS = (NIXL, "OffloadingConnector")


def refusal_before_launch(cell: Cell, build: Build) -> str | None:
    if reason := machine_lack(cell, build) or _server_refusal(cell, build):
        return reason
    if cell.prefill and (reason := _server_refusal(cell.prefill, build)):
        return f"on the prefill server, {reason}"
    return None


def _server_refusal(cell: Cell, build: Build) -> str | None:
    return (
        _backend_refusal(cell)
        or too_slow_for_questions(cell)
        or version_refusal(cell, build)
        or feature_refusal(cell, build)
    )


def machine_lack(cell: Cell, build: Build) -> str | None:
    """Says what this machine would need for the cell, which is no statement about the engine."""
    if cell.platform != "cpu" and len(gpus()) < cell.gpus_needed:
        return f"it needs {cell.gpus_needed} GPU(s), and this machine has {len(gpus())}"
    for extension in cell.extensions:
        if cell.platform == "cpu" and extension.needs_cuda:
            return f"{extension.name} needs CUDA"
    return missing_package(cell, build)


def missing_package(cell: Cell, build: Build) -> str | None:
    needs = [(extension.name, extension.packages) for extension in cell.extensions]
    if cell.kv_connector == NIXL:
        needs.append((NIXL, ("nixl",)))
    for name, packages in needs:
        for package in packages:
            if package not in build.packages:
                return f"{name} needs the package {package} in the engine's Python"
    return None


def _backend_refusal(cell: Cell) -> str | None:
    backend = backend_name(cell)
    if cell.platform != "cpu":
        return f"backend {backend} runs on platform=cpu only" if backend in CPU_BACKENDS else None
    if cell.dcp > 1 and backend in CPU_BACKENDS:
        return "on a CPU, dcp needs backend=TRITON_MLA and a model with MLA, such as deepseek-ai/DeepSeek-V2-Lite"
    if backend not in (AUTO, *CPU_BACKENDS, *INTERPRETED_BACKENDS) and "." not in backend:
        others = f"{' and '.join(CPU_BACKENDS)}, and for `verify` also {', '.join(INTERPRETED_BACKENDS)}"
        return f"backend {backend} needs a GPU; on a CPU there are {others}"
    return None


def version_refusal(cell: Cell, build: Build) -> str | None:
    """Refuses a version that is older than the newest supported one and has no adapter of its own."""
    if build.supported or build.is_newer or not needs_plugin(cell) or cell.env.get(TRY_ANY_VLLM) == "1":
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


def feature_refusal(cell: Cell, build: Build) -> str | None:
    has_v1_runner = (build.folder / V1_RUNNER_FILE).exists()
    if cell.runner == "v1" and not has_v1_runner:
        return f"vLLM {build.version} has no V1 runner"
    if cell.cascade_attention != AUTO and not has_v1_runner:
        return f"vLLM {build.version} has no cascade attention"
    if cell.cascade_attention == ON and cell.runner == "v2":
        return "only the V1 runner has cascade attention"
    if cell.kv_connector == "ExampleConnector":
        return "ExampleConnector fails on chunked prompts, and keeps one server's blocks for the next"
    if cell.kv_connector == NIXL and cell.pp > 1:
        return "vLLM's NixlConnector does not transfer to or from pipeline stages"
    if cell.platform != "cpu":
        return None
    if cell.cascade_attention == ON:
        return "cascade attention needs FLASH_ATTN on a GPU"
    speculation = speculation_of(cell)
    if speculation and not has_v1_runner:
        return "this vLLM's CPU runner takes no draft tokens"
    if speculation and speculation.method not in CPU_SPECULATION:
        return f"the CPU platform speculates with these alone: {', '.join(CPU_SPECULATION)}"
    if cell.kv_connector not in (AUTO, OFF, *CPU_CONNECTORS) and "." not in cell.kv_connector:
        return f"of vLLM's connectors, the CPU platform runs {' and '.join(CPU_CONNECTORS)}"
    return None
