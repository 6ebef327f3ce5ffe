# @package _global_
# The block policies on Falcon-H1-7B. One 80 GB GPU; never run by this project.
defaults:
  - override /platform: gpu
name: hybrid-falcon
model: tiiuae/Falcon-H1-7B-Instruct
dataset: gsm8k
engine:
  max_model_len: 8192
  args: [--no-enable-prefix-caching, --max-num-seqs=64, --kv-cache-memory-bytes=17179869184]
timing:
  concurrency: [1, 8, 32, 64]
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none
      block_policy: aggregate,least-waste,manual-80,manual-128,manual-256,manual-512
