"""Describes a built model's caches as plain data, which harness.models.answer reads."""

import re
from enum import Enum
from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.gpu import attn_utils

from harness.plugin.sizing.configs import Refused
from harness.plugin.versions import HAS_V1_RUNNER, adapter

version = adapter()

# These match the class of a spec (0.30) or of its manager (later versions).
GROWS_WITH_TOKENS = re.compile(r"(Sink)?FullAttention|MLAAttention|SlidingWindow(MLA)?|ChunkedLocalAttention")
ONE_BLOCK = re.compile(r"Mamba|CircularBuffer|KpoolTail")
CACHE_SCHEME = re.compile(r"'kv_cache_(scheme|quant_algo)': (?!None)")
SUBMODULE_DEPTH = 2
ROPE_PARAMETERS = 4  # Their place in the key under which vLLM keeps a rotary embedding.
Scalar = bool | int | float | str | None


def _declared_layers(config: Any) -> dict[str, Any]:
    """Returns, by name, what each layer declares of its cache, once vLLM has chosen the block size."""
    current_platform.update_block_size_for_backend(config)
    if HAS_V1_RUNNER:
        return attn_utils.get_kv_cache_spec(config)
    return attn_utils.get_kv_cache_layer_configs(config)


def _chunk_tokens(layer: Any) -> int | None:
    return getattr(layer if HAS_V1_RUNNER else layer.manager_config.params, "attention_chunk_size", None)


def _cache_groups(config: Any, layers: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
    """Returns each group's specs by layer name, and the bytes of one block of the pool."""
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


def _management(layer: Any) -> str:
    return re.sub(r"(Spec|Manager)$", "", version.kind_of(layer).split()[-1])


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _copy(module: Any, depth: int = SUBMODULE_DEPTH) -> dict[str, Any]:
    """Copies a module as harness.kinds.base.Built describes it."""
    attributes = dict(vars(module))
    for registry in ("_modules", "_parameters", "_buffers"):
        attributes |= attributes.pop(registry, {})
    copied: dict[str, Any] = {}
    for name, value in attributes.items():
        is_plain_list = isinstance(value, list | tuple) and all(isinstance(item, Scalar) for item in value)
        if isinstance(value, Enum):
            copied[name] = value.name
        elif isinstance(value, Scalar) or is_plain_list:
            copied[name] = value
        elif isinstance(value, torch.dtype):
            copied[name] = _dtype_name(value)
        elif isinstance(value, torch.Tensor):
            copied[name] = list(value.shape)
        elif depth and (isinstance(value, torch.nn.Module) or name == "impl"):
            copied[name] = _copy(value, depth - 1)
    for key, rotary in _ROPE_DICT.items():
        if rotary is module:
            copied["rope_parameters"] = dict(key[ROPE_PARAMETERS] or ())
    return copied | {"classes": [base.__name__ for base in type(module).__mro__]}


def _parents(model: Any) -> dict[Any, Any]:
    """Maps each module to the innermost one that holds it."""
    parents = {}
    for _, parent in model.named_modules(remove_duplicate=False):
        for child in parent.children():
            parents[child] = parent
    return parents


def _size(layer: Any) -> dict[str, Any]:
    spec = version.spec_of(layer)
    management = _management(layer)
    if isinstance(spec, MambaSpec):
        return {"state_bytes": spec.state_content_size_bytes}
    if ONE_BLOCK.fullmatch(management):
        return {"state_bytes": spec.unpadded_page_size_bytes}
    if not GROWS_WITH_TOKENS.fullmatch(management):
        raise Refused(f"what its {management} layers hold does not follow from a sequence's length")
    entry_tokens = max(int(spec.tokens_per_state), 1)
    return {
        "token_bytes": spec.unpadded_page_size_bytes * entry_tokens // spec.block_size,
        "window_tokens": version.window_tokens(layer),
        "chunk_tokens": _chunk_tokens(layer),
        "entry_tokens": entry_tokens,
    }


def _caches(config: Any, model: Any, declared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Describes, by name, each layer that keeps a cache or reads another's."""
    parents = _parents(model)
    caches = {}
    for name, module in config.compilation_config.static_forward_context.items():
        source = getattr(module, "kv_sharing_target_layer_name", None)
        layer = declared.get(source or name)
        if layer is None:
            continue
        caches[name] = {
            "name": name,
            "reads": source,
            "module": _copy(module),
            "parent": _copy(parents.get(module, module)),
            "spec": _management(layer),
            "size": _size(layer),
        }
    return caches


def describe(config: Any, model: Any, notes: list[str]) -> dict[str, Any]:
    declared = _declared_layers(config)
    if not declared:
        raise Refused("it keeps no cache")
    caches = _caches(config, model, declared)
    state_dtype = "auto"
    is_plain = True
    for layer in declared.values():
        spec = version.spec_of(layer)
        if isinstance(spec, MambaSpec):
            state_dtype = _dtype_name(spec.dtypes[-1])
        elif not version.is_plain_attention(layer):
            is_plain = False
    groups, block_bytes = _cache_groups(config, declared)
    for group, specs in enumerate(groups):
        for name, spec in specs.items():
            caches[name].update(group=group, page_bytes=spec.page_size_bytes, block_tokens=spec.block_size)

    cache_config = config.cache_config
    model_config = config.model_config
    quantization = str(getattr(model_config.hf_config, "quantization_config", ""))
    if cache_config.cache_dtype == "auto" and CACHE_SCHEME.search(quantization):
        notes.append("Its quantization_config names a scheme for the cache, which vLLM does not take up by itself.")
    return {
        "caches": list(caches.values()),
        "config": model_config.hf_text_config.to_dict(),
        "model_type": model_config.hf_text_config.model_type,
        "is_plain": is_plain,
        "block_tokens": cache_config.block_size,
        "block_bytes": block_bytes,
        "max_tokens": model_config.max_model_len,
        "dtype": _dtype_name(model_config.dtype),
        "kv_cache_dtype": cache_config.cache_dtype,
        "state_dtype": state_dtype,
        "state_dtype_setting": cache_config.mamba_ssm_cache_dtype,
        "takes_pipelines": model_config._model_info.supports_pp,
        "notes": notes,
    }
