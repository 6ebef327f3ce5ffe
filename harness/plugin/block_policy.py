"""Applies the planner's policies inside vLLM, to each worker's block size and to the cache groups."""

import os
from dataclasses import replace
from typing import Any

from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayout, MambaSpec
from vllm.v1.worker.utils import select_common_block_size

from harness.kv import planner
from harness.kv.geometry import Unsupported
from harness.kv.packing import LayerShare, pack
from harness.plugin import settings
from harness.plugin.versions import adapter

logger = init_logger("vllm.kvharness")
version = adapter()
VersionWorker: Any = version.Worker

Specs = dict[str, Any]  # By name, what each layer declares of its cache: see harness.plugin.versions.


def _is_state(layer: Any) -> bool:
    return isinstance(version.spec_of(layer), MambaSpec)


def shape_of(specs: Specs) -> planner.CacheShape:
    attention, states_bytes = [], []
    for layer in specs.values():
        spec = version.spec_of(layer)
        if _is_state(layer):
            states_bytes.append(spec.state_content_size_bytes)
        elif version.is_plain_attention(layer):
            attention.append(
                planner.AttentionSize(spec.page_size_bytes // spec.block_size, version.window_tokens(layer))
            )
        else:
            raise Unsupported(f"the block policies cannot plan for {version.kind_of(layer)}; use block_policy=stock")
    return planner.CacheShape(tuple(attention), tuple(states_bytes))


def _attention_backends(vllm_config: Any, specs: Specs) -> list[Any]:
    layers = vllm_config.compilation_config.static_forward_context
    return list({layers[name].get_attn_backend() for name in specs if not _is_state(specs[name])})


def _kernel_block_tokens(vllm_config: Any, specs: Specs) -> int:
    backends = _attention_backends(vllm_config, specs)
    sizes = [[getattr(size, "base", size) for size in b.get_supported_kernel_block_sizes()] for b in backends]
    return max(map(min, sizes), default=1)


def _plan(policy: str, vllm_config: Any, specs: Specs, requested_tokens: int) -> planner.Plan:
    shape, kernel_tokens = shape_of(specs), _kernel_block_tokens(vllm_config, specs)
    if policy == "manual":
        try:
            return planner.manual(shape, requested_tokens, kernel_tokens)
        except ValueError as error:
            raise Unsupported(str(error)) from error
    step_tokens = max(kernel_tokens, requested_tokens)  # As under vLLM's rule, --block-size sets the step.
    if policy == "aggregate":
        return planner.aggregate(shape, step_tokens)
    mix = os.getenv(settings.LENGTHS)
    lengths = planner.parse_lengths(mix) if mix else planner.typical_lengths(vllm_config.model_config.max_model_len)
    return planner.least_waste(shape, lengths, step_tokens)


def _apply(policy: str, vllm_config: Any, specs: Specs, requested_tokens: int) -> bool:
    """Replaces the block size that vLLM chose for `specs`. False if the policy keeps vLLM's."""
    if policy not in planner.POLICIES:
        raise ValueError(f"unknown {settings.BLOCK_POLICY} '{policy}'; valid: {', '.join(planner.POLICIES)}")
    if policy == "stock" or not any(map(_is_state, specs.values())):
        return False
    plan = _plan(policy, vllm_config, specs, requested_tokens)
    if not plan.packed:
        logger.info("Block policy %s keeps vLLM's rule: %s.", policy, plan.reason)
        return False
    cache = vllm_config.cache_config
    if version.ssm_cache_mode(cache) == "all":
        raise Unsupported("SSM cache mode 'all' ties the block to the scan's chunk size; use block_policy=stock")
    if vllm_config.parallel_config.pipeline_parallel_size > 1:
        raise Unsupported("pipeline stages would each plan a block size of their own; use block_policy=stock")
    pages_bytes = tuple(layer.page_bytes for layer in plan.layers if layer.block_tokens is None)
    cache.mamba_page_size_padded = None if pages_bytes == plan.shape.states_bytes else max(pages_bytes)
    cache.block_size = plan.block_tokens
    if version.ssm_cache_mode(cache) == "align":
        cache.mamba_block_size = plan.block_tokens
    logger.info("Block policy %s sets the block size to %d tokens.", policy, plan.block_tokens)
    return True


def _spanning_layouts(supported: list[str]) -> list[str]:
    """A state can span several layers' pages only where a block keeps them side by side."""
    layouts = [KVCacheLayout[name] for name in supported]
    spanning = [layout.name for layout in layouts if layout.is_block_outermost and layout.is_block_compact]
    requested = os.getenv("VLLM_KV_CACHE_LAYOUT")
    if not spanning or (requested and requested not in spanning):
        raise Unsupported(
            f"layout {requested or ', '.join(supported)} keeps layers apart, so a state cannot span their pages. "
            f"Use {' or '.join(f'layout={name}' for name in spanning) or 'another backend'}, or block_policy=stock"
        )
    return spanning


class BlockPolicyWorker(VersionWorker):
    block_policy = "stock"
    states_span_layers = False

    def init_device(self) -> None:
        # vLLM raises the block size once the model is loaded, and its default differs between versions.
        cache = self.cache_config
        self.requested_block_tokens = (
            cache.block_size if cache.user_specified_block_size else planner.KERNEL_BLOCK_TOKENS
        )
        super().init_device()

    def get_kv_cache_spec(self) -> Specs:
        specs = super().get_kv_cache_spec()
        self.block_policy = os.getenv(settings.BLOCK_POLICY, "stock")
        self.states_span_layers = _apply(self.block_policy, self.vllm_config, specs, self.requested_block_tokens)
        if not self.states_span_layers:
            return specs
        # A windowed layer would otherwise choose a block size of its own.
        specs = {name: version.for_packing(layer) for name, layer in super().get_kv_cache_spec().items()}
        for name, layer in specs.items():
            if version.window_tokens(layer):
                spec = replace(version.spec_of(layer), block_size=self.cache_config.block_size)
                specs[name] = version.with_spec(layer, spec)
        return specs

    def get_supported_kv_cache_layouts(self) -> list[str]:
        supported = super().get_supported_kv_cache_layouts()
        return _spanning_layouts(supported) if self.states_span_layers else supported

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self.states_span_layers and os.getenv(settings.ALLOCATOR) != "integrated":
            block_tokens = self.cache_config.block_size
            backends = _attention_backends(self.vllm_config, version.declared_layers(self.model_runner))
            if select_common_block_size(block_tokens, backends) != block_tokens:
                raise Unsupported(
                    f"this backend splits a block of {block_tokens} tokens, and vLLM's create_kv_cache_views "
                    "cannot split pages that lie side by side; use allocator=integrated"
                )
        super().initialize_from_config(kv_cache_config)


def _share_of_block(layer: Any) -> LayerShare:
    spec = version.spec_of(layer)
    return LayerShare(spec.page_size_bytes, None if _is_state(layer) else spec.block_size, version.window_tokens(layer))


def packed_groups(specs: Specs) -> list[Any]:
    names, groups = list(specs), pack([_share_of_block(layer) for layer in specs.values()])
    return [version.group_of({names[index]: specs[names[index]] for index in indices}) for indices in groups]


def install() -> None:
    """Call in every process: the engine core forms the groups, and a worker does to profile its graphs."""
    stock_groups = version.GROUPING_MODULE._get_packed_kv_cache_groups

    def groups(vllm_config: Any, specs: Specs) -> list[Any] | None:
        hybrid = set(map(_is_state, specs.values())) == {True, False}
        spanning = vllm_config.cache_config.get_resolved_kv_cache_layout().is_block_outermost
        return packed_groups(specs) if hybrid and spanning else stock_groups(vllm_config, specs)

    version.GROUPING_MODULE._get_packed_kv_cache_groups = groups
