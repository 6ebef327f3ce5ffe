"""Defines attention backends that take every layer, keep what it was built with, and ask nothing of its cache."""

from typing import Any

from vllm.config import CacheConfig
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf


class Impl:
    is_sparse = False
    supports_quant_query_input = False
    dcp_world_size = 1

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *_: Any,
        sinks: Any = None,
        use_alibi_sqrt: bool = False,
        **options: Any,
    ) -> None:
        self.scale = scale
        self.logits_soft_cap = logits_soft_cap
        self.sinks = sinks
        self.alibi_slopes = alibi_slopes
        self.other_options = [name for name, value in options.items() if value is not None]


class SparseImpl(Impl):
    is_sparse = True
    supports_dense_mha_prefill = False


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return AttentionMetadataBuilder

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any) -> list[Any]:
        return [MultipleOf(CacheConfig.DEFAULT_BLOCK_SIZE)]


class MlaBackend(Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True


class SparseMlaBackend(MlaBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SparseImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
