# @package _global_
# A 1.7B model on a CPU, whose gsm8k score collapses under a fault.
# For `reproduce kernel-block-size`. Needs about 16 GB of memory.
defaults:
  - override /platform: cpu
name: collapse
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
dataset: gsm8k
limit: 64
request_timeout_s: 3600 # A question waits in the queue for minutes.
engine:
  pool_tokens: 14336
accuracy:
  max_tokens: 128
  concurrency: 64
  logprob_questions: 8
probes:
  enabled: false
timing:
  concurrency: []
baseline: # `paged` reads the shared shots once for a whole batch, which matters at this size.
  backend: paged
hydra:
  sweeper:
    params:
      backend: paged
      block_size: 128
      padding: none
