"""What drafts, adapters and a connector really did in the scheduler's steps."""

from collections.abc import Collection, Sequence

from harness.core.trace import TracerRequest
from harness.tracer import conditions as c


def accepted_drafts(drafts: Sequence[int], following: Sequence[int]) -> int | None:
    """None if the answer ended first, or if the scheduler had only placeholders, as it has when it runs ahead."""
    if min(drafts, default=0) < 0:
        return None
    for count, draft in enumerate(drafts):
        if count == len(following):
            return None
        if draft != following[count]:
            return count
    return len(drafts)


def draft_conditions(drafts: int, accepted: int | None, accepted_before: int | None, ends_a_block: bool) -> set[str]:
    """`accepted_before` is of the request's last step."""
    if not drafts:
        return {c.PLAIN_AFTER_ACCEPTED} if accepted_before else set()
    holds = {
        c.DRAFTS: True,
        c.ALL_ACCEPTED: accepted == drafts,
        c.SOME_ACCEPTED: 0 < (accepted or 0) < drafts,
        c.ALL_REJECTED: accepted == 0,
        c.DRAFTS_AFTER_ACCEPTED: bool(accepted_before),
        c.DRAFTS_ACROSS_BLOCKS: ends_a_block,
    }
    return {condition for condition, true in holds.items() if true}


def adapter_conditions(own: str | None, in_batch: Collection[str | None], work: str) -> set[str]:
    """None is the base model."""
    adapters = set(in_batch) - {None}
    holds = {
        c.ADAPTER: own is not None,
        c.ADAPTER_HIT: own is not None and work == c.AFTER_HIT,
        c.SEVERAL_ADAPTERS: len(adapters) > 1,
        c.ADAPTER_AND_BASE: bool(adapters) and None in in_batch,
    }
    return {condition for condition, true in holds.items() if true}


class PoolContents:
    """What each block was last handed out for. A hit in a block that held something else was loaded from outside."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.contents: dict[int, object] = {}

    def hand_out(
        self, request: TracerRequest, sequence: Sequence[int], table: Sequence[int], first_new: int, hit_tokens: int
    ) -> set[str]:
        """Notes the blocks of `table` from `first_new` on, and returns the conditions that its hits meet."""
        loaded = []
        for place, block in enumerate(table[first_new:], first_new):
            end = (place + 1) * self.block_tokens
            content = (request.salt, request.adapter, place, tuple(sequence[end - self.block_tokens : end]))
            if block and end <= hit_tokens:  # Block 0 is a placeholder.
                loaded.append(self.contents.get(block) != content)
            self.contents[block] = content
        if not any(loaded):
            return set()
        return {c.LOADED} if loaded[0] else {c.LOADED, c.LOADED_AFTER_HIT}
