"""Released functions that `plan` no longer uses: a cache worked out from a transformers configuration."""

import re
from typing import Any

from harness.kv.planner import Attention, CacheShape
from harness.models.shapes import CACHE_DTYPE_BYTES, DTYPE_BYTES, Serving, shard
from harness.util.errors import UsageError

FULL_LAYERS = ("attention", "full_attention", "hybrid")
WINDOWED_LAYERS = ("sliding_attention",)
STATE_LAYERS = ("mamba", "linear_attention", "hybrid")
OTHER_CACHE_KEY = re.compile(
    r"mamba|ssm|state_size|^linear_|^conv_|lru_|kv_lora_rank|kv_shared|global_head_dim|^swa_|v_head_dim"
)


def default_dtype(config: Any) -> str:
    """vLLM serves a float32 checkpoint in half precision unless told otherwise."""
    return "float16" if str(config.dtype).endswith(".float16") else "bfloat16"


def _size(config: Any, key: str, fallback: int | None = None) -> int:
    value = getattr(config, key, None)
    value = fallback if value is None else value
    if type(value) is not int or value < 1:
        raise UsageError(f"config.json: {key} must be a positive whole number, not {value!r}")
    return value


def _mamba2(config: Any, tp: int) -> tuple[int, int]:
    """Elements in one device's convolution state and recurrent state."""
    keys: tuple[str, ...] = ("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv")
    if config.model_type == "mamba2":
        keys = ("num_heads", "head_dim", "state_size", "n_groups", "conv_kernel")
    heads, head_size, state_size, groups, kernel = (_size(config, key) for key in keys)
    channels = shard(heads, tp, "SSM heads") * head_size
    groups = shard(groups, tp, "SSM groups", replicable=groups == 1)
    return (channels + 2 * groups * state_size) * (kernel - 1), channels * state_size


def _gated_delta_net(config: Any, tp: int) -> tuple[int, int]:
    key_heads = shard(_size(config, "linear_num_key_heads"), tp, "linear key heads")
    value_heads = shard(_size(config, "linear_num_value_heads"), tp, "linear value heads")
    key_size, channels = _size(config, "linear_key_head_dim"), value_heads * _size(config, "linear_value_head_dim")
    return (channels + 2 * key_heads * key_size) * (_size(config, "linear_conv_kernel_dim") - 1), channels * key_size


STATE_ELEMENTS = {
    "granitemoehybrid": _mamba2,
    "falcon_h1": _mamba2,
    "mamba2": _mamba2,
    "qwen3_next": _gated_delta_net,
}


def _layer_types(config: Any) -> list[str]:
    layers = _size(config, "num_hidden_layers")
    if config.model_type == "mamba2":
        return ["mamba"] * layers
    usual = WINDOWED_LAYERS if getattr(config, "sliding_window", None) else FULL_LAYERS
    types = list(getattr(config, "layer_types", None) or [usual[0]] * layers)
    if len(types) != layers:
        raise UsageError(f"config.json: layer_types lists {len(types)} layers, num_hidden_layers says {layers}")
    known: tuple[str, ...] = FULL_LAYERS + WINDOWED_LAYERS
    if config.model_type in STATE_ELEMENTS:
        known, strange = known + STATE_LAYERS, []
    else:
        strange = [key for key, value in config.to_dict().items() if value and OTHER_CACHE_KEY.search(key)]
    if strange := strange + [kind for kind in types if kind not in known]:
        raise UsageError(
            f"cannot size the cache of a {config.model_type} model (it has {strange[0]}). "
            f"Known: plain and sliding-window attention, {', '.join(STATE_ELEMENTS)}"
        )
    return types


def _token_bytes(config: Any, serving: Serving) -> int:
    heads = _size(config, "num_attention_heads")
    shard(heads, serving.tp, "attention heads")
    kv_heads = 1 if getattr(config, "multi_query", False) else _size(config, "num_key_value_heads", heads)
    if getattr(config, "new_decoder_architecture", False):
        kv_heads = _size(config, "num_kv_heads")
    head_size = _size(config, "head_dim", _size(config, "hidden_size") // heads)
    local_heads = shard(kv_heads, serving.tp, "KV heads", replicable=True)
    return 2 * local_heads * head_size * CACHE_DTYPE_BYTES[serving.kv_cache_dtype]


def cache_shape(config: Any, serving: Serving) -> CacheShape:
    attention, states_bytes = [], []
    for kind in _layer_types(config):
        if kind in FULL_LAYERS + WINDOWED_LAYERS:
            window_tokens = _size(config, "sliding_window") if kind in WINDOWED_LAYERS else None
            attention.append(Attention(_token_bytes(config, serving), window_tokens))
        if kind in STATE_LAYERS:
            convolution, recurrent = STATE_ELEMENTS[config.model_type](config, serving.tp)
            states_bytes.append(convolution * DTYPE_BYTES[serving.dtype] + recurrent * DTYPE_BYTES[serving.state_dtype])
    return CacheShape(tuple(attention), tuple(states_bytes))
