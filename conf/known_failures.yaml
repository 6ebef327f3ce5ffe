# Cells that are known to fail. They still run, and only a failure that fits the signature is excused.
# docs/nightly.md explains the keys. `known_failures=builtin` names this file, and a night uses it by default.

- cell: {platform: [cpu, gpu]} # Any model with a delta net meets it, such as Qwen3-Next and Kimi-K3.
  signature: {layers: delta_net, conditions: answer to a prompt of one token}
  reason: >
    vLLM 0.30 takes a prompt of one token for a decode, so a delta net starts from the state
    that the block's last owner left.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/attention/backends/gdn_attn.py#L251

- cell: {backend: TRITON_ATTN} # Any model with a window meets it, such as Olmo 3.
  signature: {nan: true, conditions: context beyond the window}
  reason: In vLLM 0.30, a tile that the window masks entirely pins the softmax's running maximum at 0.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/attention/ops/triton_attention_helpers.py#L471

# This one needs a GPU, so its signature is inferred from the source.
- cell: {backend: FLEX_ATTENTION, platform: gpu}
  signature: {conditions: high block ids, log: illegal memory access}
  reason: FlexAttention addresses the flattened cache with 32-bit offsets, which overflow in a large pool.
  link: https://github.com/vllm-project/vllm/issues/50427

# So does this one.
- cell: {backend: FLASHINFER, platform: gpu}
  signature: {conditions: scores at the extremes of real models}
  reason: FlashInfer's FA2 kernels take 50,000 for infinity, so a row whose products are all below minus that gives zeros.
  link: https://github.com/flashinfer-ai/flashinfer/issues/4267

- cell: {kv_cache_dtype: [fp8, fp8_e4m3], backend: TRITON_ATTN}
  signature: {nan: false, conditions: many copies of one token in an fp8 cache}
  reason: vLLM 0.30 rounds attention weights to fp8 unscaled, so those below a thousandth of the largest are lost.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/attention/ops/triton_unified_attention.py

- cell: {backend: TRITON_ATTN}
  signature: {nan: true, conditions: scores far past the soft cap}
  reason: In vLLM 0.30, the soft cap gives NaN for a score of more than 88 caps.
  link: https://github.com/vllm-project/vllm/issues/56578

- cell: {kv_cache_dtype: [fp8, fp8_e4m3, fp8_per_token_head, int8_per_token_head]}
  signature: {layers: shared}
  reason: A layer that reads another's cache keeps scales of 1, and not those under which the cache was written.
  link: https://github.com/vllm-project/vllm/issues/55559

- cell: {speculation: [eagle, eagle3, mtp], runner: v1}
  signature: {layers: draft, conditions: draft after a prefill in chunks or a cache hit}
  reason: In vLLM 0.30, the V1 runner gives an EAGLE or MTP head the prompt's last token at the end of every chunk.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/spec_decode/llm_base_proposer.py#L1072

- cell: {speculation: [eagle, eagle3, mtp], runner: auto, platform: cpu}
  signature: {layers: draft, conditions: draft after a prefill in chunks or a cache hit}
  reason: A CPU gets vLLM 0.30's V1 runner, which gives an EAGLE or MTP head a wrong token at the end of every chunk.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/spec_decode/llm_base_proposer.py#L1072

- cell: {cuda_graphs: [auto, full, full_decode_only, full_and_piecewise]}
  signature: {layers: recurrent, conditions: answer to a prompt of one token}
  reason: >
    vLLM 0.30 replays a decode's graph for a prompt of one token, while it builds a prefill's metadata,
    so a short convolution or a Mamba-2 layer goes on from a wrong state.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/attention/backends/mamba_attn.py#L491

- cell: {speculation: draft_model}
  signature: {layers: windowed}
  reason: >
    vLLM 0.30 gives a draft model the block table of the pool's first group. Beside layers with a window,
    it then writes over their blocks.
  link: https://github.com/vllm-project/vllm/blob/v0.30.0/vllm/v1/worker/gpu_model_runner.py#L2604
