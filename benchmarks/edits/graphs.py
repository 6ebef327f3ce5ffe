"""Bugs that only graphs or async scheduling show."""

from benchmarks.edits.edit import Edit

CELL = "block_size=16 padding=none"
AS_DEPLOYED = f"backend=TRITON_ATTN runner=v2 cuda_graphs=full_decode_only async_scheduling=on {CELL}"
ASYNC_V1 = f"backend=sdpa runner=v1 async_scheduling=on {CELL}"
TRITON_BACKEND = "v1/attention/backends/triton_attn.py"
V1_RUNNER = "v1/worker/gpu_model_runner.py"

EDITS = (
    Edit(
        "graph-reads-a-stale-block-table",
        TRITON_BACKEND,
        "block_table=block_table_tensor,",
        "block_table=block_table_tensor.clone(),",
        AS_DEPLOYED,
    ),
    Edit(
        "padded-tokens-keep-old-slots",
        "v1/worker/gpu/block_table.py",
        "tl.store(slot_mapping_ptr + offset, PAD_ID, mask=offset < max_num_tokens)",
        "pass",
        AS_DEPLOYED,
    ),
    Edit(
        "graph-reads-stale-lengths",
        TRITON_BACKEND,
        "seq_lens = common_attn_metadata.seq_lens\n",
        "seq_lens = common_attn_metadata.seq_lens.clone()\n",
        f"backend=TRITON_ATTN runner=v1 cuda_graphs=full_and_piecewise {CELL}",
    ),
    Edit(
        "async-ignores-a-reordered-batch",
        V1_RUNNER,
        "common_indices_match &= prev_index == flattened_index",
        "pass",
        ASYNC_V1,
    ),
    Edit(
        "async-skips-the-copy-of-new-prompts",
        V1_RUNNER,
        "if num_common_tokens < total_without_spec:",
        "if num_common_tokens == 0:",
        ASYNC_V1,
    ),
)
