"""Bugs that only one kind of cache shows."""

import shlex
from dataclasses import replace
from pathlib import Path

from benchmarks.edits.drafts import DELTA_NET_FIX
from benchmarks.edits.edit import Edit

MODELS = Path(__file__).parents[1] / "tracer" / "models"
TRITON_BACKEND = "v1/attention/backends/triton_attn.py"
# vLLM 0.30 fails this cell by itself, in a way that the shipped list excuses.
FP8 = "backend=TRITON_ATTN block_size=16 padding=none kv_cache_dtype=fp8 known_failures=builtin"
SPARSE = "backend=FLASHMLA_SPARSE block_size=64"
SPARSE_WRITER = "models/deepseek_v32/common/kernels.py"
# Kimi-K3's own metadata builder takes a prompt of one token for a decode too: vllm#51483.
KIMI_K3_FIX = replace(DELTA_NET_FIX, file="models/kimi_k3/nvidia/kda_metadata.py")


def _cell(model: str, overrides: str = "backend=sdpa block_size=16") -> str:
    folder = shlex.quote(f"model={MODELS / model}")
    return f"{folder} padding=none engine.max_model_len=1024 tracer.effort=0.2 {overrides}"


EDITS: tuple[Edit, ...] = (
    Edit(
        "window-frees-a-block-one-token-early",
        "v1/core/single_type_kv_cache_manager.py",
        "num_computed_tokens - self.sliding_window + 1 - self.extra_retained_tokens",
        "num_computed_tokens - self.sliding_window + 2 - self.extra_retained_tokens",
        "backend=sdpa block_size=16 padding=none window=32",
    ),
    Edit(
        "fp8-queries-lose-the-scales",  # vllm#42580
        "v1/attention/ops/triton_unified_attention.py",
        "score_scale = scale * tl.load(q_scale) * tl.load(k_scale)\n        value_scale = tl.load(v_scale)",
        "pass",
        FP8,
    ),
    Edit("fp8-values-take-the-keys-scale", TRITON_BACKEND, "layer._v_scale.expand", "layer._k_scale.expand", FP8),
    Edit(
        "per-token-scales-ignore-padding",  # vllm#49716
        TRITON_BACKEND,
        "block_f32 = to_f32_units(strides[0])",
        "block_f32 = to_f32_units(nkv * block_size * content)",
        "backend=TRITON_ATTN block_size=16 padding=align kv_cache_dtype=fp8_per_token_head",
    ),
    Edit(
        "shared-layers-read-the-first-cache",
        "model_executor/models/gemma4.py",
        "len(prev_layers) - 1 - prev_layers[::-1].index(current_layer_type)",
        "prev_layers.index(current_layer_type)",
        _cell("shared"),
    ),
    Edit(
        "short-convolutions-take-rows-for-slots",  # sglang#23975
        "model_executor/layers/mamba/short_conv.py",
        "state_indices_tensor_d = attn_metadata.state_indices_tensor_d\n",
        "state_indices_tensor_d = attn_metadata.state_indices_tensor_d\n"
        "            if state_indices_tensor_d is not None:\n"
        "                state_indices_tensor_d = torch.ones_like(state_indices_tensor_d).cumsum(0).int()\n",
        _cell("short-conv", "backend=sdpa block_size=auto"),
    ),
    Edit(
        "top-k-ignores-a-requests-start",  # sglang#12583
        "v1/attention/backends/mla/indexer.py",
        "tl.store(cu_compressed_seq_len_ks_ptr + out_pos, row_start, mask=mask)",
        "tl.store(cu_compressed_seq_len_ks_ptr + out_pos, 0, mask=mask)",
        _cell("shared-indexers", SPARSE),
    ),
    Edit(
        "index-keys-take-their-neighbours-scale",
        SPARSE_WRITER,
        "cache_block_size * HEAD_DIM + block_offset * 4",
        "cache_block_size * HEAD_DIM + (block_offset ^ 1) * 4",
        _cell("shared-indexers", SPARSE),
    ),
    Edit(
        "fp8-ds-mla-scales-are-reversed",
        SPARSE_WRITER,
        "tile_off = tl.arange(0, MLA_NUM_TILES)",
        "tile_off = MLA_NUM_TILES - 1 - tl.arange(0, MLA_NUM_TILES)",
        _cell("shared-indexers", f"{SPARSE} kv_cache_dtype=fp8_ds_mla"),
    ),
    Edit(
        "kda-reads-its-state-transposed",  # vllm#40956
        "models/kimi_k3/nvidia/ops/third_party/kda/chunk.py",
        "(V, K),\n            (K, 1),",
        "(V, K),\n            (1, V),",
        _cell("bounded-kda", "backend=auto block_size=auto"),
        fixes=(KIMI_K3_FIX,),
    ),
    Edit(
        "top-pages-mix-up-heads-and-tokens",  # vllm#49149
        "models/minimax_m3/common/indexer.py",
        "else buf.transpose(0, 1)",
        "else buf[:num_tokens].view(buf.shape[1], num_tokens, -1)",
        _cell("sparse-pages", "backend=auto block_size=auto"),
    ),
    Edit(
        "compressed-rows-are-packed-under-graphs",  # vllm#51318
        "models/deepseek_v4/sparse_mla.py",
        "    capability = current_platform.get_device_capability()\n",
        "    global_decode_buffer = global_decode_buffer.view(-1, max_compressed_tokens)\n"
        "    capability = current_platform.get_device_capability()\n",
        _cell("compressed", "backend=FLASHMLA_SPARSE_DSV4 block_size=256 cuda_graphs=full_decode_only"),
    ),
    Edit(
        "local-chunks-count-chunks-for-blocks",
        "v1/attention/backends/utils.py",
        "block_starts = k_seqstarts_absolute // block_size",
        "block_starts = k_seqstarts_absolute // attn_chunk_size",
        _cell("chunks"),
    ),
    Edit(
        "alibi-ranks-take-the-first-slopes",
        "model_executor/models/falcon.py",
        "alibi_slopes[head_start:head_end]",
        "alibi_slopes[: self.num_heads]",
        _cell("alibi", "backend=sdpa block_size=16 tp=2"),
    ),
    Edit(
        "yarn-slows-the-wrong-pairs",
        "model_executor/layers/rotary_embedding/yarn_scaling_rope.py",
        "self.max_position_embeddings,\n            self.truncate,",
        "self.max_position_embeddings * scaling_factor,\n            self.truncate,",
        _cell("yarn"),
    ),
)
