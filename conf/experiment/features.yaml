# @package _global_
# Each feature by itself, on the engine's default backend.
name: features
dataset: gsm8k
parts:
  - runner: v1,v2
  - prefix_caching: on,off
  - cuda_graphs: on,off
  - chunk_size: 64,off
  - async_scheduling: on,off
  - speculation: ngram
  - cascade_attention: on
  - kv_connector: OffloadingConnector
  - lora: on
hydra:
  sweeper:
    params:
      backend: auto
      block_size: auto
      padding: none
