"""Mirrors gated short convolutions, as in LFM2. Their cache is the last few inputs of each channel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from harness.kinds import base
from harness.kinds.attention import UNIT, Attention, AttentionLayer
from harness.kinds.base import GATE, Architecture, Built, CannotMirror, Config, Layer, Mixer, Model, OnCpu, Tensors
from harness.kinds.decoders import attention_width, full_attention_keys
from harness.kinds.recurrent import MAX_HEAD_GROUPS, convolved
from harness.kinds.rope import rope_keys
from harness.kinds.tokens import CONTENT, NEXT_BANK, ONE, READ_SIZE, embedding, sparse_signs

MAX_CHANNELS = 512  # The weights grow with the square of this.
PENALTY_COLUMNS = [ONE, *range(NEXT_BANK.start, NEXT_BANK.stop)]  # The output head reads these of the embedding.
NEGLIGIBLE = 2.0**-24  # It is the smallest number in float16, in which an engine may keep weights.


@dataclass(frozen=True)
class ShortConvLayer(Layer):
    NAME = "short convolution"
    COUNTS: ClassVar = {"channels": "channels of a convolution"}

    channels: int
    conv_size: int

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        if "ShortConv" not in built.module.classes:
            return None
        return cls(built.module.conv_dim, built.module.L_cache)

    @property
    def head_groups(self) -> int:
        return MAX_HEAD_GROUPS

    def cache_bytes(self, tokens: int, requests: int) -> int:
        return 4 * requests * self.channels * self.conv_size

    def check_workers(self, workers: base.Workers) -> None:
        base.check_split(self.channels, "channels of a convolution", workers.tp)

    def excess(self, size: base.Size) -> float:
        return self.channels / MAX_CHANNELS

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu(interpreted=True)

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        inputs = UNIT * sparse_signs(rng, self.channels, CONTENT, READ_SIZE)
        taps = rng.choice([-1.0, -0.5, 0.5, 1.0], (self.channels, self.conv_size))
        return ShortConv(inputs, taps.astype(np.float32))


@dataclass
class ShortConv(Mixer):
    """Both gates are 1, so every output is an exact sum of small multiples of a quarter."""

    inputs: np.ndarray
    taps: np.ndarray

    @property
    def heads(self) -> int:
        return MAX_HEAD_GROUPS

    @property
    def output_size(self) -> int:
        return len(self.inputs) // self.heads

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        gates = base.constant((2 * len(self.inputs),), 1.0)
        return {
            "conv.in_proj.weight": architecture.reading(np.concatenate([gates, self.inputs])),
            "conv.conv.weight": self.taps[:, None],
            "conv.out_proj.weight": output,
        }

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first = max(positions[0] - self.taps.shape[1], 0)
        outputs = convolved(embedding()[sequence[first:]] @ self.inputs.T, self.taps)[positions - first]
        shares = outputs.reshape(len(positions), self.heads, -1).transpose(1, 0, 2) @ self.readout
        # Workers round their partial sums, which may be larger than the total.
        return shares, np.square(shares) + np.square(shares).mean(axis=-1, keepdims=True)


class Lfm2(Architecture):
    """vLLM ties this model's output head to its embedding.

    The one matrix holds the head at a negligible size, in columns that the embedding leaves free. The last norm
    scales those columns up, and hides the others. An MLP copies there what the head reads of the embedding.
    """

    NAME = "Lfm2ForCausalLM"
    MODEL_TYPE = "lfm2"
    KINDS = (ShortConvLayer, AttentionLayer)
    CARRIES = ("rope",)

    @classmethod
    def reduced(cls, model: Model, without: Sequence[str] = ()) -> Model:
        """Also makes the convolutions as wide as the attention, since both follow from the hidden size."""
        model = super().reduced(model, without)
        layers = list(model.layers)
        for attention in model.of_kind(AttentionLayer)[:1]:
            for index, layer in enumerate(layers):
                if isinstance(layer, ShortConvLayer):
                    layers[index] = replace(layer, channels=attention.heads * attention.head_size)
        return replace(model, layers=tuple(layers))

    def config(self) -> Config:
        if self.model.dtype == "float16":
            raise CannotMirror("the tracer of a short convolution needs the range of bfloat16 or float32")
        convolution = base.the_only(self.model.of_kind(ShortConvLayer), "short convolutions")
        layer_types = ["conv" if layer == convolution else "full_attention" for layer in self.model.layers]
        return {
            **full_attention_keys(self.model),
            **rope_keys([layer.rope for layer in self.model.of_kind(AttentionLayer)]),
            "layer_types": layer_types,
            "conv_dim": self.hidden_size,
            "conv_L_cache": convolution.conv_size,
            "conv_bias": False,
            "block_dim": self.hidden_size,
            "block_auto_adjust_ff_dim": False,
            "norm_eps": base.NORM_EPSILON,
            "tie_word_embeddings": True,
        }

    @property
    def hidden_size(self) -> int:
        return attention_width(self)

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        tensors = super().layer_tensors(mixer, output)
        if isinstance(mixer, Attention):
            tensors["self_attn.q_layernorm.weight"] = self.norm(mixer.query.shape[1])
            tensors["self_attn.k_layernorm.weight"] = self.norm(mixer.query.shape[1])
        norms = {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm"}
        mlp = {"mlp.gate_proj": "feed_forward.w1", "mlp.up_proj": "feed_forward.w3", "mlp.down_proj": "feed_forward.w2"}
        return base.renamed(tensors, norms | mlp | {"o_proj": "out_proj"})

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        units = np.arange(len(PENALTY_COLUMNS))
        copies = self.hidden_size - 1 - units
        layers[0]["feed_forward.w1.weight"][units, ONE] = GATE
        layers[0]["feed_forward.w3.weight"][units, PENALTY_COLUMNS] = 1 / GATE
        layers[0]["feed_forward.w2.weight"][copies, units] = 1
        output_head[:, copies] = output_head[:, PENALTY_COLUMNS]
        output_head[:, :READ_SIZE] = 0

        factor = NEGLIGIBLE / np.abs(output_head[output_head != 0]).min()
        tensors = super().tensors(embedding + factor * output_head, layers, output_head)
        del tensors["lm_head.weight"]
        last_norm = tensors.pop("model.norm.weight") / factor
        last_norm[:READ_SIZE] = 0
        return tensors | {"model.embedding_norm.weight": last_norm}
