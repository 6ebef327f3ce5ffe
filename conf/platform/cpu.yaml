# @package _global_
device_kind: cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
evaluation_dtype: float32
limit: 16
engine:
  max_model_len: 2048
  chunk_tokens: 256
accuracy:
  shared_shots: true
  min_tokens: 1 # After shared shots, small models often end their answer at once.
  default_max_tokens: 128
  concurrency: 16
timing:
  concurrency: [1, 8]
  input_tokens: 32
  output_tokens: 6
  repeats: 12 # On a shared host one turn varies by 12%, and a slowdown of 15% has to show.
verify_parts:
  - {backend: sdpa, block_size: 16, padding: none}
  - {backend: sdpa, block_size: 48, padding: align}
  - {backend: paged, block_size: 16, padding: align}
  - {backend: paged, block_size: 128, padding: none} # Split into kernel blocks.
  # As a GPU server is configured by default.
  - {backend: TRITON_ATTN, block_size: 16, padding: none, runner: v2, cuda_graphs: "on", async_scheduling: "on"}
hydra:
  sweeper:
    params:
      backend: sdpa,paged
      block_size: 16,128
      padding: none,align
