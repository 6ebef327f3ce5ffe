# @package _global_
device_kind: cpu
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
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
  concurrency: [1, 4, 8]
  input_tokens: 32
  output_tokens: 12
hydra:
  sweeper:
    params:
      backend: sdpa,paged
      block_size: 16,128
      padding: none,align
