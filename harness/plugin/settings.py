"""Names the environment variables through which the harness configures the plugin. It imports no vLLM."""

import os

PLATFORM = "KVHARNESS_PLATFORM"
BACKEND = "KVHARNESS_BACKEND"
ALLOCATOR = "KVHARNESS_ALLOCATOR"
PADDING = "KVHARNESS_PADDING"
POOL_TOKENS = "KVHARNESS_POOL_TOKENS"
NARROW_POOL = "KVHARNESS_NARROW_POOL"
SERVES_TRACER = "KVHARNESS_SERVES_TRACER"  # Freed blocks are poisoned, and the scheduler follows cues.
FAULT = "KVHARNESS_FAULT"
BLOCK_POLICY = "KVHARNESS_BLOCK_POLICY"
LENGTHS = "KVHARNESS_LENGTHS"
HALF_THREADS = "KVHARNESS_HALF_THREADS"
WATCHED_LINES = "KVHARNESS_WATCHED_LINES"
TRY_ANY_VLLM = "KVHARNESS_TRY_ANY_VLLM"
INTERPRET = "TRITON_INTERPRET"
# vLLM then captures graphs without torch.compile, which is the way that the CPU platform emulates.
BREAKABLE_GRAPHS = "VLLM_USE_BREAKABLE_CUDAGRAPH"
SIDE_CHANNEL_PORT = "VLLM_NIXL_SIDE_CHANNEL_PORT"
LOAD_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

# Read while an engine starts and never on import, so that engines which differ only in these
# can be forked from one interpreter.
LATE_BOUND = (
    BACKEND,
    ALLOCATOR,
    PADDING,
    POOL_TOKENS,
    NARROW_POOL,
    SERVES_TRACER,
    FAULT,
    BLOCK_POLICY,
    LENGTHS,
    HALF_THREADS,
    "VLLM_KV_CACHE_LAYOUT",
    LOAD_ADAPTERS,
    SIDE_CHANNEL_PORT,
)

SUPPORTED_VLLM = ("0.30", "0.35", "0.36")
GPU_WORKER = "harness.plugin.worker.KvWorker"
PROBE = "harness.plugin.probe.Probe"
CPU_BACKENDS = {
    "sdpa": "harness.plugin.cpu.backends.SdpaBackend",
    "paged": "harness.plugin.cpu.backends.PagedBackend",
}
# vLLM's own, which run on the CPU platform under Triton's interpreter.
INTERPRETED_BACKENDS = (
    *(
        "TRITON_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_MLA",
        "ROCM_ATTN",
        "FLEX_ATTENTION",
    ),
    *("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4"),
)
V1_RUNNER_FILE = "v1/worker/gpu_model_runner.py"


def switched_on(value: str | None) -> bool:
    """Reads a switch as Triton reads its variables."""
    return (value or "").lower() in ("1", "true", "on", "yes", "y")


def emulates_graphs() -> bool:
    return os.getenv(BREAKABLE_GRAPHS) == "1"
