"""Puts a fault between vLLM's batch and a backend's metadata, or on a kernel's view of the cache.

These places are the same for every backend that writes its cache in `do_kv_cache_update`, CUDA's included.

A replayed CUDA graph runs no Python, and reads the addresses that it saw when it was captured. Metadata is built
before each replay, so edits of a batch reach it as long as they stay at one address. A changed view is captured.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup

from harness.kv.geometry import Unsupported


@dataclass(frozen=True)
class Write:
    key: torch.Tensor
    value: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor


@dataclass(frozen=True)
class BatchRow:
    index: int
    query_end: int
    query_tokens: int
    tokens: int


class _FixedCopy:
    """Copies a per-request tensor, always to the same address."""

    def __init__(self, max_requests: int) -> None:
        self.max_requests = max_requests
        self.buffers: dict[torch.Size, torch.Tensor] = {}

    def of(self, source: torch.Tensor) -> torch.Tensor:
        row_shape = source.shape[1:]
        if row_shape not in self.buffers:
            with torch.inference_mode(False):  # It is written to both inside and outside that mode.
                self.buffers[row_shape] = source.new_zeros(max(self.max_requests, len(source)), *row_shape)
        return self.buffers[row_shape][: len(source)].copy_(source)


class GroupFault:
    """Acts on one attention group. Each hook changes nothing until a subclass overrides it."""

    survives_replay = True  # False if `writes` or `after_read` differs from step to step.

    def __init__(self, spec: AttentionSpec, kernel_block_tokens: int, blocks: int) -> None:
        self.spec, self.block_tokens = spec, kernel_block_tokens
        self.split = spec.block_size // kernel_block_tokens
        self.kernel_blocks = blocks * self.split
        self.window: int | None = getattr(spec, "sliding_window", None)
        self.rows: list[BatchRow] = []
        self.table = torch.empty(0, 0)

    def builder_block_tokens(self) -> int:
        return self.block_tokens

    def edit_batch(self, table: torch.Tensor, lengths: torch.Tensor) -> None:
        """Edits the reader's copy of the block table and the sequence lengths in place."""

    def writes(self, write: Write) -> list[Write]:
        return [write]

    def reader_view(self, cache: torch.Tensor) -> torch.Tensor:
        return cache

    def after_read(self, cache: torch.Tensor, output: torch.Tensor) -> None:
        pass

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    @classmethod
    def install(cls) -> None:
        create = AttentionGroup.create_metadata_builders

        def create_faulty(group: Any, vllm_config: Any, device: Any, kernel_block_size: Any = None, **kw: Any) -> None:
            create(group, vllm_config, device, kernel_block_size, **kw)
            if not isinstance(group.kv_cache_spec, AttentionSpec):
                return
            if not cls.survives_replay and vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
                raise Unsupported("a full CUDA graph would skip this fault; use piecewise graphs, or none")
            spec = group.kv_cache_spec
            fault = cls(spec, kernel_block_size or spec.block_size, vllm_config.cache_config.num_gpu_blocks or 1)
            for builder in group.metadata_builders:
                fault._resize_builder(builder)
                fault._wrap_builder(builder, vllm_config.scheduler_config.max_num_seqs)
            if cls._sits_on_the_kernels():
                for name in group.layer_names:
                    fault._wrap_kernels(vllm_config.compilation_config.static_forward_context[name].impl)

        AttentionGroup.create_metadata_builders = create_faulty

    @classmethod
    def _sits_on_the_kernels(cls) -> bool:
        hooks = ("writes", "reader_view", "after_read")
        return any(getattr(cls, hook) is not getattr(GroupFault, hook) for hook in hooks)

    def _resize_builder(self, builder: Any) -> None:
        """Changes a finished builder's block size, since FlashInfer's refuses to be constructed with a large page."""
        block_tokens = self.builder_block_tokens()
        if block_tokens == self.block_tokens:
            return
        builder.kv_cache_spec = builder.kv_cache_spec.copy_with_new_block_size(block_tokens)
        for name in vars(builder).keys() & {"page_size", "block_size"}:
            setattr(builder, name, block_tokens)

    def _wrap_builder(self, builder: Any, max_requests: int) -> None:
        build = builder.build
        table_copy = _FixedCopy(max_requests)
        lengths_copy = _FixedCopy(max_requests)

        def build_faulty(common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
            batch = copy(common_attn_metadata)
            starts, lengths = batch.query_start_loc_cpu.tolist(), batch.seq_lens[: batch.num_reqs].tolist()
            self.rows = [BatchRow(i, starts[i + 1], starts[i + 1] - starts[i], n) for i, n in enumerate(lengths) if n]
            self.table = batch.block_table_tensor
            batch.block_table_tensor = table_copy.of(self.table)
            batch.seq_lens = lengths_copy.of(batch.seq_lens)
            self.edit_batch(batch.block_table_tensor, batch.seq_lens)
            if batch.seq_lens[: batch.num_reqs].tolist() != lengths:
                batch.seq_lens_cpu_upper_bound = batch.seq_lens.cpu()
                batch.max_seq_len = max(batch.max_seq_len, int(batch.seq_lens.max()))
            return build(common_prefix_len, batch, *args, **kwargs)

        builder.build = build_faulty
        builder.supports_update_block_table = False  # Or one group's metadata would be reused for another.

    def _wrap_kernels(self, impl: Any) -> None:
        if hasattr(impl, "forward_mqa"):
            raise Unsupported("this fault needs keys and values in the cache, where MLA has a latent")
        if not hasattr(impl, "do_kv_cache_update"):
            raise Unsupported("this fault needs a backend that writes its cache in do_kv_cache_update")
        # From the class, so that the throwaway pool of a profiling run leaves no wrapper behind.
        update, forward = type(impl).do_kv_cache_update, type(impl).forward

        def update_faulty(layer: Any, key: Any, value: Any, cache: Any, slots: Any) -> None:
            for write in self.writes(Write(key, value, cache, slots)):
                update(impl, layer, write.key, write.value, write.cache, write.slots)

        def forward_faulty(layer: Any, query: Any, key: Any, value: Any, cache: Any, metadata: Any, **kw: Any) -> Any:
            if metadata is None:
                return forward(impl, layer, query, key, value, cache, metadata, **kw)
            result = forward(impl, layer, query, key, value, self.reader_view(cache), metadata, **kw)
            self.after_read(cache, kw["output"])
            return result

        impl.do_kv_cache_update, impl.forward = update_faulty, forward_faulty
