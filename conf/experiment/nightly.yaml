# @package _global_
# The nightly job. One 80 GB GPU or more; never run by this project.
# docs/nightly.md gives the reasons for these models and this margin, and reckons the time.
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
budget_minutes: 420
start_timeout_s: 1200
accuracy:
  concurrency: 128
timing:
  concurrency: [1, 64]
hydra:
  sweeper:
    params:
      backend: FLASH_ATTN,FLASHINFER,TRITON_ATTN
      block_size: 16,48 # FlashInfer splits 48 into kernel blocks.
      padding: none,align
      allocator: integrated,stock
parts:
  # Dense. FlexAttention takes only blocks of a power of two, and flattens them, which leaves no room for padding.
  - {model: &dense Qwen/Qwen3-4B-Instruct-2507}
  - {model: *dense, backend: FLEX_ATTENTION, block_size: 16, padding: none}
  - {model: *dense, backend: FLASH_ATTN, block_size: 16, padding: none, allocator: kvcached}
  # Sliding window, narrowed from 4,096 tokens so that the questions themselves exceed it.
  - {model: allenai/Olmo-3-1025-7B, window: 512}
  # Hybrid. Its block follows from the size of a state, so policies take the place of block sizes.
  - {model: &hybrid ibm-granite/granite-4.0-h-micro, block_size: auto}
  - {model: *hybrid, block_size: auto, block_policy: least-waste, padding: none, allocator: integrated}
