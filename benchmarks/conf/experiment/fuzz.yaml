# @package _global_
# `make fuzz`: an hour over vLLM's kernels and features, on a CPU. It steers clear of the bugs in benchmarks/bugs.py,
# since a cell stops at its first wrong step. Paths are relative to the repository.
defaults:
  - override /platform: cpu
dtype: bfloat16
cores: 1 # Cells run side by side.
tracer:
  minutes: 5
  effort: 0.2 # Then most of the time goes to what is drawn.
hydra:
  sweeper:
    params:
      backend: sdpa
      block_size: 16
      padding: none
parts:
  - {backend: TRITON_ATTN, block_size: 48, padding: align, runner: v2, kv_cache_dtype: fp8}
  - {backend: TRITON_ATTN, speculation: ngram}
  - {backend: TRITON_ATTN, model: benchmarks/tracer/models/sinks}
  - {backend: FLEX_ATTENTION, window: 32, window_layers: alternate}
  - {backend: ROCM_ATTN, block_size: 48}
  - {backend: TRITON_MLA, model: benchmarks/tracer/models/mla, padding: align}
  - {backend: paged, window: 33, window_layers: alternate, speculation: ngram}
  - {window: 120, window_layers: alternate, kv_connector: OffloadingConnector}
  - {backend: paged, block_size: 128, kv_connector: OffloadingConnector, speculation: ngram}
  - {model: tiny-granite-4.0-h, block_size: auto, prefix_caching: "on"}
  - {model: tiny-granite-4.0-h, block_size: auto, prefix_caching: "on", kv_connector: OffloadingConnector}
  - {model: tiny-granite-4.0-h, block_size: auto, prefix_caching: "on", runner: v2}
