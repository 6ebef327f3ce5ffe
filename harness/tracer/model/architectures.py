"""For each mix of layers, the plainest published architecture that has it, as a config.json."""

from typing import Any

from harness.models.layers import AttentionLayer, DeltaNetLayer, Mamba2Layer, MlaLayer
from harness.tracer.model.attention import ROPE_THETA
from harness.tracer.model.spec import TracerSpec
from harness.tracer.model.tokens import VOCABULARY_SIZE

# So large that every RMS norm only divides by its square root. No layer can then move another through a norm.
NORM_EPSILON = 2.0**20
MLP_SIZE = 16  # Its weights are zero.

Config = dict[str, Any]
ROPE: Config = {"rope_type": "default", "rope_theta": ROPE_THETA}


class CannotMirror(Exception):
    """No architecture here has this mix of layers."""


def _named(architecture: str, model_type: str) -> Config:
    return {"architectures": [architecture], "model_type": model_type}


def _one_shape(layers: list[AttentionLayer]) -> Config:
    first = layers[0]
    shapes = {(layer.heads, layer.kv_heads, layer.head_size, layer.value_size) for layer in layers}
    if len(shapes) > 1 or first.value_size != first.head_size:
        raise CannotMirror("its attention layers differ in shape, beside layers or features that need one shape")
    return {"num_attention_heads": first.heads, "num_key_value_heads": first.kv_heads, "head_dim": first.head_size}


def _windows(layers: list[AttentionLayer]) -> Config:
    windows = {layer.window for layer in layers if layer.window}
    if len(windows) > 1:
        raise CannotMirror("its layers have windows of several sizes")
    kinds = ["sliding_attention" if layer.window else "full_attention" for layer in layers]
    return {"sliding_window": max(windows, default=None), "layer_types": kinds}


def _two_shapes(layers: list[AttentionLayer]) -> Config:
    """MiMo gives its window layers a shape of their own, and them alone sinks."""
    windowed = {layer for layer in layers if layer.window}
    full = {layer for layer in layers if not layer.window}
    if len(windowed) > 1 or len(full) > 1 or any(layer.sinks for layer in full):
        raise CannotMirror("its attention layers have more shapes than one with a window and one without")
    config = _named("MiMoV2FlashForCausalLM", "mimo_v2_flash") | _windows(layers)
    for prefix, layer in (("", (full or windowed).copy().pop()), ("swa_", (windowed or full).copy().pop())):
        config[f"{prefix}num_attention_heads"] = layer.heads
        config[f"{prefix}num_key_value_heads"] = layer.kv_heads
        config[f"{prefix}head_dim"] = layer.head_size
        config[f"{prefix}v_head_dim"] = layer.value_size
    return config | {
        "sliding_window_size": config["sliding_window"],
        "hybrid_layer_pattern": [int(bool(layer.window)) for layer in layers],
        "add_swa_attention_sink_bias": any(layer.sinks for layer in windowed),
        "moe_layer_freq": [0] * len(layers),
        "mlp_layer_types": ["dense"] * len(layers),
        "attention_value_scale": None,
        "layernorm_epsilon": NORM_EPSILON,
        "partial_rotary_factor": 1.0,
        "rope_parameters": dict.fromkeys(config["layer_types"], ROPE | {"partial_rotary_factor": 1.0}),
    }


def _attention_only(layers: list[AttentionLayer]) -> Config:
    shapes = {(layer.heads, layer.kv_heads, layer.head_size, layer.sinks) for layer in layers}
    first = layers[0]
    if len(shapes) > 1 or any(layer.value_size != layer.head_size for layer in layers):
        return _two_shapes(layers)
    shape = _one_shape(layers)
    windows = _windows(layers)
    if first.sinks:
        scale = {"attention_multiplier": first.head_size**-0.5}
        return _named("GraniteSWAForCausalLM", "granite_swa") | shape | windows | scale
    if windows["sliding_window"]:
        return _named("CwmForCausalLM", "cwm") | shape | windows | {"bos_token_id": 0, "eos_token_id": []}
    return _named("LlamaForCausalLM", "llama") | shape


def _mla(layer: MlaLayer, count: int) -> Config:
    return _named("DeepseekV3ForCausalLM", "deepseek_v3") | {
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.heads,
        "kv_lora_rank": layer.latent_size,
        "q_lora_rank": None,
        "qk_rope_head_dim": layer.rope_size,
        "qk_nope_head_dim": layer.nope_size,
        "v_head_dim": layer.value_size,
        "first_k_dense_replace": count,
        "num_nextn_predict_layers": 0,
    }


def _mamba2(layer: Mamba2Layer, spec: TracerSpec) -> Config:
    pattern = "".join("M" if isinstance(each, Mamba2Layer) else "*" for each in spec.layers)
    return _named("NemotronHForCausalLM", "nemotron_h") | {
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": layer.heads,
        "mamba_head_dim": layer.head_size,
        "ssm_state_size": layer.state_size,
        "n_groups": layer.groups,
        "conv_kernel": layer.conv_size,
        "mamba_ssm_cache_dtype": spec.state_dtype,
        "layer_norm_epsilon": NORM_EPSILON,
        "time_step_min": 0.0,
    }


def _delta_net(layer: DeltaNetLayer, spec: TracerSpec) -> Config:
    """Qwen3.5 has the layers and kernels of Qwen3-Next, which vLLM does not serve without experts."""
    kinds = ["linear_attention" if isinstance(each, DeltaNetLayer) else "full_attention" for each in spec.layers]
    return _named("Qwen3_5ForCausalLM", "qwen3_5_text") | {
        "layer_types": kinds,
        "linear_num_key_heads": layer.key_heads,
        "linear_num_value_heads": layer.heads,
        "linear_key_head_dim": layer.key_size,
        "linear_value_head_dim": layer.value_size,
        "linear_conv_kernel_dim": layer.conv_size,
        "partial_rotary_factor": 1.0,
    }


def architecture(spec: TracerSpec) -> Config:
    """The keys that depend on the layers."""
    attention = [layer for layer in spec.layers if isinstance(layer, AttentionLayer)]
    others = {layer for layer in spec.layers if not isinstance(layer, AttentionLayer)}
    if any(layer.chunk for layer in attention):
        raise CannotMirror("it has chunked local attention")
    if not others:
        return _attention_only(attention)
    other = others.pop()
    if others or (attention and isinstance(other, MlaLayer)):
        raise CannotMirror("it mixes kinds of layer that no plain architecture has together")
    if isinstance(other, MlaLayer):
        return _mla(other, len(spec.layers))
    if not attention:
        raise CannotMirror("it has no attention layer, and so no paged cache")
    if any(layer.window or layer.sinks for layer in attention):
        raise CannotMirror("it has a window or sinks beside recurrent layers")
    recurrent = _mamba2(other, spec) if isinstance(other, Mamba2Layer) else _delta_net(other, spec)
    return recurrent | _one_shape(attention)


def config_json(spec: TracerSpec, hidden_size: int) -> Config:
    common = {
        "dtype": spec.dtype,
        "torch_dtype": spec.dtype,
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": hidden_size,
        "intermediate_size": MLP_SIZE,
        "num_hidden_layers": len(spec.layers),
        "max_position_embeddings": spec.max_tokens,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": ROPE_THETA,
        "rope_parameters": ROPE,
        "attention_bias": False,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    return common | architecture(spec)
