# @package _global_
# The block policies on two tiny hybrid models.
# The baseline is vLLM's own allocator and rule. Every cell gets the same bytes, and without prefix caching a
# sequence holds one state per SSM layer.
name: hybrid
dtype: float32
limit: 8
transformers_reference: true
engine:
  max_model_len: 2048
  args: [--no-enable-prefix-caching, --kv-cache-memory-bytes=67108864]
accuracy:
  shots: 1
  min_tokens: 16
  max_tokens: 16
probes:
  copy_tokens: 12
  max_tour_tokens: 0
timing:
  concurrency: [1, 4, 16]
  input_tokens: 64
  output_tokens: 8
  repeats: 5
hydra:
  sweeper:
    params:
      model: tiny-granite-4.0-h,tiny-falcon-h1
      backend: auto
      block_size: auto
      padding: none
      block_policy: aggregate,least-waste,manual-80,manual-128,manual-256
