# @package _global_
# The block policies on Granite-4.0-H-Small. One 80 GB GPU; never run by this project.
defaults:
  - override /platform: gpu
name: hybrid-granite
model: ibm-granite/granite-4.0-h-small
dataset: gsm8k
engine:
  max_model_len: 8192
  args: [--no-enable-prefix-caching, --max-num-seqs=64, --kv-cache-memory-bytes=8589934592]
timing:
  concurrency: [1, 8, 32, 64]
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none
      block_policy: aggregate,least-waste,manual-128,manual-272,manual-400,manual-512
