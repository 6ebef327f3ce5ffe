# @package _global_
# The nightly job. One 80 GB GPU or more; never run by this project.
# docs/nightly.md gives the reasons for these models and this margin. `sweep --dry-run` estimates the time.
defaults:
  - override /platform: gpu
name: nightly-rerun # Of a cell that is rerun by hand. A night is named after its date.
runs_dir: ${oc.env:NIGHTLY_RUNS_DIR,runs}
dataset: gsm8k
limit: null
require: accuracy
margin: 5
speed_margin: 20
canary: kernel-block-size
budget_minutes: 310
start_timeout_s: 1200
accuracy:
  concurrency: 128
timing:
  concurrency: [1, 64]
  starts: 1 # A second, which the ratio to the baseline needs for an interval, would not fit the budget.
hydra:
  sweeper:
    params:
      backend: FLASH_ATTN,FLASHINFER,TRITON_ATTN
      block_size: auto
      padding: none
      allocator: integrated
parts:
  # gsm8k and timings, on small models. FlashInfer splits a block of 48 into kernel blocks.
  - {model: &dense Qwen/Qwen3-4B-Instruct-2507, block_size: 48, allocator: stock}
  - {model: *dense, block_size: 16, padding: align}
  # FlexAttention takes only blocks of a power of two, and flattens them, which leaves no room for padding.
  - {model: *dense, backend: FLEX_ATTENTION, block_size: 16}
  # kvcached needs a page that divides by its tokens, which a padded one of 48 does not.
  - {model: *dense, backend: FLASH_ATTN, block_size: 16, padding: "none,align", allocator: kvcached}
  # The questions stay inside the window of 4,096 tokens. The tracer's contexts pass it.
  - {model: &window allenai/Olmo-3-1025-7B, engine.max_model_len: 8192, block_size: 16, allocator: stock}
  - {model: *window, engine.max_model_len: 8192, backend: FLASH_ATTN, block_size: 48, padding: align}
  # A hybrid's block follows from the size of a state, so policies take the place of block sizes.
  - {model: &hybrid ibm-granite/granite-4.0-h-micro, allocator: stock}
  - {model: *hybrid, backend: FLASH_ATTN, block_policy: least-waste}

  # The verify stage: tracers of large models, of which only config.json is downloaded.
  - &verify
    dataset: tracer
    model: Qwen/Qwen3-235B-A22B-Instruct-2507
    runner: v1,v2
    cuda_graphs: "on"
    async_scheduling: "on"
    engine.max_model_len: 16384
    block_size: 48
  - {<<: *verify, block_size: 16, padding: align}
  - {<<: *verify, model: deepseek-ai/DeepSeek-V3, backend: "auto,TRITON_MLA", block_size: auto, padding: "none,align"}
  - {<<: *verify, model: openai/gpt-oss-120b, block_size: 16, padding: align}
  - {<<: *verify, model: Qwen/Qwen3-Next-80B-A3B-Instruct, block_size: auto}
  - {<<: *verify, model: ibm-granite/granite-4.0-h-small, block_size: auto}

  # Several workers. A night leaves out the cells for which its machine has too few GPUs, and says so.
  - &workers {<<: *verify, runner: v2, backend: "FLASH_ATTN,FLASHINFER", block_size: 16, tp: 2}
  - {<<: *workers, tp: 1, pp: 2}
  - {<<: *workers, model: deepseek-ai/DeepSeek-V3, backend: auto, block_size: auto, dcp: 2}
  - {<<: *workers, tp: 1, kv_connector: NixlConnector, padding: "none,align"}
  - {<<: *workers, backend: FLASH_ATTN, kv_connector: NixlConnector, prefill.tp: 1}
