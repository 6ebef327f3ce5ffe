"""Serves the tracers that have ALiBi. Both architectures take their head size from the hidden size."""

import math
from collections.abc import Sequence

import numpy as np

from harness.kinds.attention import Attention, AttentionLayer
from harness.kinds.base import NORM_EPSILON, CannotMirror, Config, Layer, Mixer, Tensors, renamed
from harness.kinds.decoders import Decoder, attention_width, full_attention_keys


def _usual_slopes(heads: int) -> np.ndarray:
    """Follows Press et al.: a geometric series down to 2^-8. Heads past a power of two fill its gaps."""
    series = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(series) + 1, np.arange(heads - series) + 0.5])
    return np.exp2(-8 * steps / series).astype(np.float32)


class _WithAlibi(Decoder):
    BIAS: str
    rotates = False

    def config(self) -> Config:
        if any(layer.alibi != self.BIAS for layer in self.layers):
            raise CannotMirror("only some of its layers have ALiBi")
        attention_width(self)
        return full_attention_keys(self.model)

    @property
    def hidden_size(self) -> int:
        return attention_width(self)

    def alibi_slopes(self, layer: Layer) -> np.ndarray:
        assert isinstance(layer, AttentionLayer)
        return _usual_slopes(layer.heads)


class Step1(_WithAlibi):
    NAME = "Step1ForCausalLM"
    MODEL_TYPE = "llama"  # Its own is known only to its remote code. vLLM goes by the name above.
    CARRIES = ("alibi", "scaled")
    BIAS = "sqrt"


class Falcon(_WithAlibi):
    """Its norms subtract the mean. So the last dimension of the hidden state holds minus the sum of the others."""

    NAME = "FalconForCausalLM"
    MODEL_TYPE = "falcon"
    CARRIES = ("alibi",)
    BIAS = "linear"

    def config(self) -> Config:
        if self.model.kv_cache_dtype != "auto":
            raise CannotMirror("vLLM's Falcon ignores the cache's dtype")
        shape = super().config()
        return {
            "num_attention_heads": shape["num_attention_heads"],
            "num_kv_heads": shape["num_key_value_heads"],
            "new_decoder_architecture": True,
            "num_ln_in_parallel_attn": 1,
            "alibi": True,
            "layer_norm_epsilon": NORM_EPSILON,
        }

    def alibi_slopes(self, layer: Layer) -> np.ndarray:
        assert isinstance(layer, AttentionLayer)
        return super().alibi_slopes(layer) / np.float32(math.sqrt(layer.head_size))

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        assert isinstance(mixer, Attention)
        queries_by_kv_head = mixer.query.reshape(len(mixer.key), -1, mixer.query.shape[-1])
        fused = np.concatenate([queries_by_kv_head, mixer.key, mixer.value], axis=1)
        output[-1] = -output.sum(axis=0)
        return {
            "self_attention.query_key_value.weight": self.reading(fused),
            "self_attention.dense.weight": output,
            "input_layernorm.weight": self.norm(),
            "input_layernorm.bias": np.zeros(self.hidden_size),
            "mlp.dense_h_to_4h.weight": np.zeros((4 * self.hidden_size, self.hidden_size)),
            "mlp.dense_4h_to_h.weight": np.zeros((self.hidden_size, 4 * self.hidden_size)),
        }

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        embedding[:, -1] = -embedding.sum(axis=1)
        tensors = super().tensors(embedding, layers, output_head) | {"model.norm.bias": np.zeros(self.hidden_size)}
        names = {"embed_tokens": "word_embeddings", ".norm.": ".ln_f.", ".layers.": ".h.", "model.": "transformer."}
        return renamed(tensors, names)
