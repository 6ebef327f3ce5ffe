"""A built model's cache as plain data. harness.models.answer reads it."""

import re
from typing import Any

from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.kv_cache_interface import MambaSpec

from harness.plugin.sizing import pool
from harness.plugin.sizing.configs import Refused
from harness.plugin.versions import adapter

version = adapter()

STATE_NAMES = {"MAMBA1": "Mamba-1", "MAMBA2": "Mamba-2", "SHORT_CONV": "short convolution"}
# By the class of a spec (0.30) or of its manager (0.35).
GROWS_WITH_TOKENS = re.compile(r"(Sink)?FullAttention|MLAAttention|SlidingWindow(MLA)?|ChunkedLocalAttention")
CACHE_SCHEME = re.compile(r"'kv_cache_(scheme|quant_algo)': (?!None)")
ONE_BLOCK = re.compile(r"Mamba|CircularBuffer|KpoolTail")


def _management(layer: Any) -> str:
    return re.sub(r"(Spec|Manager)$", "", version.kind_of(layer).split()[-1])


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_mla(module: Any) -> bool:
    return hasattr(module, "kv_lora_rank") and hasattr(module, "qk_rope_head_dim")


def _is_delta_net(module: Any) -> bool:
    return hasattr(module, "num_k_heads") and hasattr(module, "num_v_heads")


def _name(module: Any, layer: Any) -> str:
    """The layer's kind, for people."""
    spec = version.spec_of(layer)
    class_name = type(module).__name__
    if isinstance(spec, MambaSpec):
        if spec.mamba_type.name in STATE_NAMES:
            return STATE_NAMES[spec.mamba_type.name]
        if class_name.startswith("Kimi"):
            return "Kimi delta attention"
        return "gated delta net" if _is_delta_net(module) else class_name
    if "Index" in class_name:
        return "sparse-attention index"
    if _is_mla(module):
        return "sparse MLA" if getattr(module, "use_sparse", False) else "MLA"
    return "attention" if isinstance(module, Attention) else class_name


def _geometry(module: Any, layer: Any) -> dict[str, Any] | None:
    """The name and fields of a record in harness.models.layers, if one describes the layer."""
    window = version.window_tokens(layer)
    chunk = pool.chunk_tokens(layer)
    if isinstance(module, Attention) and (version.is_plain_attention(layer) or chunk):
        return {
            "record": "AttentionLayer",
            "heads": module.num_heads,
            "kv_heads": module.num_kv_heads,
            "head_size": module.head_size,
            "value_size": module.head_size_v,
            "window": window,
            "sinks": getattr(module.impl, "sinks", None) is not None,
            "soft_cap": getattr(module.impl, "logits_soft_cap", None) or None,
            "chunk": chunk,
        }
    if _name(module, layer) == "MLA" and not window:
        return {
            "record": "MlaLayer",
            "heads": module.num_heads,
            "latent_size": module.kv_lora_rank,
            "rope_size": module.qk_rope_head_dim,
            "nope_size": module.qk_nope_head_dim,
            "value_size": module.v_head_dim,
        }
    if isinstance(module, MambaMixer2):
        return {
            "record": "Mamba2Layer",
            "heads": module.num_heads,
            "head_size": module.head_dim,
            "state_size": module.ssm_state_size,
            "groups": module.n_groups,
            "conv_size": module.conv_kernel_size,
        }
    if _is_delta_net(module):
        return {
            "record": "DeltaNetLayer",
            "key_heads": module.num_k_heads,
            "heads": module.num_v_heads,
            "key_size": module.head_k_dim,
            "value_size": module.head_v_dim,
            "conv_size": module.conv_kernel_size,
        }
    return None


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
        "chunk_tokens": pool.chunk_tokens(layer),
        "entry_tokens": entry_tokens,
    }


def _notes(config: Any, names: set[str]) -> list[str]:
    notes = []
    quantization = str(getattr(config.model_config.hf_config, "quantization_config", ""))
    if config.cache_config.cache_dtype == "auto" and CACHE_SCHEME.search(quantization):
        notes.append("Its quantization_config names a scheme for the cache, which vLLM does not take up by itself.")
    if "sparse MLA" in names and config.cache_config.cache_dtype in ("fp8", "fp8_e4m3"):
        notes.append("These are plain fp8 pages. FLASHMLA_SPARSE keeps fp8_ds_mla instead, whose tokens are larger.")
    return notes


def describe(config: Any, notes: list[str]) -> dict[str, Any]:
    modules = config.compilation_config.static_forward_context
    declared = pool.declared_layers(config)
    if not declared:
        raise Refused("it keeps no cache")
    layers: dict[str, dict[str, Any]] = {}
    state_dtypes = []
    for name, layer in declared.items():
        module = modules[name]
        layers[name] = {"name": _name(module, layer), "geometry": _geometry(module, layer), "size": _size(layer)}
        if isinstance(version.spec_of(layer), MambaSpec):
            state_dtypes += version.spec_of(layer).dtypes
    groups, block_bytes = pool.cache_groups(config, declared)
    for group, specs in enumerate(groups):
        for name, spec in specs.items():
            layers[name].update(group=group, page_bytes=spec.page_size_bytes, block_tokens=spec.block_size)
    is_plain = [isinstance(version.spec_of(x), MambaSpec) or version.is_plain_attention(x) for x in declared.values()]
    cache = config.cache_config
    return {
        "layers": list(layers.values()),
        "shared_layers": sum(bool(getattr(x, "kv_sharing_target_layer_name", None)) for x in modules.values()),
        "is_plain": all(is_plain),
        "block_tokens": cache.block_size,
        "block_bytes": block_bytes,
        "model_type": config.model_config.hf_text_config.model_type,
        "max_tokens": config.model_config.max_model_len,
        "dtype": _dtype_name(config.model_config.dtype),
        "kv_cache_dtype": cache.cache_dtype,
        "state_dtype": _dtype_name(state_dtypes[-1]) if state_dtypes else "auto",
        "state_dtype_setting": cache.mamba_ssm_cache_dtype,
        "notes": notes + _notes(config, {layer["name"] for layer in layers.values()}),
    }
