"""vLLM's steps from a built model to the groups of its pool, in both versions."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.worker.gpu import attn_utils

from harness.plugin.versions import HAS_V1_RUNNER, adapter

version = adapter()


def declared_layers(config: Any) -> dict[str, Any]:
    """By name, what each layer declares of its cache, once vLLM has chosen the block size."""
    current_platform.update_block_size_for_backend(config)
    if HAS_V1_RUNNER:
        return attn_utils.get_kv_cache_spec(config)
    return attn_utils.get_kv_cache_layer_configs(config)


def chunk_tokens(layer: Any) -> int | None:
    return getattr(layer if HAS_V1_RUNNER else layer.manager_config.params, "attention_chunk_size", None)


def cache_groups(config: Any, layers: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
    """Each group's specs by layer name, and the bytes of one block of the pool."""
    modules = config.compilation_config.static_forward_context
    backends = dict.fromkeys(modules[name].get_attn_backend() for name in layers)
    layouts = [layout.name for layout in get_supported_kv_cache_layouts(backends)]
    resolve_kv_cache_layout(config, [layouts], list(layers.values()))
    planning = version.GROUPING_MODULE
    if HAS_V1_RUNNER:
        groups = planning.get_kv_cache_groups(config, dict(layers))
        block_bytes = planning._pool_bytes_per_block(groups)
    else:
        groups = planning.get_global_kv_cache_groups(config, [layers])
        block_bytes = planning._pool_bytes_per_block(config, groups)
    return [version.layer_specs(group) for group in groups], block_bytes
