"""Bugs in the addresses and the order of offloading's copies."""

from benchmarks.edits.edit import Edit

CELL = "kv_connector=OffloadingConnector backend=sdpa block_size=16 padding=none"

EDITS = (
    Edit(
        "offloading-copies-half-a-page",
        "v1/kv_offload/cpu/gpu_worker.py",
        "all_sizes[op_idx:end_idx] = data_ref.page_size_bytes",
        "all_sizes[op_idx:end_idx] = data_ref.page_size_bytes // 2",
        CELL,
    ),
    Edit(  # As in vllm#48596.
        "block-is-reused-before-its-store",
        "distributed/kv_transfer/kv_connector/v1/offloading/worker.py",
        "self.worker.wait(kv_connector_metadata.jobs_to_flush)",
        "pass",
        CELL,
    ),
)
