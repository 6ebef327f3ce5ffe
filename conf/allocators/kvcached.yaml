# kvcached 0.1.6, the [kvcached] extra. Checked against its source; has never been run by this project.
needs_cuda: true
packages: [kvcached]
env:
  ENABLE_KVCACHED: "true"
  KVCACHED_AUTOPATCH: "1"
  # Its default puts all layers' pages side by side, which no backend that splits blocks can read.
  KVCACHED_CONTIGUOUS_LAYOUT: "false"
  # By default it keeps only 16,000 tokens of finished requests, so its pool would never fill as vLLM's does.
  KVCACHED_MAX_CACHED_TOKENS: "-1"
  KVCACHED_LOG_LEVEL: INFO
  # Names its shared memory and its sockets.
  KVCACHED_IPC_NAME: "{server}"
proof:
  worker:
    - kvcached.vmm_ops:kv_tensors_created
  log:
    - "Successfully patched vllm: .*elastic_block_pool.*engine_core.*model_runner_v2.*gpu_worker.*kv_cache_coordinator"
    - kvcached MRV2 persistent allocation
  # If its block pool cannot replace the scheduler's, it only warns.
  absent:
    - Failed to patch kv_cache_coordinator
