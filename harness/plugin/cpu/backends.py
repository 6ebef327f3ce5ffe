"""vLLM attention backends around the two kernels of harness.kv.attention."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from harness.kv.attention import GatherPlan, PageListPlan, Scoring, Span, write

PAGED_KERNEL_BLOCK_TOKENS = 16


@dataclass  # Not frozen, since vLLM adds an attribute for chunked local attention.
class PageLists:
    """A batch as FlashInfer takes it: per sequence, its pages and how full the last one is."""

    query_starts: list[int]
    pages: list[torch.Tensor]
    last_page_tokens: list[int]
    plans: dict[int | None, GatherPlan | PageListPlan] = field(default_factory=dict)

    def spans(self, block_tokens: int) -> list[Span]:
        rows = zip(self.query_starts, self.query_starts[1:], self.pages, self.last_page_tokens, strict=False)
        return [
            Span(start, end - start, pages, (len(pages) - 1) * block_tokens + min(last, block_tokens))
            for start, end, pages, last in rows
        ]


class PageListBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PageLists:
        batch, block_tokens = common_attn_metadata, self.kv_cache_spec.block_size
        lengths = batch.seq_lens[: batch.num_reqs].tolist()
        table = batch.block_table_tensor.long()
        return PageLists(
            query_starts=batch.query_start_loc_cpu.tolist(),
            pages=[table[row, : -(-length // block_tokens)] for row, length in enumerate(lengths)],
            last_page_tokens=[(length - 1) % block_tokens + 1 for length in lengths],
        )


class SdpaImpl(AttentionImpl):
    kernel: ClassVar[type[GatherPlan | PageListPlan]] = GatherPlan
    sinks: torch.Tensor | None = None
    scoring: Scoring | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *_: Any,
        sinks: torch.Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **__: Any,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap:
            self.scoring = Scoring(logits_soft_cap, alibi_slopes, use_alibi_sqrt)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype, self.window = num_kv_heads, kv_cache_dtype, sliding_window
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        write(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PageLists | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        plans, block_tokens = attn_metadata.plans, kv_cache.shape[2]
        if self.window not in plans:  # Planned once per step, for all layers.
            plans[self.window] = self.kernel(attn_metadata.spans(block_tokens), block_tokens, self.window)
        sinks = () if self.sinks is None else (self.sinks,)  # A subclass's kernel need not take any.
        scoring = {"scoring": self.scoring} if self.scoring else {}
        plans[self.window].attend(query, kv_cache, self.scale, output, *sinks, **scoring)
        return output


class PagedImpl(SdpaImpl):
    kernel = PageListPlan


class SdpaBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SdpaImpl]:
        return SdpaImpl

    @staticmethod
    def get_builder_cls() -> type[PageListBuilder]:
        return PageListBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


class PagedBackend(SdpaBackend):
    @staticmethod
    def get_impl_cls() -> type[SdpaImpl]:
        return PagedImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGED_KERNEL_BLOCK_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC, KVCacheLayout.BLHNC)
