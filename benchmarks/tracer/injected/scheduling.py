"""Reported mistakes in the scheduler and its prefix cache. They import vLLM only when installed."""

from typing import Any

from benchmarks.tracer.injected.base import Fault, Patch


class LastSampledTokenCached(Fault):
    """A finished request's last block is cached though its last token, the one just sampled, has no key yet."""

    report = "https://github.com/vllm-project/vllm/pull/54288"

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.block_pool import BlockPool
        from vllm.v1.core.kv_cache_manager import KVCacheManager

        free = KVCacheManager.free
        touch = BlockPool.touch
        unfinished_hashes = set()

        def cache_and_free(manager: Any, request: Any) -> None:
            ends_a_block = request.num_tokens % manager.block_pool.hash_block_size == 0
            if request.is_finished() and ends_a_block and request.num_computed_tokens == request.num_tokens - 1:
                manager.cache_blocks(request, request.num_tokens)
                unfinished_hashes.add(manager.get_blocks(request.request_id).blocks[0][-1].block_hash)
            free(manager, request)

        def note_hits(pool: Any, blocks: Any) -> None:
            if any(block.block_hash in unfinished_hashes for block in blocks):
                self.fire()
            touch(pool, blocks)

        patch(KVCacheManager, "free", cache_and_free)
        patch(BlockPool, "touch", note_hits)


class HashOutlivesEviction(Fault):
    """A block that is handed out again stays listed under its old hash, so a returning prompt reads other keys."""

    report = "https://github.com/ovg-project/kvcached/issues/362"

    def stays_listed(self, block: Any) -> bool:
        return True

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.block_pool import BlockPool
        from vllm.v1.core.kv_cache_utils import get_block_hash

        evict = BlockPool._maybe_evict_cached_block
        look_up = BlockPool.get_cached_block
        reset = BlockPool.reset_prefix_cache
        stale_blocks: dict[bytes, Any] = {}

        def evict_but_keep_listed(pool: Any, block: Any) -> bool:
            if block.block_hash is not None and self.stays_listed(block):
                stale_blocks[get_block_hash(block.block_hash)] = block
            return evict(pool, block)

        def look_up_stale_too(pool: Any, block_hash: bytes, groups: list[int]) -> Any:
            blocks = look_up(pool, block_hash, groups)
            if blocks is None and block_hash in stale_blocks:
                self.fire()
                return [stale_blocks[block_hash]]
            return blocks

        def reset_stale_too(pool: Any) -> bool:
            stale_blocks.clear()
            return reset(pool)

        patch(BlockPool, "_maybe_evict_cached_block", evict_but_keep_listed)
        patch(BlockPool, "get_cached_block", look_up_stale_too)
        patch(BlockPool, "reset_prefix_cache", reset_stale_too)


class InterruptedPrefillStaysListed(HashOutlivesEviction):
    """A request cancelled or preempted within its prompt frees its pages, which the prefix cache goes on listing."""

    report = "https://github.com/sgl-project/sglang/issues/38319"

    def __init__(self) -> None:
        self.interrupted_hashes: set[bytes] = set()

    def stays_listed(self, block: Any) -> bool:
        return block.block_hash in self.interrupted_hashes

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.kv_cache_manager import KVCacheManager

        super().install(patch)
        free = KVCacheManager.free

        def free_as_if_uncached(manager: Any, request: Any) -> None:
            own_blocks = []
            if request.num_computed_tokens < request.num_prompt_tokens:
                blocks = manager.get_blocks(request.request_id).blocks[0]
                own_blocks = [block for block in blocks if block.ref_cnt == 1 and block.block_hash]
            free(manager, request)
            queue = manager.block_pool.free_block_queue
            for block in own_blocks:
                queue.remove(block)
                queue.prepend_n([block])
            self.interrupted_hashes.update(block.block_hash for block in own_blocks)

        patch(KVCacheManager, "free", free_as_if_uncached)


class HashIgnoresPrefix(Fault):
    """A block's key is its own tokens and its place, so equal text after another prefix gets the wrong keys."""

    report = "https://github.com/vllm-project/aibrix/issues/2329"

    def install(self, patch: Patch) -> None:
        from vllm.v1.core import kv_cache_utils

        hash_block_tokens = kv_cache_utils.hash_block_tokens
        depths: dict[bytes | None, int] = {None: 0}
        first_parents: dict[bytes, bytes | None] = {}

        def hash_alone(hash_function: Any, parent_hash: bytes | None, tokens: Any, extra_keys: Any = None) -> bytes:
            depth = depths[parent_hash] + 1
            block_hash = hash_block_tokens(hash_function, None, [depth, *tokens], extra_keys)
            depths[block_hash] = depth
            if first_parents.setdefault(block_hash, parent_hash) != parent_hash:
                self.fire()
            return block_hash

        patch(kv_cache_utils, "hash_block_tokens", hash_alone)


class NewBlockNeverSent(Fault):
    """A block granted to a decode in a step that admits a prompt never reaches the worker, whose table keeps a 0.

    Block 0 serves one such sequence well. It takes two, which then overwrite each other.
    """

    report = "https://github.com/RBLN-SW/vllm-rbln/pull/662"

    def lose_blocks(self, step: Any) -> Any:
        running = step.scheduled_cached_reqs
        for index, request in enumerate(running.req_ids):
            is_decode = step.num_scheduled_tokens[request] == 1 and request not in running.resumed_req_ids
            if step.scheduled_new_reqs and is_decode and running.new_block_ids[index]:
                self.fire()
                running.new_block_ids[index] = tuple([0] * len(group) for group in running.new_block_ids[index])
        return step

    def install(self, patch: Patch) -> None:
        from vllm.v1.core.sched.scheduler import Scheduler

        schedule = Scheduler.schedule
        patch(Scheduler, "schedule", lambda *args, **kwargs: self.lose_blocks(schedule(*args, **kwargs)))
