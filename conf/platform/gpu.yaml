# @package _global_
device_kind: gpu
model: Qwen/Qwen3-4B-Instruct-2507
dtype: bfloat16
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
hydra:
  sweeper:
    params:
      backend: FLASH_ATTN,FLASHINFER,TRITON_ATTN
      block_size: 16,48
      padding: none,align
