"""A cache from transformers' reading of config.json, for `plan` where neither our table nor vLLM can size it.

It takes full and windowed attention, and the hybrids of the table. Any other key that could change a cache is refused.
"""

import re
from dataclasses import replace
from typing import Any

from harness.models.common import COMMON, MAY_CHANGE_CACHE, OF_DRAFT_LAYERS, Keys, model_of
from harness.models.config import ModelFile, has_task, known_spelling, load_config
from harness.models.layers import AttentionLayer, Layer, ModelLayers, UnknownCache

UNCONFIRMED = "vLLM is not installed, so it did not confirm these sizes."
HYBRIDS = ("granitemoehybrid", "falcon_h1", "mamba2", "qwen3_next")
OF_STATES = re.compile(r"mamba|ssm|state_size|^linear_|^conv_|lru_")
OF_OTHER_ATTENTION = re.compile(r"cross_attention|bidirectional|attention_other|num_query_groups|multi_query_")
# Scores, query heads, MLPs and rotations are not cached. The last three are MLC's, which vLLM does not read.
LEAVES_CACHE_ALONE = re.compile(
    r"softcap|sink|qkv_bias|clip_qkv|^mlp_layer_types$|^num_attention_heads_per_layer$|rope"
    r"|^(context_window_size|sliding_window_size|attention_sink_size)$"
)
# These choose or size the layers of some kind, and layer_types says which kinds there are.
BEHIND_LAYER_TYPES = re.compile(r"sliding_window_pattern$|^max_window_layers$|^use_sliding_window$|^index_")
SIZE_KEYS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "layer_types")
WINDOW_WITHOUT_CURRENT_TOKEN = ("cohere2", "cohere2_moe")


def _require_decoder(config: Any) -> None:
    is_masked = has_task(config.model_type, "MASKED_LM")
    is_contrastive = has_task(config.model_type.partition("_text")[0], "ZERO_SHOT_IMAGE_CLASSIFICATION")
    if is_masked or is_contrastive or not hasattr(config, "vocab_size"):
        raise UnknownCache(f"a {config.model_type} model is no decoder of text")


def _require_stated_sizes(file: ModelFile, config: Any) -> None:
    """transformers may pass over a multimodal model's sizes, and take its defaults, unless they are nested."""
    if config.model_type == file.values["model_type"] or "text_config" in file.values:
        return
    for key in SIZE_KEYS:
        if file.values.get(key) not in (None, getattr(config, key, None)):
            raise UnknownCache(f"transformers does not read its {key}")


def _kv_heads(keys: Keys, heads: int) -> int:
    """Falcon and GPT-BigCode have keys of their own."""
    keys.unread.discard("num_kv_heads")
    if keys.get("new_decoder_architecture"):
        return keys.size("num_kv_heads")
    if keys.get("multi_query"):
        return 1
    if keys.get("model_type") != "falcon" and keys.get("num_kv_heads") not in (None, heads):
        keys.expect("num_kv_heads", keys.get("num_key_value_heads"))
    return keys.size("num_key_value_heads", if_null=heads)


def _attention_layers(keys: Keys) -> list[Layer]:
    count = keys.size("num_hidden_layers")
    heads = keys.size("num_attention_heads")
    head_size = keys.size("head_dim") if keys.or_default("head_dim") else keys.size("hidden_size") // heads
    if not head_size:
        raise keys.file.refusal("hidden_size", "hidden_size is smaller than num_attention_heads")
    keys.expect("v_head_dim", head_size)
    full = AttentionLayer(heads, _kv_heads(keys, heads), head_size, head_size)
    kinds = {"attention": full, "full_attention": full}
    usual_kind = "full_attention"
    if keys.get("sliding_window"):
        current_token = keys.get("model_type") in WINDOW_WITHOUT_CURRENT_TOKEN
        kinds["sliding_attention"] = replace(full, window=keys.size("sliding_window") + current_token)
        usual_kind = "sliding_attention"

    names = keys.or_default("layer_types") or [usual_kind] * count
    if not isinstance(names, list) or len(names) != count:
        raise keys.file.refusal("layer_types", f"layer_types must list the {count} layers of num_hidden_layers")
    for name in names:
        if str(name) not in kinds:
            raise UnknownCache(f"it has layers of the kind {name}")
    return [kinds[name] for name in names]


def _refuse_unread_keys(keys: Keys, is_hybrid: bool) -> None:
    if not keys.get("sliding_window"):
        keys.unread.discard("max_window_layers")
    if keys.get("model_type") == "gemma":  # In PaliGemma, whose prompt is cached all the same.
        keys.unread.discard("use_bidirectional_attention")
    for key in sorted(keys.unread):
        if not keys.file.values[key] or key.startswith(OF_DRAFT_LAYERS) or LEAVES_CACHE_ALONE.search(key):
            continue
        if keys.get("layer_types") and BEHIND_LAYER_TYPES.search(key):
            continue
        if MAY_CHANGE_CACHE.search(key) or OF_OTHER_ATTENTION.search(key) or (OF_STATES.search(key) and not is_hybrid):
            raise UnknownCache(f"it has {key}")


def unconfirmed_layers(file: ModelFile, cache_dtype_given: bool) -> ModelLayers:
    """Enough for sizes, but not for a tracer: sinks and soft caps are left out. Raises UnknownCache."""
    if not known_spelling(file.values["model_type"]):
        raise UnknownCache(f"transformers does not know the model_type {file.values['model_type']!r}")
    config = load_config(str(file.path))
    _require_decoder(config)
    _require_stated_sizes(file, config)
    values = config.to_dict()
    for key in ("dtype", "torch_dtype", "quantization_config", "is_encoder_decoder"):  # A multimodal model's own.
        values[key] = file.values.get(key) or values.get(key)
    if cache_dtype_given:
        del values["quantization_config"]
    keys = Keys(replace(file, values=values), config)
    keys.expect("is_causal", True)
    is_hybrid = config.model_type in HYBRIDS
    build = COMMON[config.model_type][1] if is_hybrid else _attention_layers
    model = model_of(keys, build(keys))
    _refuse_unread_keys(keys, is_hybrid)
    return model
