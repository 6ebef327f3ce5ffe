"""Serves tracers that have attention alone, each as the plainest published architecture that has its layers."""

from typing import ClassVar

import numpy as np

from harness.kinds.attention import MIN_WIDTH, AttentionLayer
from harness.kinds.base import (
    NORM_EPSILON,
    Architecture,
    CannotMirror,
    Config,
    Mixer,
    ModelLayers,
    Tensors,
    renamed,
    the_only,
)
from harness.kinds.rope import PLAIN_ROPE, rope_keys

SPARE_DIMENSIONS = 8


def shape_keys(layers: list[AttentionLayer]) -> Config:
    """Returns the config of attention layers that all have one shape, with values as large as keys."""
    shapes = [(layer.heads, layer.kv_heads, layer.head_size, layer.value_size) for layer in layers]
    heads, kv_heads, head_size, value_size = the_only(shapes, "attention layers")
    if value_size != head_size:
        raise CannotMirror("its values differ in size from its keys, beside layers that need one size")
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size}


def full_attention_keys(model: ModelLayers) -> Config:
    """Returns the config for an architecture that has neither windows nor sinks."""
    layers = model.of_kind(AttentionLayer)
    if any(layer.window or layer.sinks for layer in layers):
        raise CannotMirror("it has a window or sinks beside other kinds of layer")
    return shape_keys(layers)


def window_keys(layers: list[AttentionLayer]) -> Config:
    windows = {layer.window for layer in layers if layer.window}
    if len(windows) > 1:
        raise CannotMirror("its layers have windows of several sizes")
    layer_types = ["sliding_attention" if layer.window else "full_attention" for layer in layers]
    return {"sliding_window": max(windows, default=None), "layer_types": layer_types}


def attention_width(architecture: Architecture) -> int:
    """Returns the hidden size of an architecture that has no key for the head size, and needs spare dimensions."""
    shape = shape_keys(architecture.model.of_kind(AttentionLayer))
    width: int = shape["num_attention_heads"] * shape["head_dim"]
    if width < max(architecture.least_hidden_size + SPARE_DIMENSIONS, MIN_WIDTH):
        raise CannotMirror(f"its attention is only {width} wide, which leaves no room for a tracer's logits")
    return width


class Decoder(Architecture):
    KINDS = (AttentionLayer,)
    CARRIES: ClassVar[tuple[str, ...]] = ("rope", "scaled")

    @property
    def layers(self) -> list[AttentionLayer]:
        return self.model.of_kind(AttentionLayer)

    def one_shape_keys(self) -> Config:
        return shape_keys(self.layers) | rope_keys([layer.rope for layer in self.layers])

    def require_sinks(self, sinks: bool) -> None:
        if any(layer.sinks != sinks for layer in self.layers):
            raise CannotMirror("only some of its layers have sinks")


class Llama(Decoder):
    NAME = "LlamaForCausalLM"
    MODEL_TYPE = "llama"

    def config(self) -> Config:
        return full_attention_keys(self.model) | self.one_shape_keys()


class Cwm(Decoder):
    """Is Llama with a window on some layers."""

    NAME = "CwmForCausalLM"
    MODEL_TYPE = "cwm"

    def config(self) -> Config:
        self.require_sinks(False)
        return self.one_shape_keys() | window_keys(self.layers) | {"bos_token_id": 0, "eos_token_id": []}


class GraniteSwa(Decoder):
    """Has sinks on every layer."""

    NAME = "GraniteSWAForCausalLM"
    MODEL_TYPE = "granite_swa"

    def config(self) -> Config:
        self.require_sinks(True)
        scale = {"attention_multiplier": self.layers[0].head_size ** -0.5}
        return self.one_shape_keys() | window_keys(self.layers) | scale


class MiMo(Decoder):
    """Gives its window layers a shape of their own, and them alone sinks. Values may be smaller than keys."""

    NAME = "MiMoV2FlashForCausalLM"
    MODEL_TYPE = "mimo_v2_flash"
    CARRIES = ()

    def config(self) -> Config:
        windowed = [layer for layer in self.layers if layer.window]
        full = [layer for layer in self.layers if not layer.window]
        if any(layer.sinks for layer in full):
            raise CannotMirror("it has sinks without a window, beside layers of another shape")
        config = window_keys(self.layers)
        for prefix, layers in (("", full or windowed), ("swa_", windowed or full)):
            layer = the_only(layers, "attention layers of one window")
            config[f"{prefix}num_attention_heads"] = layer.heads
            config[f"{prefix}num_key_value_heads"] = layer.kv_heads
            config[f"{prefix}head_dim"] = layer.head_size
            config[f"{prefix}v_head_dim"] = layer.value_size
        return config | {
            "sliding_window_size": config["sliding_window"],
            "hybrid_layer_pattern": [int(bool(layer.window)) for layer in self.layers],
            "add_swa_attention_sink_bias": any(layer.sinks for layer in windowed),
            "moe_layer_freq": [0] * len(self.layers),
            "mlp_layer_types": ["dense"] * len(self.layers),
            "attention_value_scale": None,
            "layernorm_epsilon": NORM_EPSILON,
            "partial_rotary_factor": 1.0,
            "rope_parameters": dict.fromkeys(config["layer_types"], PLAIN_ROPE | {"partial_rotary_factor": 1.0}),
        }

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        return renamed(super().layer_tensors(mixer, output), {"sinks": "attention_sink_bias"})


ARCHITECTURES = (Llama, Cwm, GraniteSwa, MiMo)
