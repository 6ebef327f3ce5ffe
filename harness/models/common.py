"""The caches of the commonest architectures, as vLLM's model code builds them, straight from config.json.

This spares the start of vLLM, and serves where it is not installed. It passes over no key that looks as if it could
change the cache, and takes what a file leaves out from transformers. A test holds each entry equal to vLLM's answer.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.models.config import ModelFile, load_config
from harness.models.layers import AttentionLayer, DeltaNetLayer, Layer, Mamba2Layer, MlaLayer, ModelLayers, UnknownCache

MAY_CHANGE_CACHE = re.compile(
    r"window|swa_|layer_types|block_type|pattern|per_layer|block_configs|causal|chunk_attention|attention_chunk|sink"
    r"|softcap|kv_|head_dim|index_|sparse_att|encoder|compression_config|target_layer|cache_dtype|ssm_dtype"
)
OF_DRAFT_LAYERS = "mtp_"
ASSUMED_MAX_TOKENS = 2048  # By vLLM, of a model that states no limit.
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "seq_len")
ROPES_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
ATTENTION_NAMES = ("attention", "full_attention", "*")
STATE_NAMES = ("mamba", "linear_attention", "M")
UNCACHED_NAMES = ("mlp", "moe", "-", "E")


class Keys:
    """A config's values. It remembers which were asked for. `filled_in` is transformers' configuration, if at hand."""

    def __init__(self, file: ModelFile, filled_in: Any = None) -> None:
        self.file = file
        self._filled_in = filled_in
        self.unread = {key for key, value in file.values.items() if value is not None}

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.file.values.get(key, default)

    def or_default(self, key: str) -> Any:
        """Takes seconds if the file does not state the key."""
        if key in self.file.values:
            return self.get(key)
        if self._filled_in is None:
            self._filled_in = load_config(str(self.file.path))
        return getattr(self._filled_in, key, None)

    def size(self, key: str, if_null: int | None = None) -> int:
        value = self.or_default(key)
        if value is None and if_null:
            return if_null
        if type(value) is not int or value < 1:
            raise self.file.refusal(key, f"{key} must be a positive whole number, not {value!r}")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.get(key) else None

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.file.refusal(key, f"{key} must be a JSON object")
        return value

    def expect(self, key: str, expected: object) -> None:
        if self.get(key) not in (None, expected):
            raise UnknownCache(f"its {key} is not the usual one")


def _attention(keys: Keys, head_size: int | None = None, window: int | None = None) -> AttentionLayer:
    heads = keys.size("num_attention_heads")
    kv_heads = keys.size("num_key_value_heads", if_null=heads)
    head_size = head_size or keys.size("hidden_size") // heads
    if not head_size:
        raise keys.file.refusal("hidden_size", "hidden_size is smaller than num_attention_heads")
    return AttentionLayer(heads, kv_heads, head_size, head_size, window)


def _in_order(keys: Keys, key: str, attention: Layer, state: Layer) -> list[Layer]:
    """The layers that `key` lists by name."""
    names = keys.or_default(key)
    if not names or not isinstance(names, list | str):
        raise keys.file.refusal(key, f"{key} must list the layers")
    count = keys.optional_size("num_hidden_layers") or len(names)
    if len(names) != count:
        raise keys.file.refusal(key, f"{key} lists {len(names)} layers, num_hidden_layers says {count}")
    layers = []
    for name in names:
        if name in ATTENTION_NAMES:
            layers.append(attention)
        elif name in STATE_NAMES:
            layers.append(state)
        elif name not in UNCACHED_NAMES:
            raise keys.file.refusal(key, f"this model has no layer of the kind {name!r}")
    return layers


def _llama(keys: Keys) -> list[Layer]:
    layer = _attention(keys, keys.optional_size("head_dim"), keys.optional_size("sliding_window"))
    return [layer] * keys.size("num_hidden_layers")


def _mistral(keys: Keys) -> list[Layer]:
    window = keys.size("sliding_window") if keys.or_default("sliding_window") else None
    return [_attention(keys, keys.optional_size("head_dim"), window)] * keys.size("num_hidden_layers")


def _qwen(keys: Keys, head_size: int | None = None) -> list[Layer]:
    count = keys.size("num_hidden_layers")
    keys.expect("use_sliding_window", False)
    keys.expect("layer_types", ["full_attention"] * count)
    keys.unread -= {"sliding_window", "max_window_layers"}  # Without use_sliding_window they mean nothing.
    return [_attention(keys, head_size)] * count


def _qwen3(keys: Keys) -> list[Layer]:
    return _qwen(keys, keys.size("head_dim") if keys.or_default("head_dim") else None)


def _gpt_oss(keys: Keys) -> list[Layer]:
    count = keys.size("num_hidden_layers")
    keys.expect("layer_types", (["sliding_attention", "full_attention"] * count)[:count])
    full = replace(_attention(keys, keys.size("head_dim")), sinks=True)
    windowed = replace(full, window=keys.size("sliding_window"))
    layers: list[Layer] = [windowed, full]
    return (layers * count)[:count]


def _deepseek(keys: Keys) -> list[Layer]:
    if 0 in (keys.get("qk_nope_head_dim"), keys.get("qk_rope_head_dim")):
        raise UnknownCache("its attention is not the usual MLA")
    keys.unread -= {"head_dim", "qk_head_dim"}  # transformers derives them, and vLLM's MLA reads neither.
    layer = MlaLayer(
        heads=keys.size("num_attention_heads"),
        latent_size=keys.size("kv_lora_rank"),
        rope_size=keys.size("qk_rope_head_dim"),
        nope_size=keys.size("qk_nope_head_dim"),
        value_size=keys.size("v_head_dim"),
    )
    return [layer] * keys.size("num_hidden_layers")


def _mamba2(keys: Keys, channels: int) -> Mamba2Layer:
    heads = keys.size("mamba_n_heads")
    if channels % heads or keys.get("mamba_d_head", "auto") not in ("auto", channels // heads):
        raise keys.file.refusal("mamba_d_head", f"mamba_n_heads times mamba_d_head must be the {channels} channels")
    return Mamba2Layer(
        heads=heads,
        head_size=channels // heads,
        state_size=keys.size("mamba_d_state"),
        groups=keys.size("mamba_n_groups"),
        conv_size=keys.size("mamba_d_conv"),
    )


def _granite_hybrid(keys: Keys) -> list[Layer]:
    state = _mamba2(keys, keys.size("mamba_expand") * keys.size("hidden_size"))
    return _in_order(keys, "layer_types", _attention(keys), state)


def _falcon_h1(keys: Keys) -> list[Layer]:
    if keys.or_default("mamba_d_ssm") is None:
        channels = keys.size("mamba_expand") * keys.size("hidden_size")
    else:
        channels = keys.size("mamba_d_ssm")
    pair: list[Layer] = [_attention(keys, keys.optional_size("head_dim")), _mamba2(keys, channels)]
    return pair * keys.size("num_hidden_layers")


def _only_mamba2(keys: Keys) -> list[Layer]:
    state = Mamba2Layer(
        heads=keys.size("num_heads"),
        head_size=keys.size("head_dim"),
        state_size=keys.size("state_size"),
        groups=keys.size("n_groups"),
        conv_size=keys.size("conv_kernel"),
    )
    keys.expect("intermediate_size", state.heads * state.head_size)
    return [state] * keys.size("num_hidden_layers")


def _nemotron_h(keys: Keys) -> list[Layer]:
    attention = _attention(keys, keys.size("head_dim"), keys.optional_size("sliding_window"))
    state = Mamba2Layer(
        heads=keys.size("mamba_num_heads"),
        head_size=keys.size("mamba_head_dim"),
        state_size=keys.size("ssm_state_size"),
        groups=keys.size("n_groups"),
        conv_size=keys.size("conv_kernel"),
    )
    key = "hybrid_override_pattern" if keys.get("hybrid_override_pattern") else "layers_block_type"
    return _in_order(keys, key, attention, state)


def _qwen3_next(keys: Keys) -> list[Layer]:
    keys.unread -= {"use_sliding_window", "sliding_window"}  # vLLM gives none of its layers a window.
    attention = _attention(keys, keys.size("head_dim"))
    state = DeltaNetLayer(
        key_heads=keys.size("linear_num_key_heads"),
        heads=keys.size("linear_num_value_heads"),
        key_size=keys.size("linear_key_head_dim"),
        value_size=keys.size("linear_value_head_dim"),
        conv_size=keys.size("linear_conv_kernel_dim"),
    )
    if keys.get("layer_types"):
        return _in_order(keys, "layer_types", attention, state)
    keys.expect("full_attention_interval", 4)
    count = keys.size("num_hidden_layers")
    layers: list[Layer] = [state, state, state, attention]
    return (layers * count)[:count]


# By model_type: the architecture, which is what vLLM goes by, and its layers.
COMMON: dict[str, tuple[str, Callable[[Keys], list[Layer]]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "mistral": ("MistralForCausalLM", _mistral),
    "mixtral": ("MixtralForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _qwen),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3),
    "gpt_oss": ("GptOssForCausalLM", _gpt_oss),
    "deepseek_v2": ("DeepseekV2ForCausalLM", _deepseek),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _deepseek),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _granite_hybrid),
    "falcon_h1": ("FalconH1ForCausalLM", _falcon_h1),
    "mamba2": ("Mamba2ForCausalLM", _only_mamba2),
    "nemotron_h": ("NemotronHForCausalLM", _nemotron_h),
    "qwen3_next": ("Qwen3NextForCausalLM", _qwen3_next),
}


def _kv_cache_dtype(keys: Keys) -> str:
    """Quantised weights leave the cache alone, unless the checkpoint has a scheme for it too."""
    quantization = keys.section("quantization_config")
    method = str(quantization.get("quant_method"))
    stated = quantization.get("quantization", quantization)
    if not isinstance(stated, dict):
        raise keys.file.refusal("quantization", "quantization must be a JSON object")
    schemes = [value for key, value in (quantization | stated).items() if "kv_cache" in key and value]
    if not schemes:
        return "auto"
    scheme = schemes[0]
    is_fp8 = str(scheme).lower() == "fp8"
    if isinstance(scheme, dict):
        is_fp8 = scheme.get("type") == "float" and scheme.get("num_bits") == 8 and scheme.get("dynamic") is False
    by_modelopt = method.startswith("modelopt")
    if isinstance(producer := quantization.get("producer"), dict) and producer.get("name") == "modelopt":
        by_modelopt = by_modelopt or ("quantization" in quantization and stated.get("quant_algo") in ("FP8", "NVFP4"))
    if is_fp8 and len(schemes) == 1 and by_modelopt:
        return "fp8_e4m3"
    if is_fp8 and method == "compressed-tensors" and keys.get("kv_lora_rank") is None:
        return "fp8"
    raise UnknownCache("its quantization_config has an unusual scheme for the cache")


def _max_tokens(keys: Keys) -> int:
    stated = [length for length in map(keys.optional_size, LENGTH_KEYS) if length]
    length = keys.optional_size("model_max_length") or min(stated, default=0)
    length = length or keys.or_default("max_position_embeddings") or ASSUMED_MAX_TOKENS
    rope = keys.section("rope_scaling") or keys.section("rope_parameters")
    factor = rope.get("factor")
    is_scaled = rope.get("rope_type", rope.get("type")) in ROPES_ALREADY_SCALED
    if not is_scaled and isinstance(factor, int | float) and 1 < factor < 2**20:
        return int(length * factor)
    return length


def _state_dtype(keys: Keys) -> str:
    if keys.get("model_type") != "nemotron_h":
        return "auto"
    dtype = keys.get("mamba_ssm_cache_dtype", "float32")
    if dtype not in ("auto", "float32", "float16", "bfloat16"):
        raise keys.file.refusal("mamba_ssm_cache_dtype", f"mamba_ssm_cache_dtype cannot be {dtype!r}")
    return str(dtype)


def model_of(keys: Keys, layers: list[Layer]) -> ModelLayers:
    is_float16 = (keys.get("dtype") or keys.get("torch_dtype")) == "float16"
    return ModelLayers(
        layers=tuple(layers),
        dtype="float16" if is_float16 else "bfloat16",  # vLLM serves a float32 checkpoint in half precision.
        max_tokens=_max_tokens(keys),
        kv_cache_dtype=_kv_cache_dtype(keys),
        state_dtype=_state_dtype(keys),
    )


def common_layers(file: ModelFile) -> ModelLayers:
    """Raises UnknownCache for whatever only vLLM can tell."""
    keys = Keys(file)
    model_type = keys.get("model_type")
    if model_type not in COMMON:
        raise UnknownCache(f"its model_type is {model_type}")
    architecture, build = COMMON[model_type]
    if keys.get("text_config") is not None and "model_type" not in keys.section("text_config"):
        raise file.refusal("text_config", f"a {model_type} model has no such nested configuration")
    keys.expect("text_config", None)
    keys.expect("architectures", [architecture])
    keys.expect("is_causal", True)
    model = model_of(keys, build(keys))
    for key in sorted(keys.unread - {"qkv_bias"}):
        if MAY_CHANGE_CACHE.search(key) and not key.startswith(OF_DRAFT_LAYERS):
            raise UnknownCache(f"it has {key}")
    return model
