"""Counts the conditions that the scheduler really put before the worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

COUNTED = (
    "blocks_taken",
    "filled_blocks",
    "last_block_fills",
    "recycled_blocks",
    "prefills_at_boundary",
    "decodes_at_boundary",
    "mixed_steps",
    "later_chunks",
    "decodes_beyond_window",
)


@dataclass
class _Request:
    prompt_tokens: int
    chunks: int = 0
    blocks: list[list[int]] = field(default_factory=list)


class Counters:
    """Follows the scheduler's steps. Without `group_block_tokens`, every cache group has `block_tokens`."""

    def __init__(
        self, blocks: int, block_tokens: int, window_tokens: int | None, group_block_tokens: Sequence[int] = ()
    ) -> None:
        self.group_block_tokens = group_block_tokens
        self.last_block = blocks - 1
        self.block_tokens = block_tokens
        self.window_tokens = window_tokens
        self.counts = dict.fromkeys(COUNTED, 0)
        self.requests: dict[str, _Request] = {}
        self.filled_blocks: set[int] = set()
        self.unreadable = False

    def snapshot(self) -> dict[str, int]:
        """Returns the counts, or nothing once a step could not be read: the conditions are then unconfirmed."""
        return {} if self.unreadable else {**self.counts, "highest_filled_block": max(self.filled_blocks, default=0)}

    def observe(self, step: Any) -> None:
        try:
            self._count(step)
        except Exception:  # The scheduler of an unknown version. Counting must never end an engine.
            self.unreadable = True

    def _count(self, step: Any) -> None:
        for request_id in step.finished_req_ids:
            self.requests.pop(request_id, None)
        decoding = []
        for new in step.scheduled_new_reqs:
            request = self.requests[new.req_id] = _Request(len(new.prompt_token_ids or ()))
            scheduled = step.num_scheduled_tokens[new.req_id]
            decoding.append(self._advance(request, new.block_ids, new.num_computed_tokens, scheduled))
        cached = step.scheduled_cached_reqs
        for request_id, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            request = self.requests.setdefault(request_id, _Request(0))
            if request_id in getattr(cached, "resumed_req_ids", ()):  # Without this, they come as new requests.
                request.blocks = []
            decoding.append(self._advance(request, blocks, computed, step.num_scheduled_tokens[request_id]))
        self.counts["mixed_steps"] += len(set(decoding)) > 1

    def _advance(self, request: _Request, new_blocks: Any, computed: int, scheduled: int) -> bool:
        """Counts one request's share of a step, and says whether it decodes."""
        length = computed + scheduled
        request.blocks = request.blocks or [[] for _ in new_blocks or ()]
        for group, blocks in enumerate(new_blocks or ()):
            request.blocks[group] += blocks
            self.counts["blocks_taken"] += sum(map(bool, blocks))  # Block 0 is a placeholder.
        sizes = self.group_block_tokens
        if len(sizes) != len(request.blocks):
            sizes = [self.block_tokens] * max(len(request.blocks), 1)
        at_boundary = any(length % block_tokens == 0 for block_tokens in sizes)
        for blocks, block_tokens in zip(request.blocks, sizes, strict=False):
            # A block counts once a sequence has filled it. vLLM hands a part-filled one straight
            # out again, which says nothing about the rest of the pool.
            for block in filter(None, blocks[computed // block_tokens : length // block_tokens]):
                self.counts["filled_blocks"] += 1
                self.counts["last_block_fills"] += block == self.last_block
                self.counts["recycled_blocks"] += block in self.filled_blocks
                self.filled_blocks.add(block)
        decodes = computed >= request.prompt_tokens
        if decodes:
            self.counts["decodes_at_boundary"] += at_boundary
            self.counts["decodes_beyond_window"] += length > (self.window_tokens or length)
        else:
            request.chunks += 1
            self.counts["later_chunks"] += request.chunks > 1
            self.counts["prefills_at_boundary"] += length == request.prompt_tokens and at_boundary
        return decodes
