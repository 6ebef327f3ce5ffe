# @package _global_
# CUDA graphs, async scheduling and the two runners, in every combination.
name: graphs
dataset: gsm8k
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none
      runner: v1,v2
      cuda_graphs: off,on
      async_scheduling: off,on
