"""Sizes a cache from transformers' reading of config.json, for `plan` where vLLM is not installed.

It takes full and windowed attention, DeepSeek's MLA and five hybrids. It refuses any other key that could change
a cache. Add no model here: with vLLM installed, `plan` asks vLLM.
"""

import re
from dataclasses import replace
from typing import Any

from harness.kinds.attention import AttentionLayer
from harness.kinds.base import Layer, Workers
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.mla import MlaLayer
from harness.kv import planner
from harness.models.config import ModelFile, has_task, load_config
from harness.models.shapes import CACHE_DTYPE_BYTES, DTYPE_BYTES, ModelCache, Serving, UnknownCache

UNCONFIRMED = "vLLM is not installed, so it did not confirm these sizes."
ASSUMED_MAX_TOKENS = 2048  # vLLM takes this for a model that states no limit.
MAY_CHANGE_CACHE = re.compile(
    r"window|swa_|block_type|pattern|per_layer|block_configs|chunk_attention|attention_chunk|kv_|head_dim|index_"
    r"|sparse_att|encoder|compression_config|target_layer|cache_dtype|ssm_dtype|cross_attention|bidirectional"
    r"|attention_other|num_query_groups|multi_query_"
)
OF_STATES = re.compile(r"mamba|ssm|state_size|^linear_|^conv_|lru_")
# Draft layers, query heads and rotations are not cached. vLLM does not read the last two, which are MLC's.
LEAVES_CACHE_ALONE = re.compile(
    r"^mtp_|qkv|^qk_head_dim$|^num_attention_heads_per_layer$|rope|^max_window_layers$|^use_sliding_window$"
    r"|^(context|sliding)_window_size$"
)
SIZE_KEYS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "layer_types")


