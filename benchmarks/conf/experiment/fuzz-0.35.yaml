# @package _global_
# The same hour for vLLM 0.35, whose CPU runner takes no drafts. Features whose bugs it has fixed take their place.
defaults:
  - fuzz
  - _self_
parts:
  - {backend: TRITON_ATTN, block_size: 48, padding: align, kv_cache_dtype: fp8}
  - {backend: TRITON_ATTN, window: 32, window_layers: alternate}
  - {backend: TRITON_ATTN, model: benchmarks/tracer/models/sinks}
  - {backend: FLEX_ATTENTION, window: 32, window_layers: alternate}
  - {backend: ROCM_ATTN, block_size: 48, window: 32}
  - {backend: TRITON_MLA, model: benchmarks/tracer/models/mla, padding: align}
  - {backend: paged, window: 33, window_layers: alternate, lora: "on"}
  - {window: 120, window_layers: alternate, kv_connector: OffloadingConnector}
  - {backend: paged, block_size: 128, kv_connector: OffloadingConnector}
  - {model: tiny-granite-4.0-h, block_size: auto, prefix_caching: "on"}
  - {model: tiny-granite-4.0-h, block_size: auto, prefix_caching: "on", kv_connector: OffloadingConnector}
  - {model: benchmarks/tracer/models/delta-net, block_size: auto, prefix_caching: "on"}
