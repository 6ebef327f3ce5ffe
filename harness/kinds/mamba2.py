"""Mirrors Mamba-2 states."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from harness.kinds import base
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import GATE, NORM_DIVISOR, Architecture, Built, Config, Layer, Mixer, OnCpu, Tensors, Workers
from harness.kinds.decoders import full_attention_keys
from harness.kinds.recurrent import (
    FORGOTTEN_AFTER,
    INPUT_UNIT,
    MAX_HEAD_GROUPS,
    Recurrent,
    root_mean_square,
    softplus,
    state_weights,
)
from harness.kinds.tokens import CONTENT

ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Mamba2Layer(Layer):
    NAME = "Mamba-2"
    COUNTS: ClassVar = {"heads": "state heads"}

    heads: int
    head_size: int
    state_size: int
    groups: int
    conv_size: int

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        module = built.module
        if "MambaMixer2" not in module.classes:
            return None
        return cls(module.num_heads, module.head_dim, module.ssm_state_size, module.n_groups, module.conv_kernel_size)

    @property
    def head_groups(self) -> int:
        return math.gcd(self.heads, MAX_HEAD_GROUPS)

    @property
    def state_elements(self) -> int:
        return self.heads * self.head_size * self.state_size

    def check_workers(self, workers: Workers) -> None:
        base.check_split(self.heads, "state heads", workers.tp)
        base.check_split(self.groups, "groups of state heads", workers.tp, replicable=self.groups == 1)

    def divided(self, factor: int, workers: Workers) -> Self:
        heads = base.share(self.heads, factor, workers.tp)
        return replace(self, heads=heads, groups=base.share(self.groups, factor, workers.tp))

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu(interpreted=speculates)  # The CPU platform's own kernels take no drafts.

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        channels = self.heads * self.head_size + 2 * self.groups * self.state_size
        return Mamba2(state_weights(rng, architecture.model, channels, self.heads, self.conv_size), self)


@dataclass
class Mamba2(Recurrent):
    layer: Mamba2Layer
    write_gain = 2.0**-2  # After a run of one token, a state writes up to a hundred times as much as usual.

    @property
    def output_size(self) -> int:
        return self.layer.head_size

    @property
    def typical_output(self) -> float:
        return math.sqrt(self.layer.state_size) * (2 * INPUT_UNIT) ** 3

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        weights = self.weights
        inner_size = self.heads * self.output_size
        gate = base.constant((inner_size,), GATE)
        return {
            "mixer.in_proj.weight": architecture.reading(np.concatenate([gate, weights.inputs, weights.step])),
            "mixer.conv1d.weight": weights.taps[:, None],
            "mixer.conv1d.bias": np.zeros(len(weights.taps)),
            "mixer.dt_bias": weights.step_bias,
            "mixer.A_log": weights.log_rate,
            "mixer.D": np.zeros(self.heads),
            "mixer.norm.weight": np.full(inner_size, NORM_DIVISOR / GATE),
            "mixer.out_proj.weight": output,
        }

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unrolls the recurrence: each earlier token adds its input, decayed since."""
        layer = self.layer
        weights = self.weights
        first = max(positions.min() - FORGOTTEN_AFTER, 0)
        embedded = embedded[first:]
        sizes = np.cumsum([layer.heads * layer.head_size, layer.groups * layer.state_size])
        inputs, writes, reads = np.split(weights.channels(embedded), sizes, axis=1)
        inputs = inputs.reshape(len(embedded), layer.heads, -1).transpose(1, 0, 2)
        writes = writes.reshape(len(embedded), layer.groups, -1).transpose(1, 2, 0)
        reads = reads.reshape(len(embedded), layer.groups, -1).transpose(1, 0, 2)
        steps = weights.steps(embedded).T
        elapsed = np.cumsum(steps * np.exp(weights.log_rate)[:, None], axis=1, dtype=np.float64)

        outputs = np.empty((len(positions), layer.heads, layer.head_size), np.float32)
        summed_content = np.empty((len(positions), layer.heads), np.float32)
        for start in range(0, len(positions), ROWS_AT_ONCE):
            batch = slice(start, start + ROWS_AT_ONCE)
            rows = positions[batch] - first
            seen = slice(max(rows.min() - FORGOTTEN_AFTER, 0), rows.max() + 1)
            log_decay = (elapsed[:, None, seen] - elapsed[:, rows, None]).astype(np.float32)
            is_past = np.arange(seen.start, seen.stop) <= rows[:, None]
            kept = np.exp(np.clip(log_decay, -40, 0)) * is_past * steps[:, None, seen]
            matches = (reads[:, rows] @ writes[:, :, seen]).repeat(layer.heads // layer.groups, axis=0)
            outputs[batch] = ((matches * kept) @ inputs[:, seen]).transpose(1, 0, 2)
            summed_content[batch] = root_mean_square(kept @ embedded[seen, CONTENT]).T

        # A read that nearly cancels is still as noisy as its terms. Those are larger where tokens repeat and add up.
        usual_state = softplus(weights.step_bias) * np.sqrt(self.remembered(positions + 1))
        state_magnitudes = np.maximum(usual_state, summed_content)
        return outputs, np.maximum(root_mean_square(outputs), state_magnitudes * self.typical_output)


class NemotronH(Architecture):
    NAME = "NemotronHForCausalLM"
    MODEL_TYPE = "nemotron_h"
    KINDS = (Mamba2Layer, AttentionLayer)
    CARRIES = ("scaled",)
    rotates = False

    def config(self) -> Config:
        state = base.the_only(self.model.of_kind(Mamba2Layer), "Mamba-2 layers")
        pattern = ["M" if layer == state else "*" for layer in self.model.layers]
        return full_attention_keys(self.model) | {
            "hybrid_override_pattern": "".join(pattern),
            "mamba_num_heads": state.heads,
            "mamba_head_dim": state.head_size,
            "ssm_state_size": state.state_size,
            "n_groups": state.groups,
            "conv_kernel": state.conv_size,
            "mamba_ssm_cache_dtype": self.model.state_dtype,
            "layer_norm_epsilon": base.NORM_EPSILON,
            "time_step_min": 0.0,
        }

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        return base.renamed(mixer.tensors(self, output), {"self_attn": "mixer"}) | {"norm.weight": self.norm()}

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        names = {"model.embed_tokens": "model.embeddings", "model.norm": "model.norm_f", "model.": "backbone."}
        return base.renamed(super().tensors(embedding, layers, output_head), names)
