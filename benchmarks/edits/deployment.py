"""Bugs that need several workers, or a prefill and a decode server."""

import shlex
from pathlib import Path

from benchmarks.edits.edit import Edit

MODELS = Path(__file__).parents[1] / "tracer" / "models"
V1_RUNNER = "v1/worker/gpu_model_runner.py"
SCHEDULER = "v1/core/sched/scheduler.py"
NIXL_WORKER = "distributed/kv_transfer/kv_connector/v1/nixl/base_worker.py"
SMALL = "engine.max_model_len=512 engine.pool_tokens=3072 flags.max-num-seqs=16 tracer.layers=2 tracer.effort=0.2"


def small_cell(model: str, overrides: str, backend: str = "sdpa") -> str:
    folder = shlex.quote(f"model={MODELS / model}")
    return f"{folder} backend={backend} block_size=16 padding=none {SMALL} {overrides}"


TP = small_cell("mha-32", "tp=2")
PP = small_cell("mha-32", "pp=2")
DCP = small_cell("mla", "tp=2 dcp=2", backend="TRITON_MLA")
PAIR = small_cell("mha-32", "kv_connector=NixlConnector")

# vLLM 0.30 weighs the ranks' partial outputs by a log-sum-exp in half precision. 0.36 has this fix.
DCP_FIX = Edit(
    "dcp-keeps-its-weights-in-float32",
    "v1/attention/backends/mla/triton_mla.py",
    "lse = torch.zeros(B, q_num_heads, dtype=q.dtype",
    "lse = torch.zeros(B, q_num_heads, dtype=torch.float32",
    DCP,
)
# The decode server recomputes a prompt's last token, but loads only the window of the token after it.
WINDOW_FIX = Edit(
    "nixl-leaves-the-last-token-to-decode",
    "distributed/kv_transfer/kv_connector/v1/nixl/base_scheduler.py",
    "self._has_mamba = kv_cache_config.has_mamba_layers",
    "self._has_mamba = self._is_hma_required",
    small_cell("sinks", "kv_connector=NixlConnector"),
)

EDITS = (
    Edit(
        "tp-ranks-cache-the-same-kv-heads",
        "model_executor/parameter.py",
        "else self.tp_rank // num_heads",
        "else self.tp_rank % num_heads",
        TP,
    ),
    Edit(
        "tp-ranks-take-the-first-sinks",
        "model_executor/model_loader/weight_utils.py",
        "shard_size = param.data.shape[shard_axis]\n        start_idx = tp_rank * shard_size",
        "shard_size = param.data.shape[shard_axis]\n        start_idx = 0",
        small_cell("sinks", "tp=2"),
    ),
    Edit(
        "pp-first-stage-misses-new-blocks",
        V1_RUNNER,
        "if new_block_ids is not None:\n                self.input_batch.block_table.append_row",
        "if new_block_ids is not None and is_last_rank:\n                self.input_batch.block_table.append_row",
        PP,
    ),
    Edit(
        "pp-first-stage-gets-the-previous-token",
        SCHEDULER,
        "req.num_computed_tokens : req.num_computed_tokens + num_tokens\n",
        "req.num_computed_tokens - 1 : req.num_computed_tokens + num_tokens - 1\n",
        PP,
    ),
    Edit(
        "dcp-every-rank-counts-the-remainder",
        "v1/attention/backends/utils.py",
        "remainder - rank_offsets * cp_kv_cache_interleave_size,",
        "remainder - rank_offsets * 0,",
        DCP,
        fixes=(DCP_FIX,),
    ),
    Edit(
        "dcp-slots-ignore-the-ranks",
        "v1/worker/block_table.py",
        "// (TOTAL_CP_WORLD_SIZE * CP_KV_CACHE_INTERLEAVE_SIZE)",
        "// CP_KV_CACHE_INTERLEAVE_SIZE % block_size",
        DCP,
        fixes=(DCP_FIX,),
    ),
    Edit(
        "nixl-partial-hit-loads-the-first-blocks",
        NIXL_WORKER,
        "prefill_block_ids[i] = prefill_group[-num_decode_blocks:]\n        else:",
        "prefill_block_ids[i] = prefill_group[:num_decode_blocks]\n        else:",
        PAIR,
    ),
    Edit(
        "nixl-ranks-load-the-same-heads",
        NIXL_WORKER,
        "0 if replicated else plan.rank_offset_factor * remote_kv_block_len",
        "0",
        f"{PAIR} prefill.tp=1 tp=2",
    ),
    Edit(
        "failed-load-counts-as-loaded",
        SCHEDULER,
        "if request.request_id in self.failed_recving_kv_req_ids:\n",
        "request.num_computed_tokens = request.num_tokens\n        if False:\n",
        PAIR,
    ),
    Edit(
        "cancelled-load-frees-its-blocks-early",
        SCHEDULER,
        "self._free_request(request, delay_free_blocks=delay_free_blocks)",
        "self._free_request(request)",
        PAIR,
    ),
)
