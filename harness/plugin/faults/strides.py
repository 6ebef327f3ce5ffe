"""Makes the writer and the reader disagree about units, strides or order."""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.worker.worker_base import WorkerBase

from harness.plugin.faults.base import GroupFault, Write


class KernelBlockSize(GroupFault):
    def builder_block_tokens(self) -> int:
        return self.spec.block_size


class PaddedPageStride(GroupFault):
    def reader_view(self, cache: torch.Tensor) -> torch.Tensor:
        stride = cache.stride(0) * self.spec.unpadded_page_size_bytes // self.spec.page_size_bytes
        return cache.as_strided(cache.shape, (stride, *cache.stride()[1:]))


class KernelBlockStride(GroupFault):
    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        """Reads the addresses of a stride `split` times too long, folded back into the layer's memory."""
        table.mul_(self.split).remainder_(self.kernel_blocks)


class LayoutSwap(GroupFault):
    def writes(self, write: Write) -> list[Write]:
        _, heads, tokens, width = write.cache.shape
        block_stride, head_stride, token_stride, _ = write.cache.stride()
        swapped = (width, heads * width) if head_stride > token_stride else (tokens * width, width)
        return [replace(write, cache=write.cache.as_strided(write.cache.shape, (block_stride, *swapped, 1)))]


class OffsetWrap(GroupFault):
    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        """Wraps at the last power of two that leaves a tenth of the pool above it, in place of 2^31 or 2^32."""
        stride_bytes = self.spec.page_size_bytes // self.split
        limit_bytes = 1 << ((self.kernel_blocks * stride_bytes * 9 // 10).bit_length() - 1)
        table.copy_(table.long() * stride_bytes % limit_bytes // stride_bytes)


class RowStride(GroupFault):
    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        if not (self.window and self.rows):
            return
        width = self.pages(max(row.tokens for row in self.rows))
        narrow = table[: len(self.rows), :width].flatten().clone()
        old_offsets = torch.arange(len(self.rows))[:, None] * table.stride(0) + torch.arange(width)
        table[: len(self.rows), :width] = narrow[old_offsets.to(table.device) % len(narrow)]


def lose_layout_declaration() -> None:
    def default_layouts(worker: Any) -> list[str]:
        return [layout.name for layout in get_supported_kv_cache_layouts([])]

    WorkerBase.get_supported_kv_cache_layouts = default_layouts
