"""Puts harness.kv in the place of vLLM's `allocate_kv_cache`, under every model runner."""

import sys
from collections import defaultdict
from weakref import WeakValueDictionary

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayout, KVCacheSpec

from harness.kv.geometry import Page, Stack, Unsupported, derive
from harness.kv.views import allocate
from harness.plugin.versions import adapter

version = adapter()
RUNNER_MODULES = version.RUNNER_MODULES
layer_specs = version.layer_specs

_handed_out: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


def install() -> None:
    """Replaces the function in each runner's module. The model runner has to exist first."""
    for name in RUNNER_MODULES:
        if name in sys.modules:
            version.install_allocator(sys.modules[name], allocate_kv_cache)


def owns(view: torch.Tensor) -> bool:
    address = view.untyped_storage().data_ptr()
    return any(ours.untyped_storage().data_ptr() == address for ours in _handed_out.values())


def page_of(spec: KVCacheSpec, kernel_block_tokens: int | None = None, interleave: bool = False) -> Page:
    if not spec.has_layer_views:
        raise Unsupported(f"{type(spec).__name__} lays out its own memory; use allocator=stock")
    kernel_block_tokens = getattr(spec, "storage_block_size", None) or kernel_block_tokens or spec.block_size
    return Page(
        heads=spec.num_heads,
        slots=spec.num_states,
        slot_bytes=spec.state_content_size_bytes,
        padded_bytes=spec.page_size_bytes,
        kernel_blocks=spec.block_size // kernel_block_tokens if isinstance(spec, AttentionSpec) else 1,
        interleave=interleave,
        spread_padding=version.SPREADS_PADDING,
    )


def allocate_kv_cache(
    kv_cache_config: KVCacheConfig,
    device: torch.device,
    layout: KVCacheLayout,
    kernel_block_sizes: list[int] | None = None,
) -> dict[str, torch.Tensor]:
    tensors = kv_cache_config.kv_cache_tensors
    if not tensors:
        return {}
    # Groups also list layers that borrow another layer's cache or have none.
    owners = {layer for tensor in tensors for layer in tensor.layers}
    kernel_tokens = dict(enumerate(kernel_block_sizes or ()))
    groups, dtypes = [], {}
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        stacks = defaultdict(list)
        for layer, spec in layer_specs(group).items():
            if layer in owners:
                stacks[spec].append(layer)
                dtypes[layer] = getattr(spec, "dtype", torch.int8)
        pages = {spec: page_of(spec, kernel_tokens.get(index), kv_cache_config.has_mamba_layers) for spec in stacks}
        groups.append([Stack(tuple(layers), pages[spec]) for spec, layers in stacks.items()])
    pool = derive(groups, layout.name, budget_bytes=tensors[0].size)
    if pool.blocks != kv_cache_config.num_blocks:
        raise Unsupported(
            f"the scheduler hands out {kv_cache_config.num_blocks} blocks where the budget holds {pool.blocks}: "
            "vLLM packs this model's cache in a way of its own; use allocator=stock"
        )
    views = allocate(pool, dtypes, device)
    _handed_out.update((id(view), view) for view in views.values())
    return views