class _Keys:
    """Gives a config's values, and remembers which were never asked for."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.config = load_config(file)
        self.unread = {key for key, value in self.config.to_dict().items() if value}
        if "per_layer_config" in self.unread:  # transformers then refuses to give a size for all layers.
            raise UnknownCache("it has per_layer_config")

    def get(self, key: str) -> Any:
        self.unread.discard(key)
        return getattr(self.config, key, None)

    def size(self, key: str) -> int:
        value = self.get(key)
        if type(value) is not int or value < 1:
            raise self.file.refusal(key, f"{key} must be a positive whole number, not {value!r}")
        return value

    def size_or(self, key: str, default: int) -> int:
        return self.size(key) if self.get(key) else default


def _attention(keys: _Keys) -> AttentionLayer | MlaLayer:
    heads = keys.size("num_attention_heads")
    if keys.config.model_type in ("deepseek_v2", "deepseek_v3"):
        keys.get("head_dim")
        latent = (keys.size("kv_lora_rank"), keys.size("qk_rope_head_dim"))
        return MlaLayer(heads, *latent, keys.size("qk_nope_head_dim"), keys.size("v_head_dim"))
    kv_heads = keys.size_or("num_key_value_heads", heads)
    if keys.get("new_decoder_architecture"):  # Falcon and GPT-BigCode have keys of their own.
        kv_heads = keys.size("num_kv_heads")
    elif keys.get("multi_query"):
        kv_heads = 1
    if keys.config.model_type == "falcon":
        keys.get("num_kv_heads")
    head_size = keys.size_or("head_dim", keys.size("hidden_size") // heads)
    if not head_size:
        raise keys.file.refusal("hidden_size", "hidden_size is smaller than num_attention_heads")
    return AttentionLayer(heads, kv_heads, head_size, keys.size_or("v_head_dim", head_size))


def _state(keys: _Keys) -> Mamba2Layer | DeltaNetLayer | None:
    match keys.config.model_type:
        case "granitemoehybrid" | "falcon_h1":
            channels = keys.size_or("mamba_d_ssm", keys.size("mamba_expand") * keys.size("hidden_size"))
            heads = keys.size("mamba_n_heads")
            sizes = map(keys.size, ("mamba_d_state", "mamba_n_groups", "mamba_d_conv"))
            return Mamba2Layer(heads, channels // heads, *sizes)
        case "mamba2":
            return Mamba2Layer(*map(keys.size, ("num_heads", "head_dim", "state_size", "n_groups", "conv_kernel")))
        case "nemotron_h":
            names = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
            return Mamba2Layer(*map(keys.size, names))
        case "qwen3_next":
            names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
            return DeltaNetLayer(*(keys.size(f"linear_{name}") for name in names))
    return None


def _layers(keys: _Keys, state: Layer | None) -> list[Layer]:
    count = keys.size("num_hidden_layers")
    if state and keys.config.model_type == "mamba2":
        return [state] * count
    full = _attention(keys)
    if state and keys.config.model_type == "falcon_h1":
        return [full, state] * count

    by_name: dict[str, list[Layer]] = {"attention": [full], "full_attention": [full], "mlp": [], "moe": []}
    usual = "full_attention"
    if keys.get("sliding_window") and isinstance(full, AttentionLayer):
        without_current_token = keys.config.model_type in ("cohere2", "cohere2_moe")
        by_name["sliding_attention"] = [replace(full, window=keys.size("sliding_window") + without_current_token)]
        usual = "sliding_attention"
    if state:
        by_name |= {"mamba": [state], "linear_attention": [state]}
    names = keys.get("layers_block_type") or keys.get("layer_types")
    if names:  # It says all that a pattern could.
        keys.unread = {key for key in keys.unread if not key.endswith("_pattern") and not key.startswith("index_")}
    layers = []
    for name in names or [usual] * count:
        if name not in by_name:
            raise UnknownCache(f"it has layers of the kind {name!r}")
        layers += by_name[name]
    return layers


def _refuse_what_was_passed_over(keys: _Keys, has_states: bool) -> None:
    config = keys.config
    values = keys.file.values
    is_contrastive = has_task(config.model_type.partition("_text")[0], "ZERO_SHOT_IMAGE_CLASSIFICATION")
    is_encoder = has_task(config.model_type, "MASKED_LM") or keys.get("is_causal") is False
    if is_encoder or is_contrastive or values.get("is_encoder_decoder") or not hasattr(config, "vocab_size"):
        raise UnknownCache(f"a {config.model_type} model is no decoder of text")
    if config.model_type != values["model_type"] and "text_config" not in values:
        for key in SIZE_KEYS:  # transformers may take its defaults for a multimodal model's sizes.
            if values.get(key) not in (None, getattr(config, key, None)):
                raise UnknownCache(f"transformers does not read its {key}")
    if config.model_type == "gemma":  # PaliGemma's prompt is cached all the same.
        keys.get("use_bidirectional_attention")
    for key in sorted(keys.unread):
        may_change_cache = MAY_CHANGE_CACHE.search(key) or (OF_STATES.search(key) and not has_states)
        if may_change_cache and not LEAVES_CACHE_ALONE.search(key):
            raise UnknownCache(f"it has {key}")


def _checkpoint_cache_dtype(file: ModelFile) -> str:
    """Quantised weights leave the cache alone, unless the checkpoint has a scheme for it too."""
    quantization = file.values.get("quantization_config") or {}
    stated = quantization | (quantization.get("quantization") or {})
    schemes = [value for key, value in stated.items() if "kv_cache" in key and value]
    if not schemes:
        return "auto"
    scheme = schemes[0]
    is_fp8 = str(scheme).lower() == "fp8"
    if isinstance(scheme, dict):
        is_fp8 = scheme.get("type") == "float" and scheme.get("num_bits") == 8 and scheme.get("dynamic") is False
    if is_fp8 and "modelopt" in f"{quantization.get('quant_method')} {quantization.get('producer')}":
        return "fp8_e4m3"
    if is_fp8 and quantization.get("quant_method") == "compressed-tensors" and "kv_lora_rank" not in file.values:
        return "fp8"
    raise UnknownCache("its quantization_config has an unusual scheme for the cache")


def _state_bytes(layer: Mamba2Layer | DeltaNetLayer, serving: Serving) -> int:
    if isinstance(layer, Mamba2Layer):
        groups, state_size = layer.groups, layer.state_size
    else:
        groups, state_size = layer.key_heads, layer.key_size
    elements = layer.state_elements // serving.tp
    channels = elements // state_size + 2 * max(groups // serving.tp, 1) * state_size
    convolution_bytes = channels * (layer.conv_size - 1) * DTYPE_BYTES[serving.dtype]
    return convolution_bytes + elements * DTYPE_BYTES[serving.state_dtype]


def cache_without_vllm(file: ModelFile, serving: Serving, kernel_block_tokens: int) -> ModelCache:
    """Raises UnknownCache for whatever only vLLM can tell, and CannotSplit."""
    keys = _Keys(file)
    state = _state(keys)
    is_float16 = (file.values.get("dtype") or file.values.get("torch_dtype")) == "float16"
    serving = serving.resolved(
        dtype="float16" if is_float16 else "bfloat16",  # vLLM serves a float32 checkpoint in half precision.
        kv_cache_dtype=_checkpoint_cache_dtype(file) if serving.kv_cache_dtype == "auto" else "auto",
        state_dtype=keys.get("mamba_ssm_cache_dtype") or "auto",
    )
    if serving.state_dtype not in DTYPE_BYTES:
        raise file.refusal("mamba_ssm_cache_dtype", f"mamba_ssm_cache_dtype cannot be {serving.state_dtype!r}")
    layers = sorted(_layers(keys, state), key=lambda layer: layer == state)
    _refuse_what_was_passed_over(keys, has_states=state is not None)

    element_bytes = CACHE_DTYPE_BYTES[serving.kv_cache_dtype]
    attention = []
    states_bytes = []
    for layer in layers:
        layer.check_workers(Workers(serving.tp))
        if isinstance(layer, AttentionLayer):
            elements = max(layer.kv_heads // serving.tp, 1) * (layer.head_size + layer.value_size)
            attention.append(planner.AttentionSize(elements * element_bytes, layer.window))
        elif isinstance(layer, MlaLayer):  # Every device keeps the whole latent.
            attention.append(planner.AttentionSize((layer.latent_size + layer.rope_size) * element_bytes))
        elif state:
            states_bytes.append(_state_bytes(state, serving))
    return ModelCache(
        model_type=file.values["model_type"],
        serving=serving,
        stock=planner.stock(planner.CacheShape(tuple(attention), tuple(states_bytes)), kernel_block_tokens),
        names=tuple(layer.NAME for layer in layers),
        is_plain=not any(isinstance(layer, MlaLayer) for layer in layers),
        max_tokens=keys.size_or("max_position_embeddings", ASSUMED_MAX_TOKENS),
        source="config.json",
        notes=(UNCONFIRMED,),
    )
