"""Adapts to vLLM 0.35, 0.36 and any newer version.

The V1 runner is gone, and a layer is a spec together with the manager of its blocks.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils import system_utils
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, KVCacheSpec
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.utils import AttentionGroup, prepare_kernel_block_sizes

from harness.kv.geometry import Unsupported
from harness.plugin import settings
from harness.plugin.cpu import batch_ops, offloading, ops, sampler_ops

RUNNER_MODULES = ("vllm.v1.worker.gpu.attn_utils", "vllm.v1.worker.cpu.attn_utils")
GROUPING_MODULE = kv_cache_planning
SPREADS_PADDING = True


class Worker(gpu_worker.Worker):
    """Subclasses override `get_kv_cache_spec`, as on 0.30."""

    def get_kv_cache_spec(self) -> dict[str, KVCacheLayerConfig]:
        return super().get_kv_cache_layer_configs()

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return self.get_kv_cache_spec()

    def extensible_kv_cache_unsupported_reason(self) -> str | None:
        """On CUDA vLLM reserves addresses for the pool and settles its size later, unless a worker objects."""
        if os.getenv(settings.ALLOCATOR) == "integrated" or os.getenv(settings.FAULT):
            return "kvharness's allocator and faults need a pool of a fixed size"
        return super().extensible_kv_cache_unsupported_reason()


def declared_layers(runner: Any) -> dict[str, KVCacheLayerConfig]:
    return runner.get_kv_cache_layer_configs()


def spec_of(layer: KVCacheLayerConfig) -> KVCacheSpec:
    return layer.spec


def with_spec(layer: KVCacheLayerConfig, spec: KVCacheSpec) -> KVCacheLayerConfig:
    return replace(layer, spec=spec)


def kind_of(layer: KVCacheLayerConfig) -> str:
    return f"{type(layer.spec).__name__} under {layer.manager_cls.__name__}"


def is_plain_attention(layer: KVCacheLayerConfig) -> bool:
    return type(layer.spec) is AttentionSpec and layer.manager_cls in (FullAttentionManager, SlidingWindowManager)


def window_tokens(layer: KVCacheLayerConfig | KVCacheGroup) -> int | None:
    return layer.manager_config.params.sliding_window if issubclass(layer.manager_cls, SlidingWindowManager) else None


def for_packing(layer: KVCacheLayerConfig) -> KVCacheLayerConfig:
    """vLLM would round a block up to whole kernel pages, for a way of splitting it that the policies never use."""
    rounded = isinstance(layer.spec.block_stride_alignment, MultipleOf)
    return with_spec(layer, replace(layer.spec, block_stride_alignment=None)) if rounded else layer


def group_of(layers: dict[str, KVCacheLayerConfig]) -> KVCacheGroup:
    return KVCacheGroup.from_layers(layers)


def layer_specs(group: KVCacheGroup) -> dict[str, KVCacheSpec]:
    return group.kv_cache_specs


def ssm_cache_mode(cache_config: Any) -> str:
    return "align" if cache_config.enable_prefix_caching else "none"


def install_allocator(runner_module: ModuleType, allocate_kv_cache: Callable[..., Any]) -> None:
    def allocate_own_buffer(*args: Any, allocate: Any = None) -> Any:
        if allocate is not None:
            raise Unsupported("vLLM brings a buffer of its own here; use allocator=stock")
        return allocate_kv_cache(*args)

    def kernel_block_sizes(kv_cache_config: Any, attn_groups: Any) -> list[int]:
        """vLLM splits no block whose pages it places side by side. Here the placement is not vLLM's."""
        return prepare_kernel_block_sizes(replace(kv_cache_config, kv_cache_tensors=[]), attn_groups)

    vars(runner_module).update(allocate_kv_cache=allocate_own_buffer, prepare_kernel_block_sizes=kernel_block_sizes)


def _show_faults_the_window() -> None:
    """Faults read the window from the spec, where 0.30 has it."""
    create = AttentionGroup.create_metadata_builders

    def create_with_window(group: Any, *args: Any, kv_cache_group: KVCacheGroup, **kw: Any) -> None:
        group.kv_cache_spec = replace(group.kv_cache_spec)
        object.__setattr__(group.kv_cache_spec, "sliding_window", window_tokens(kv_cache_group))
        create(group, *args, kv_cache_group=kv_cache_group, **kw)

    AttentionGroup.create_metadata_builders = create_with_window


def install_fault(inject: Callable[[], None]) -> None:
    """The wrapper lies around the fault's own."""
    inject()
    _show_faults_the_window()


def prepare_cpu_process() -> None:
    # Importing vLLM counts the CUDA devices, after which it would not fork. No CUDA is used here.
    system_utils.cuda_is_in_bad_fork = lambda: False
    ops.install()
    ops.stand_in(*batch_ops.OPS, *sampler_ops.OPS)


def prepare_cpu_runner(runner: Any) -> None:
    for layer in runner.compilation_config.static_forward_context.values():
        # Our scan keeps no state from inside a chunk. The scheduler then ends chunks at the blocks to be cached.
        if isinstance(layer, MambaBase):
            layer.get_cache_checkpoint_alignment = lambda: None
    if runner.vllm_config.kv_transfer_config:
        offloading.install()
