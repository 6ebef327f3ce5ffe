"""Lists the wrong pages, or writes to them."""

from typing import Any

import torch

from harness.plugin.faults.base import GroupFault, Write

BATCH_MULTIPLE_TOKENS = 8


class ChunkOffset(GroupFault):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.chunk_ends: set[tuple[int, int]] = set()

    def _end(self, row: int, tokens: int) -> tuple[int, int]:
        return int(self.table[row, self.pages(tokens) - 1]), tokens

    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        prefills = [row for row in self.rows if row.query_tokens > 1]
        for row in prefills:
            context = row.tokens - row.query_tokens
            if context and self._end(row.index, context) in self.chunk_ends:
                lengths[row.index] = row.query_tokens
        self.chunk_ends = {self._end(row.index, row.tokens) for row in prefills}


class WindowSpan(GroupFault):
    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        for row in self.rows:
            unread = self.pages(row.tokens) - self.pages(self.window or row.tokens)
            if row.query_tokens == 1 and unread > 0:
                table[row.index, :-unread] = self.table[row.index, unread:]
                lengths[row.index] -= unread * self.block_tokens


class PaddingWrite(GroupFault):
    survives_replay = False

    def writes(self, write: Write) -> list[Write]:
        """Also writes the padding rows, which hold a copy of the batch's last real row."""
        tokens = self.rows[-1].query_end if self.rows else 0  # Under CUDA graphs, the slots are padded already.
        if tokens % BATCH_MULTIPLE_TOKENS == 0:
            return [write]
        last = tokens - 1
        slot = torch.full_like(write.slots[:1], len(write.cache) * self.block_tokens - 1)
        return [write, Write(write.key[last : last + 1], write.value[last : last + 1], write.cache, slot)]


class StaleTableTail(GroupFault):
    survives_replay = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.never_cleared: dict[int, list[int]] = {}
        self.strays: list[tuple[int, int]] = []

    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        self.strays = []
        for row in self.rows:
            own = table[row.index, : self.pages(row.tokens)].tolist()
            tail = self.never_cleared.get(row.index, [])[len(own) :]
            self.never_cleared[row.index] = own + tail
            if tail and tail[0] not in own and row.query_tokens >= self.block_tokens and len(self.rows) > 1:
                self.strays.append((row.query_end, tail[0]))

    def writes(self, write: Write) -> list[Write]:
        offsets = torch.arange(self.block_tokens, device=write.slots.device)
        rows = [(slice(end - self.block_tokens, end), page) for end, page in self.strays]
        strays = [
            Write(write.key[r], write.value[r], write.cache, page * self.block_tokens + offsets) for r, page in rows
        ]
        return [write, *strays]
