# @package _global_
# vllm#27547, broken and fixed. Four GPUs; never run by this project.
# Expected, flexible/strict: 0.0197/0.0000 with the fault and 0.8514/0.8089 without (vllm#27753).
defaults:
  - override /platform: gpu
name: qwen3-next
model: Qwen/Qwen3-Next-80B-A3B-Instruct
dataset: gsm8k
tp: 4
early_stop: false
require: accuracy
known_failures: builtin # With vLLM 0.30, the tracer of this model fails on a prompt of one token.
engine:
  args:
    - --enable-expert-parallel
    - --no-enable-prefix-caching
    - --async-scheduling
    - --attention-config.use_trtllm_attention=false
timing:
  concurrency: []
hydra:
  sweeper:
    params:
      backend: FLASHINFER
      block_size: auto
      padding: none
      fault: kernel-block-size,none
