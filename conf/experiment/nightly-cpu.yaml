# @package _global_
# The steps of the nightly job, in a few minutes on a CPU.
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
budget_minutes: 30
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
  # The verify stage: a tracer alone, with two kinds of cache group.
  - dataset: tracer
    dtype: bfloat16
    window: 120
    window_layers: alternate
    backend: paged
    block_size: 16
    padding: align
    engine.max_model_len: 512
