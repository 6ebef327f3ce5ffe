# @package _global_
device_kind: gpu
model: Qwen/Qwen3-4B-Instruct-2507
evaluation_dtype: bfloat16
engine:
  max_model_len: 4096
  chunk_tokens: 2048
probes:
  copy_tokens: 64
  max_tour_tokens: 4000000
timing:
  concurrency: [1, 8, 64]
  rounds: 2
  repeats: 5
verify_parts:
  - {} # The axes below.
  # vLLM's defaults, named so that the cell has to show that each of them was active.
  - {backend: TRITON_ATTN, block_size: 16, padding: none, runner: v2, cuda_graphs: "on", async_scheduling: "on"}
hydra:
  sweeper:
    params:
      backend: FLASH_ATTN,FLASHINFER,TRITON_ATTN
      block_size: 16,48
      padding: none,align
