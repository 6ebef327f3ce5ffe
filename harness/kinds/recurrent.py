"""Holds what layers with a recurrent state have in common.

Heads forget over 4 to 128 tokens. A longer memory would pile up the rounding of a 16-bit state.
"""

from dataclasses import dataclass

import numpy as np

from harness.kinds.base import Mixer, ModelLayers
from harness.kinds.rounding import ROUNDOFF
from harness.kinds.tokens import CONTENT, READ_SIZE, embedding, sparse_signs

MEMORIES = (4, 16, 64, 128)
FORGOTTEN_AFTER = 12 * max(MEMORIES)
MAX_HEAD_GROUPS = 4
INPUT_UNIT = 2.0**-4  # Small inputs keep SiLU nearly linear, and its outputs centred.
ROUNDINGS = 2.0  # The noise of one step, relative to an attention layer's: these kernels round more often.


def softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, values)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))


def root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=-1))


def in_bfloat16(values: np.ndarray) -> np.ndarray:
    """Cuts values short, so that an engine loads them unchanged in any dtype."""
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def convolved(inputs: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Convolves [tokens, channels] with [channels, taps], whose last tap is the current token's."""
    by_age = np.ascontiguousarray(taps.T[::-1])
    total = inputs * by_age[0]
    for age in range(1, len(by_age)):
        total[age:] += inputs[:-age] * by_age[age]
    return total


@dataclass(frozen=True)
class StateWeights:
    """`inputs` projects to the convolution's channels, and `step` to each head's step size before its bias."""

    inputs: np.ndarray
    taps: np.ndarray
    step: np.ndarray
    step_bias: np.ndarray
    log_rate: np.ndarray
    state_noise: float  # The state's rounding, relative to the model's.

    def channels(self, embedded: np.ndarray) -> np.ndarray:
        """Returns the convolution's output after SiLU."""
        total = convolved(embedded @ self.inputs.T, self.taps)
        return total / (1 + np.exp(-total))

    def steps(self, embedded: np.ndarray) -> np.ndarray:
        return softplus(embedded @ self.step.T + self.step_bias)


def state_weights(
    rng: np.random.RandomState, model: ModelLayers, channels: int, heads: int, conv_size: int
) -> StateWeights:
    """Gives a head with a longer memory smaller steps, so that all heads have outputs of one size."""
    state_dtype = model.dtype if model.state_dtype == "auto" else model.state_dtype
    memories = np.resize(MEMORIES, heads)
    steps = 1 / np.sqrt(memories)
    return StateWeights(
        inputs=INPUT_UNIT * sparse_signs(rng, channels, CONTENT, READ_SIZE),
        taps=rng.choice([-0.5, 0.5], (channels, conv_size)).astype(np.float32),
        step=INPUT_UNIT * sparse_signs(rng, heads, CONTENT, READ_SIZE),
        step_bias=in_bfloat16(np.log(np.expm1(steps))),
        log_rate=in_bfloat16(-np.log(memories * steps)),
        state_noise=0.0 if state_dtype == "float32" else ROUNDOFF[state_dtype] / ROUNDOFF[model.dtype],
    )


@dataclass
class Recurrent(Mixer):
    weights: StateWeights

    @property
    def heads(self) -> int:
        return len(self.weights.step)

    def remembered(self, tokens: np.ndarray) -> np.ndarray:
        """Says for how many of so many tokens each head's state counts: [positions, heads]."""
        memory = 1 / (softplus(self.weights.step_bias) * np.exp(self.weights.log_rate))
        return np.minimum(tokens[:, None], memory / 2)

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns [positions, heads, size], and the size of the terms that make up each head's output."""
        raise NotImplementedError

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, magnitudes = self.outputs(embedding()[sequence], positions)
        # A state that is stored after every token gathers as many roundings as it remembers.
        roundings = self.remembered(positions) * self.weights.state_noise**2
        noise = magnitudes * np.sqrt(ROUNDINGS**2 + roundings / 3)
        gains = np.square(self.readout).sum(axis=1, keepdims=True)
        return outputs.transpose(1, 0, 2) @ self.readout, np.square(noise.T[..., None]) * gains
