# @package _global_
# Prefix caching by chunk size, on each backend.
name: prefill
dataset: gsm8k
hydra:
  sweeper:
    params:
      block_size: auto
      padding: none
      prefix_caching: off,on
      chunk_size: 64,1024,off
