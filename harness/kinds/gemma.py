"""Serves as Gemma 4 the tracers that have soft caps, or layers that read another layer's cache."""

import math
from collections.abc import Sequence

import numpy as np

from harness.kinds.attention import Attention
from harness.kinds.base import CannotMirror, Config, Layer, Mixer, Tensors, the_only
from harness.kinds.decoders import Decoder, window_keys
from harness.kinds.rope import PLAIN_ROPE, rope_keys

# Its norm of the values has no weight, and divides them by 1,024. Much larger values would move that norm.
VALUE_GAIN = 16


class Gemma4(Decoder):
    NAME = "Gemma4ForCausalLM"
    MODEL_TYPE = "gemma4_text"
    CARRIES = ("reads", "soft_cap", "rope", "scaled")

    def config(self) -> Config:
        self.require_sinks(False)
        layers = self.layers
        if layers[-1].window or any(layer.value_size != layer.head_size for layer in layers):
            raise CannotMirror("its attention layers differ in shape, and the last one has a window")
        config = window_keys(layers)
        shapes = {}
        rope = {}
        for name in dict.fromkeys(config["layer_types"]):
            alike = [layer for layer in layers if bool(layer.window) == (name == "sliding_attention")]
            shapes[name] = the_only([(layer.kv_heads, layer.head_size) for layer in alike], "attention layers")
            rope[name] = rope_keys([layer.rope for layer in alike]).get("rope_parameters", PLAIN_ROPE)
        kv_heads, head_size = shapes.get("sliding_attention", shapes["full_attention"])
        full_shape = dict(zip(("num_key_value_heads", "head_dim"), shapes["full_attention"], strict=True))
        return config | {
            "num_attention_heads": the_only([layer.heads for layer in layers], "attention layers"),
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "per_layer_config": {str(index): full_shape for index, layer in enumerate(layers) if not layer.window},
            "sliding_window": config["sliding_window"] or self.model.max_tokens,
            "rope_parameters": rope,
            "attn_logit_softcapping": the_only([layer.soft_cap for layer in layers], "soft caps"),
            "num_kv_shared_layers": self._readers(),
            "hidden_size_per_layer_input": 0,
        }

    def _readers(self) -> int:
        """Counts the layers at the end that read the last cache of their own kind. No others may read one."""
        layers = self.layers
        first_reader = sum(layer.reads is None for layer in layers)
        last_cache = {layer.window: index for index, layer in enumerate(layers[:first_reader])}
        for reader in layers[first_reader:]:
            if reader.reads is None or reader.reads != last_cache.get(reader.window):
                raise CannotMirror("its layers share caches in another order than Gemma's")
        return len(layers) - first_reader

    @property
    def hidden_size(self) -> int:
        """Returns a power of four, since the embedding is multiplied by its square root."""
        return 4 ** math.ceil(math.log2(self.least_hidden_size) / 2)

    def softmax_scale(self, layer: Layer, head_size: int) -> float:
        return 1.0

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        assert isinstance(mixer, Attention)
        cached_share = VALUE_GAIN / self.norm_weight
        tensors = super().layer_tensors(mixer, output / cached_share) | {
            "self_attn.q_norm.weight": self.norm(mixer.query.shape[1]),
            "pre_feedforward_layernorm.weight": self.norm(),
            "post_feedforward_layernorm.weight": self.norm(),
            "layer_scalar": np.ones(1),
        }
        if mixer.keeps_cache:
            tensors["self_attn.k_norm.weight"] = self.norm(mixer.query.shape[1])
            tensors["self_attn.v_proj.weight"] *= VALUE_GAIN
        if "self_attn.v_scale" in tensors:
            tensors["self_attn.v_scale"] *= cached_share
        return tensors

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        return super().tensors(embedding / math.sqrt(self.hidden_size), layers, output_head)
