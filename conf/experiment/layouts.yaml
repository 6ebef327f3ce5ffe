# @package _global_
# Every memory layout under both allocators, padded and not.
name: layouts
dataset: gsm8k
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none,double
      layout: LBNHC,LBHNC,BLNHC,BLHNC
      allocator: integrated,stock
