# @package _global_
# An fp8 cache on each backend, held against the 16-bit cache.
name: fp8
dataset: gsm8k
hydra:
  sweeper:
    params:
      block_size: auto
      padding: none
      dtype: bfloat16
      kv_cache_dtype: auto,fp8
