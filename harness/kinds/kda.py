"""Mirrors Kimi delta attention: a delta net whose state decays at another rate in each channel of a key."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from harness.kinds.base import (
    GATE,
    Architecture,
    Built,
    CannotMirror,
    Config,
    Mixer,
    Size,
    Tensors,
    constant,
    fewer,
    the_only,
    under,
)
from harness.kinds.delta_net import DeltaNet, DeltaNetLayer
from harness.kinds.mla import MlaLayer, mla_keys
from harness.kinds.recurrent import INPUT_UNIT, MEMORIES, in_bfloat16, root_mean_square, sigmoid, softplus
from harness.kinds.tokens import CONTENT, READ_SIZE, sparse_signs

OUTPUT_EPSILON = 1e-5  # vLLM's norm of a head's output has this one, whatever the config says.
LOWEST_LOG_DECAY = -5.0
NOISE_GAIN = 1.5  # Unlike a plain delta net's, its kernels also round decayed copies of queries and keys.
CONTENT_SIZE = CONTENT.stop - CONTENT.start
KIMIS_CLASSES = ("KimiGatedDeltaNetAttention", "KimiK3DeltaAttention")


@dataclass(frozen=True)
class KdaLayer(DeltaNetLayer):
    """vLLM takes another class and metadata builder for a `full_rank_gate`, and other kernels for a `bounded` decay."""

    NAME = "Kimi delta attention"

    full_rank_gate: bool = False
    bounded: bool = False

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        module = built.module
        if not all(hasattr(module, name) for name in ("A_log", "dt_bias", "conv_size", "head_dim", "num_heads")):
            return None
        size = module.head_dim
        if np.prod(module.dt_bias) != np.prod(module.A_log) * size:
            return None
        bounds = [value for name, value in vars(module).items() if name.endswith("lower_bound")]
        sizes = (module.num_heads, module.num_heads, size, size, module.conv_size)
        return cls(*sizes, full_rank_gate=not hasattr(module, "g_a_proj"), bounded=any(bounds))

    def leaves_out(self, built: Built) -> list[str]:
        name = built.module.classes[0]
        return [] if name in KIMIS_CLASSES else [f"what {name} adds to {self.NAME}"]

    def check(self) -> None:
        super().check()
        if self.key_size < CONTENT_SIZE:
            raise CannotMirror(f"its {self.NAME} has heads of {self.key_size}, under the limit of {CONTENT_SIZE}")

    def narrowed(self, size: Size) -> Self:
        heads = fewer(self.heads, size.kv_heads or self.heads, size.workers.tp)
        return replace(self, key_heads=heads, heads=heads)

    def mixer(self, rng: np.random.RandomState, architecture: Architecture, earlier: Sequence[Mixer]) -> Mixer:
        """Gives every head slow and fast channels."""
        plain = super().mixer(rng, architecture, earlier)
        assert isinstance(plain, DeltaNet)
        log_rate = in_bfloat16(rng.uniform(-1, 0, (self.heads, 1)))
        forgetting = 1 / rng.choice(MEMORIES, (self.heads, self.key_size))
        if self.bounded:
            bias = -np.log(-LOWEST_LOG_DECAY / forgetting - 1) / np.exp(log_rate)
        else:
            bias = np.log(np.expm1(forgetting / np.exp(log_rate)))
        step = 2 * INPUT_UNIT * sparse_signs(rng, bias.size, CONTENT, READ_SIZE).reshape(*bias.shape, READ_SIZE)
        weights = replace(plain.weights, step=step, step_bias=in_bfloat16(bias), log_rate=log_rate)
        return Kda(weights, self, plain.strength)


@dataclass
class Kda(DeltaNet):
    """Its weights have a step and a bias for each channel of a head."""

    layer: KdaLayer

    @property
    def typical_output(self) -> float:
        return float(super().typical_output * _norm_gain(super().typical_output))

    def remembered(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens[:, None], max(MEMORIES) / 2)

    def decays(self, embedded: np.ndarray) -> np.ndarray:
        weights = self.weights
        steps = np.tensordot(embedded, weights.step, axes=(1, 2)) + weights.step_bias
        rates = np.exp(weights.log_rate)
        if self.layer.bounded:
            return np.exp(LOWEST_LOG_DECAY * sigmoid(rates * steps))[..., None]
        return np.exp(-rates * softplus(steps))[..., None]

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.read_from_state(embedded, positions)
        sizes = root_mean_square(outputs)
        gains = _norm_gain(sizes)
        return outputs * gains[..., None], NOISE_GAIN * np.maximum(sizes, super().typical_output / 4) * gains

    def tensors(self, architecture: Architecture, output: np.ndarray) -> Tensors:
        weights = self.weights
        size = self.layer.key_size
        content = np.zeros((size, READ_SIZE))
        content[:CONTENT_SIZE, CONTENT] = np.eye(CONTENT_SIZE)
        tensors = {
            "f_a_proj.weight": architecture.reading(content),
            "f_b_proj.weight": weights.step.reshape(-1, READ_SIZE) @ content.T,
            "dt_bias": weights.step_bias.ravel(),
            "A_log": weights.log_rate[None, None],
            "b_proj.weight": architecture.reading(self.strength),
            "o_norm.weight": np.ones(size),
            "o_proj.weight": output,
        }
        for name, inputs, taps in zip("qkv", np.split(weights.inputs, 3), np.split(weights.taps, 3), strict=True):
            tensors[f"{name}_proj.weight"] = architecture.reading(inputs)
            tensors[f"{name}_conv1d.weight"] = taps[:, None]
        if self.layer.full_rank_gate:
            tensors["g_proj.weight"] = architecture.reading(constant((self.heads, size), GATE))
        else:
            tensors["g_a_proj.weight"] = architecture.reading(constant((size,), GATE))
            tensors["g_b_proj.weight"] = np.tile(np.eye(size), (self.heads, 1))
        return under("self_attn", tensors)


def _norm_gain(sizes: np.ndarray | float) -> np.ndarray:
    return 1 / np.sqrt(np.square(sizes) + OUTPUT_EPSILON)


class KimiLinear(Architecture):
    """Is also the language model of Kimi-K3."""

    NAME = "KimiLinearForCausalLM"
    MODEL_TYPE = "kimi_linear"
    KINDS = (KdaLayer, MlaLayer)
    rotates = False

    def config(self) -> Config:
        state = the_only(self.model.of_kind(KdaLayer), "KDA layers")
        numbered = list(enumerate(self.model.layers, start=1))
        linear_attention = {
            "kda_layers": [number for number, layer in numbered if layer == state],
            "full_attn_layers": [number for number, layer in numbered if layer != state],
            "num_heads": state.heads,
            "head_dim": state.key_size,
            "short_conv_kernel_size": state.conv_size,
            "use_full_rank_gate": state.full_rank_gate,
            "gate_lower_bound": LOWEST_LOG_DECAY if state.bounded else None,
        }
        return mla_keys(the_only(self.model.of_kind(MlaLayer), "MLA layers")) | {
            "linear_attn_config": linear_attention,
            "mla_use_nope": True,
            "first_k_dense_replace": len(numbered),
        }
