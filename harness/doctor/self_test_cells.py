"""Makes the self-test's cells: for each backend, the tracer of a small made-up model."""

import json
from dataclasses import replace
from pathlib import Path

from harness.core.cell import Cell

# Every backend reads the block table. This fault stays inside the pool and survives graph replay.
FAULT = "offset-wrap"

GPU_BACKENDS = (
    *("TRITON_ATTN", "FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA", "CUTLASS_MLA"),
)
GPU_ARGS = (
    # A pool that is quickly filled, and room for several engines at once.
    f"--kv-cache-memory-bytes={128 * 2**20}",
    "--gpu-memory-utilization=0.1",
    "--max-num-seqs=64",
)
CPU_ARGS = ("--max-num-seqs=16",)

_COMMON = {"num_hidden_layers": 4, "hidden_size": 1024, "max_position_embeddings": 2048}
MODELS = {
    "dense": _COMMON | {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128},
    # The MLA kernels are built for DeepSeek's sizes.
    "mla": _COMMON
    | {
        "model_type": "deepseek_v3",
        "num_attention_heads": 16,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    },
}
MODELS["sparse"] = MODELS["mla"] | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}


def healthy_cell(backend: str, platform: str, python: str | None, scratch: Path) -> Cell:
    """Writes its model's config.json under `scratch`."""
    kind = "mla" if "MLA" in backend else "dense"
    model = scratch / ("sparse" if "SPARSE" in backend else kind)
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(MODELS[model.name]))
    cell = Cell(
        model=str(model),
        platform=platform,
        dtype="bfloat16",
        backend=backend,
        allocator="integrated",
        python=python,
        env={"HF_HUB_OFFLINE": "1"},
    )
    if platform == "cpu":
        return replace(cell, max_model_len=256, chunk_tokens=128, pool_tokens=1024, args=CPU_ARGS)
    # CUDA graphs without torch.compile, which would take most of the time.
    cell = replace(cell, cuda_graphs="full_decode_only", flags=(("compilation-config.mode", "0"),))
    return replace(cell, max_model_len=2048, chunk_tokens=512, args=GPU_ARGS)
