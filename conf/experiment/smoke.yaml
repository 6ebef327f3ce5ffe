# @package _global_
# One cell with the engine's default backend and block size, and no timings.
name: smoke
dataset: gsm8k
limit: 8
timing:
  concurrency: []
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none
