"""A stand-in for the part of vLLM's OffloadingConnector that copies pages on CUDA streams.

Which blocks are stored, found and loaded, and when, is still decided by vLLM's own code.
"""

import ctypes
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.base import CanonicalKVCaches, GPULoadStoreSpec, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from harness.kv.geometry import Unsupported


class CopyingWorker(OffloadingWorker):
    """Copies at once, and reports that when it is next asked."""

    def __init__(self, caches: CanonicalKVCaches, blocks: int) -> None:
        self.layers_by_group = caches.group_data_refs
        self.pool = [each.tensor.view(torch.int8).view(-1, each.page_size_bytes) for each in caches.tensors]
        self.offloaded = [pages.new_empty(blocks, pages.shape[1]) for pages in self.pool]
        self.finished: list[TransferResult] = []

    def _places(self, in_pool: GPULoadStoreSpec, offloaded: Any) -> Iterator[tuple[int, Any, Any]]:
        """For each layer: which tensor holds it, and its pages' content in the pool and outside."""
        sizes = list(in_pool.group_sizes)
        pool_ids = torch.tensor(in_pool.block_ids, dtype=torch.long).split(sizes)
        offloaded_ids = torch.tensor(offloaded.block_ids, dtype=torch.long).split(sizes)
        for group, layers in enumerate(self.layers_by_group):
            for layer in layers:
                content = slice(layer.page_size_bytes)
                yield layer.tensor_idx, (pool_ids[group], content), (offloaded_ids[group], content)

    def submit_store(self, job_id: int, src_spec: GPULoadStoreSpec, dst_spec: Any) -> bool:
        for tensor, inside, outside in self._places(src_spec, dst_spec):
            self.offloaded[tensor][outside] = self.pool[tensor][inside]
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id: int, src_spec: Any, dst_spec: GPULoadStoreSpec) -> bool:
        for tensor, inside, outside in self._places(dst_spec, src_spec):
            self.pool[tensor][inside] = self.offloaded[tensor][outside]
        self.finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished = self.finished
        self.finished = []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        pass


class AddressCopyingWorker(CopyingWorker):
    """vLLM 0.35 gives the pages' addresses in place of block ids: by group, then layer, then block."""

    def _pages(self, in_pool: Any, offloaded: Any) -> Iterator[tuple[int, int, int]]:
        """For each page: its address in the pool, its address outside, and its bytes."""
        pages = zip(in_pool.ptrs.tolist(), in_pool.sizes.tolist(), strict=True)
        offloaded_ids = torch.tensor(offloaded.block_ids, dtype=torch.long).split(list(in_pool.group_block_counts))
        for layers, block_ids in zip(self.layers_by_group, offloaded_ids, strict=True):
            for layer, block_id in product(layers, block_ids.tolist()):
                inside, size = next(pages)
                yield inside, self.offloaded[layer.tensor_idx][block_id].data_ptr(), size

    def submit_store(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        for inside, outside, size in self._pages(src_spec, dst_spec):
            ctypes.memmove(outside, inside, size)
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        for inside, outside, size in self._pages(dst_spec, src_spec):
            ctypes.memmove(inside, outside, size)
        self.finished.append(TransferResult(job_id, True))
        return True


def _get_worker(spec: Any, caches: CanonicalKVCaches) -> OffloadingWorker:
    if spec.blocks_per_chunk != 1:
        raise Unsupported("the CPU platform offloads single blocks alone")
    worker = AddressCopyingWorker if hasattr(base, "DevicePointers") else CopyingWorker
    return worker(caches, spec.num_chunks)


def install() -> None:
    CPUOffloadingSpec.get_worker = _get_worker
