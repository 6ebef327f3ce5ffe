"""Mirrors gated delta nets, as in Qwen3-Next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from harness.kinds import base
from harness.kinds.attention import Attention, AttentionLayer
from harness.kinds.base import GATE, NORM_DIVISOR, Architecture, Built, Config, Layer, Mixer, OnCpu, Tensors, Workers
from harness.kinds.decoders import full_attention_keys
from harness.kinds.recurrent import (
    FORGOTTEN_AFTER,
    INPUT_UNIT,
    MAX_HEAD_GROUPS,
    Recurrent,
    root_mean_square,
    sigmoid,
    state_weights,
)
from harness.kinds.rope import rope_keys
from harness.kinds.tokens import CONTENT, READ_SIZE, sparse_signs


@dataclass(frozen=True)
class DeltaNetLayer(Layer):
    NAME = "gated delta net"
    COUNTS: ClassVar = {"heads": "state heads"}

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    conv_size: int

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        module = built.module
        if not hasattr(module, "num_k_heads") or not hasattr(module, "num_v_heads"):
            return None
        heads = (module.num_k_heads, module.num_v_heads)
        return cls(*heads, module.head_k_dim, module.head_v_dim, module.conv_kernel_size)

    @property
    def head_groups(self) -> int:
        return math.gcd(self.heads, MAX_HEAD_GROUPS)

    @property
    def state_elements(self) -> int:
        return self.heads * self.key_size * self.value_size

    def check_workers(self, workers: Workers) -> None:
        base.check_split(self.key_heads, "key heads of a state", workers.tp)

    def divided(self, factor: int, workers: Workers) -> Self:
        key_heads = base.share(self.key_heads, factor, workers.tp)
        return replace(self, key_heads=key_heads, heads=self.heads // self.key_heads * key_heads)

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu(interpreted=True, takes_float32=False)

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        channels = 2 * self.key_heads * self.key_size + self.heads * self.value_size
        weights = state_weights(rng, architecture.model, channels, self.heads, self.conv_size)
        return DeltaNet(weights, self, 4 * INPUT_UNIT * sparse_signs(rng, self.heads, CONTENT, READ_SIZE))


@dataclass
class DeltaNet(Recurrent):
    """`strength` projects to how much of each token's correction is written."""

    layer: DeltaNetLayer
    strength: np.ndarray

    @property
    def output_size(self) -> int:
        return self.layer.value_size

    @property
    def typical_output(self) -> float:
        return 4 * INPUT_UNIT / self.layer.key_size

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        gate = base.constant((self.heads * self.output_size,), GATE)
        return {
            "linear_attn.in_proj_qkv.weight": architecture.reading(self.weights.inputs),
            "linear_attn.in_proj_z.weight": architecture.reading(gate),
            "linear_attn.in_proj_b.weight": architecture.reading(self.strength),
            "linear_attn.in_proj_a.weight": architecture.reading(self.weights.step),
            "linear_attn.conv1d.weight": self.weights.taps[:, None],
            "linear_attn.dt_bias": self.weights.step_bias,
            "linear_attn.A_log": self.weights.log_rate,
            "linear_attn.norm.weight": np.full(self.output_size, NORM_DIVISOR / GATE),
            "linear_attn.out_proj.weight": output,
        }

    def decays(self, embedded: np.ndarray) -> np.ndarray:
        """Returns what each token multiplies the state by: [tokens, heads, 1 or key_size, 1]."""
        return np.exp(-self.weights.steps(embedded) * np.exp(self.weights.log_rate))[..., None, None]

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.read_from_state(embedded, positions)
        return outputs, np.maximum(root_mean_square(outputs), self.typical_output / 4)

    def read_from_state(self, embedded: np.ndarray, positions: np.ndarray) -> np.ndarray:
        layer = self.layer
        first = max(positions.min() - FORGOTTEN_AFTER, 0)
        embedded = embedded[first : positions.max() + 1]
        key_channels = layer.key_heads * layer.key_size
        queries, keys, values = np.split(self.weights.channels(embedded), [key_channels, 2 * key_channels], axis=1)
        queries = self._unit_heads(queries) / np.float32(math.sqrt(layer.key_size))
        keys = self._unit_heads(keys)
        values = values.reshape(len(embedded), layer.heads, 1, -1)
        decays = self.decays(embedded)
        strengths = sigmoid(embedded @ self.strength.T)[..., None, None]

        rule = _backwards if 2 * len(positions) < layer.value_size else _forwards
        return rule(queries, keys, values, decays, strengths, positions - first)

    def _unit_heads(self, channels: np.ndarray) -> np.ndarray:
        heads = channels.reshape(len(channels), self.layer.key_heads, 1, -1)
        heads = heads / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + 1e-6)
        return heads.repeat(self.layer.heads // self.layer.key_heads, axis=1)


def _forwards(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    decays: np.ndarray,
    strengths: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Carries the state through the tokens, and returns what the queries at `rows` read from it."""
    state = np.zeros((keys.shape[1], keys.shape[-1], values.shape[-1]), np.float32)
    outputs = np.empty(values.shape, np.float32)
    for token in range(len(keys)):
        state *= decays[token]
        correction = strengths[token] * (values[token] - keys[token] @ state)
        state += keys[token].transpose(0, 2, 1) * correction
        outputs[token] = queries[token] @ state
    return outputs[rows, :, 0]


def _backwards(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    decays: np.ndarray,
    strengths: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """Gives the same by carrying the queries back through the tokens. A few queries are smaller than a state."""
    readers = np.zeros((keys.shape[1], len(rows), keys.shape[-1]), np.float32)
    weights = np.empty((len(keys), keys.shape[1], len(rows), 1), np.float32)
    for token in reversed(range(len(keys))):
        readers[:, rows == token] = queries[token]
        weights[token] = strengths[token] * (readers @ keys[token].transpose(0, 2, 1))
        readers -= weights[token] * keys[token]
        readers *= decays[token].transpose(0, 2, 1)
        if token % 32 == 0:  # Denormal numbers are slow.
            readers[np.abs(readers) < 1e-20] = 0
    return (weights[..., 0].transpose(1, 2, 0) @ values[:, :, 0].transpose(1, 0, 2)).transpose(1, 0, 2)


class Qwen35(Architecture):
    """Has the layers and kernels of Qwen3-Next, which vLLM does not serve without experts."""

    NAME = "Qwen3_5ForCausalLM"
    MODEL_TYPE = "qwen3_5_text"
    KINDS = (DeltaNetLayer, AttentionLayer)
    CARRIES = ("rope", "scaled")
    norm_weight = 2.0**15  # Its norms multiply by 1 + weight. This weight is large enough to hide the 1.

    def config(self) -> Config:
        state = base.the_only(self.model.of_kind(DeltaNetLayer), "delta nets")
        layer_types = ["linear_attention" if layer == state else "full_attention" for layer in self.model.layers]
        rope = rope_keys([layer.rope for layer in self.model.of_kind(AttentionLayer)], takes_mrope=True)
        return {
            **full_attention_keys(self.model),
            **rope,
            "layer_types": layer_types,
            "linear_num_key_heads": state.key_heads,
            "linear_num_value_heads": state.heads,
            "linear_key_head_dim": state.key_size,
            "linear_value_head_dim": state.value_size,
            "linear_conv_kernel_dim": state.conv_size,
            "partial_rotary_factor": rope.get("rope_parameters", {}).get("partial_rotary_factor", 1.0),
        }

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        tensors = super().layer_tensors(mixer, output)
        if isinstance(mixer, Attention):  # Queries and keys are normed, and each query has a gate after it.
            gate = base.constant(mixer.query.shape[:2], GATE)
            gated = np.concatenate([mixer.query / self.norm_gain, gate], axis=1)
            tensors["self_attn.q_proj.weight"] = self.reading(gated)
            tensors["self_attn.k_proj.weight"] /= self.norm_gain
            tensors["self_attn.q_norm.weight"] = self.norm(mixer.query.shape[1])
            tensors["self_attn.k_norm.weight"] = self.norm(mixer.query.shape[1])
        return tensors
