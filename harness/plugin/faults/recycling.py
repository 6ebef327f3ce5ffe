"""Injects mistakes that are harmless until a page holds what an earlier owner left in it."""

from typing import Any

import torch

from harness.plugin.faults.base import GroupFault, Write


class _OnRecycledPages(GroupFault):
    """Tracks the pages that were filled once and have since been started again."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.filled: set[int] = set()
        self.recycled: set[int] = set()
        self.just_recycled: list[int] = []

    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        self.just_recycled = []
        for row in self.rows:
            pages, context = table[row.index, : self.pages(row.tokens)].tolist(), row.tokens - row.query_tokens
            self.just_recycled += self.filled.intersection(pages[self.pages(context) :])
            self.filled.update(pages[context // self.block_tokens : row.tokens // self.block_tokens])
        self.recycled.update(self.just_recycled)


class DirtyTail(_OnRecycledPages):
    survives_replay = False

    def writes(self, write: Write) -> list[Write]:
        write.cache[self.just_recycled] = float("nan")
        return [write]

    def after_read(self, cache: torch.Tensor, output: torch.Tensor) -> None:
        """Adds the tail's term of the weighted sum, at weight zero."""
        for row in self.rows:
            if used := row.tokens % self.block_tokens:
                tail = cache[self.table[row.index, self.pages(row.tokens) - 1], :, used:]
                output[row.query_end - row.query_tokens : row.query_end] += (tail.float() * 0).sum().to(output.dtype)


class ExtraPage(_OnRecycledPages):
    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        super().edit_batch(table, lengths)
        for row in self.rows:
            pages, rest = divmod(row.tokens, self.block_tokens)
            if row.query_tokens == 1 and not rest and pages < table.shape[1]:
                last = int(table[row.index, pages - 1])
                if last in self.recycled:
                    table[row.index, pages] = (last + 1) % self.kernel_blocks
                    lengths[row.index] += self.block_tokens
