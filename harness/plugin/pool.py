"""Narrows the blocks that the scheduler hands out, so that a tracer can fill a GPU's pool.

The pool keeps its size and its addresses. Only the ids between the kept ones are never used.
"""

from typing import Any

MIN_BLOCKS = 4096
MAX_REQUESTS = 512  # The tracer's widest batch.
RUN_BLOCKS = 8


def kept_ids(blocks: int, wanted: int) -> list[int]:
    """Lists about `wanted` ids of a pool, in the order in which they are first handed out.

    They lie at the pool's start, around each power of two, and at its end. So an offset that overflows
    is met at once, and one that wraps around lands on a block that is in use. The pool's last id comes last.
    """
    if blocks <= 2 * wanted:
        return list(range(1, blocks))
    powers = [2**bits for bits in range(wanted.bit_length(), blocks.bit_length())]
    length = (wanted // (len(powers) + 2) // RUN_BLOCKS + 2) * RUN_BLOCKS
    starts = [blocks - length, 1, *(power - RUN_BLOCKS + 1 for power in powers)]
    ids: list[int] = []
    for offset in range(0, length, RUN_BLOCKS):
        for start in starts:
            ids += range(start + offset, min(start + offset + RUN_BLOCKS, blocks - 1))
    return [*dict.fromkeys(ids), blocks - 1]


def wanted_blocks(block_tokens: list[int], max_tokens: int, max_requests: int) -> int:
    """Counts the blocks for two of the longest contexts and the widest batch, given each group's block."""
    wanted = 0
    for tokens in block_tokens:
        wanted += 2 * (max_tokens // tokens + 1) + 2 * min(max_requests, MAX_REQUESTS)
    return max(wanted, MIN_BLOCKS)


def _narrow(scheduler: Any) -> None:
    """Takes every block out of the pool, and gives back the kept ones."""
    pool = scheduler.kv_cache_manager.block_pool
    if not type(pool).__module__.startswith("vllm."):  # Another allocator's pool may map what it hands out.
        return
    config = scheduler.vllm_config
    block_tokens = [config.cache_config.block_size] * len(scheduler.kv_cache_config.kv_cache_groups)
    wanted = wanted_blocks(block_tokens, config.model_config.max_model_len, config.scheduler_config.max_num_seqs)
    kept = kept_ids(pool.num_gpu_blocks, wanted)
    taken = {block.block_id: block for block in pool.get_new_blocks(pool.get_num_free_blocks())}
    pool.free_blocks([taken[block_id] for block_id in kept])
    pool.num_gpu_blocks = len(kept) + 1  # A reset of the prefix cache expects all others to be free.


def install() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    initialize = Scheduler.__init__

    def initialize_and_narrow(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        initialize(scheduler, *args, **kwargs)
        _narrow(scheduler)

    Scheduler.__init__ = initialize_and_narrow
