# @package _global_
# The steps of the nightly job, on a CPU. The CI workflow runs it on a hosted runner.
# So few questions cannot meet require=accuracy: cells pass on divergence, and are marked "accuracy untested".
defaults:
  - override /platform: cpu
name: nightly-rerun # Of a cell that is rerun by hand. A night is named after its date.
runs_dir: ${oc.env:NIGHTLY_RUNS_DIR,runs}
dataset: builtin-word-problems
limit: 4
require: any
speed_margin: 200 # A CPU is rarely ours alone.
canary: kernel-block-size
budget_minutes: 60
accuracy:
  max_tokens: 48
probes:
  copy_tokens: 10
  max_tour_tokens: 0
timing:
  concurrency: [4]
parts:
  - {backend: sdpa, block_size: 16, padding: align, allocator: stock}
  - {backend: paged, block_size: 128, padding: none, allocator: integrated}
  # The verify stage: tracers alone. The first has two kinds of cache group.
  - dataset: tracer
    dtype: bfloat16
    window: 120
    window_layers: alternate
    backend: paged
    block_size: 16
    padding: align
    engine.max_model_len: 512
  # The others are configured as vLLM is deployed.
  - &deployed
    dataset: tracer
    model: ${shipped:models/llama}
    backend: sdpa
    block_size: 16
    padding: none
    engine.max_model_len: 512
    tp: 2
  - {<<: *deployed, tp: 1, pp: 2}
  - {<<: *deployed, kv_connector: NixlConnector, prefill.tp: 1}
  - &graphs {<<: *deployed, tp: 1, backend: TRITON_ATTN, runner: v2, cuda_graphs: "on", async_scheduling: "on"}
  - {<<: *graphs, runner: v1, cuda_graphs: full_decode_only, block_size: 48}
