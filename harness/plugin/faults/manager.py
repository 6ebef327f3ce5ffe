"""Injects mistakes into the scheduler's bookkeeping of blocks."""

from typing import Any

from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager


def free_one_page_early() -> None:
    remove_skipped_blocks = SlidingWindowManager.remove_skipped_blocks

    def remove(manager: Any, request_id: str, computed_tokens: int, *args: Any, **kwargs: Any) -> None:
        remove_skipped_blocks(manager, request_id, computed_tokens, *args, **kwargs)
        skipped_tokens = manager.get_num_skipped_tokens(computed_tokens)
        oldest, blocks = skipped_tokens // manager.block_size, manager.req_to_blocks.get(request_id, ())
        if (
            skipped_tokens > 0
            and len(manager.req_to_blocks) > 1
            and oldest < len(blocks)
            and not blocks[oldest].is_null
        ):
            manager.block_pool.evict_blocks({blocks[oldest].block_id})  # Uncached, it is the next one handed out.
            manager._remove_blocks_in_range(request_id, oldest, oldest + 1)

    SlidingWindowManager.remove_skipped_blocks = remove


def hash_half_a_block() -> None:
    hash_block_tokens = kv_cache_utils.hash_block_tokens

    def hash_half(hash_function: Any, parent_hash: Any, tokens: Any, extra_keys: Any = None) -> Any:
        return hash_block_tokens(hash_function, parent_hash, tokens[: len(tokens) // 2], extra_keys)

    kv_cache_utils.hash_block_tokens = hash_half


def keep_count_on_preemption() -> None:
    preempt_request = Scheduler._preempt_request

    def preempt(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        computed_tokens = request.num_computed_tokens
        preempt_request(scheduler, request, *args, **kwargs)
        request.num_computed_tokens = min(computed_tokens, request.num_tokens - 1)

    Scheduler._preempt_request = preempt
