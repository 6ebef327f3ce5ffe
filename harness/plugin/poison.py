"""Overwrites a block once it is free and not cached, so that a use after free fails every time.

The scheduler lists such blocks with each step. Each worker fills them before it runs that step, and so after every
earlier step that may still have read them.
"""

from collections.abc import Iterable
from typing import Any

import torch

# A healthy kernel may multiply a masked slot by zero, so this is finite however its bytes are read.
POISON = 66


class FreedBlocks:
    """Follows the scheduler's pool. It calls through the pool's class, so that a patch of that class still acts."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self.evicts = False  # A freed block leaves the prefix cache at once, as it would in a full pool.
        self.cached: set[int] = set()  # These were still cached when they were last freed.
        self.dead: set[int] = set()
        pool.free_blocks = self._free_blocks
        pool.get_new_blocks = self._get_new_blocks
        pool.reset_prefix_cache = self._reset_prefix_cache

    def _free_blocks(self, blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        blocks = list(blocks)
        type(self.pool).free_blocks(self.pool, blocks, *args, **kwargs)
        for block in blocks:
            if block.ref_cnt or block.is_null:
                continue
            if self.evicts:
                self.pool.evict_blocks({block.block_id})
            if block.block_hash is None:
                self.dead.add(block.block_id)
            else:
                self.cached.add(block.block_id)

    def _get_new_blocks(self, *args: Any, **kwargs: Any) -> list[Any]:
        blocks = type(self.pool).get_new_blocks(self.pool, *args, **kwargs)
        evicted = self.cached.intersection(block.block_id for block in blocks)
        self.cached -= evicted
        self.dead |= evicted
        return blocks

    def _reset_prefix_cache(self) -> bool:
        was_reset = type(self.pool).reset_prefix_cache(self.pool)
        if was_reset:
            self.dead |= self.cached
            self.cached.clear()
        return was_reset

    def take(self) -> list[int]:
        dead = sorted(self.dead)
        self.dead.clear()
        return dead


def has_own_pool(scheduler: Any) -> bool:
    """Says whether the pool is vLLM's. Another allocator's may map and unmap its blocks."""
    return type(scheduler.kv_cache_manager.block_pool).__module__.startswith("vllm.")


def watch(scheduler: Any) -> FreedBlocks | None:
    """Has each step carry the blocks to be poisoned, unless a connector may still be copying out of them."""
    if scheduler.connector or not has_own_pool(scheduler):
        return None
    freed = FreedBlocks(scheduler.kv_cache_manager.block_pool)

    def schedule(*args: Any, **kwargs: Any) -> Any:
        step = type(scheduler).schedule(scheduler, *args, **kwargs)
        step.kvharness_poison = freed.take()
        return step

    scheduler.schedule = schedule
    return freed


@torch.inference_mode()
def fill(caches: Iterable[torch.Tensor], pool_blocks: int, block_ids: list[int]) -> None:
    for cache in caches:
        cache.unflatten(0, (pool_blocks, -1))[block_ids] = POISON  # A block may be split into kernel blocks.


def install_in_worker() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute_model = WorkerWrapperBase.execute_model

    def poison_and_execute(wrapper: Any, scheduler_output: Any) -> Any:
        if block_ids := getattr(scheduler_output, "kvharness_poison", None):
            runner = wrapper.worker.model_runner
            fill(runner.kv_caches, runner.kv_cache_config.num_blocks, block_ids)
        return execute_model(wrapper, scheduler_output)

    WorkerWrapperBase.execute_model = poison_and_execute
