"""The tracer's Mamba-2 and gated-delta-net layers: their weights, and their exact output.

Heads forget over 4 to 128 tokens. A longer memory would pile up the rounding of a 16-bit state.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from harness.models.layers import DeltaNetLayer, Mamba2Layer
from harness.tracer.model.tokens import CONTENT, READ_SIZE, embedding, sparse_signs

MEMORIES = (4, 16, 64, 128)
FORGOTTEN_AFTER = 12 * max(MEMORIES)
MAX_HEAD_GROUPS = 4
INPUT_UNIT = 2.0**-4  # Small inputs keep SiLU nearly linear, and its outputs centred.
ROWS_AT_ONCE = 128
ROUNDINGS = 2.0  # The noise of one step, relative to an attention layer's: these kernels round more often.


def _silu(values: np.ndarray) -> np.ndarray:
    return values / (1 + np.exp(-values))


def _softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, values)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(values).mean(axis=-1))


def _in_bfloat16(values: np.ndarray) -> np.ndarray:
    """Cut short, so that an engine loads them unchanged in any dtype."""
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def _convolved(inputs: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """`inputs` is [tokens, channels] and `taps` [channels, size], with the current token's tap last."""
    size = taps.shape[1]
    padded = np.pad(inputs, ((size - 1, 0), (0, 0)))
    total = np.zeros_like(inputs)
    for tap in range(size):
        total += padded[tap : tap + len(inputs)] * taps[:, tap]
    return _silu(total)


@dataclass
class _Recurrent:
    """`inputs` projects to the convolution's channels, and `step` to each head's step size before its bias."""

    inputs: np.ndarray
    taps: np.ndarray
    step: np.ndarray
    step_bias: np.ndarray
    log_rate: np.ndarray
    state_noise: float  # The state's rounding, relative to the model's.
    readout: np.ndarray = field(init=False)  # [heads, size, logits of the head's group]

    @property
    def heads(self) -> int:
        return len(self.step)

    @property
    def head_groups(self) -> int:
        return math.gcd(self.heads, MAX_HEAD_GROUPS)

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The heads' outputs, [rows, heads, size], and the scale of their rounding noise, [rows, heads]."""
        raise NotImplementedError

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As for attention."""
        outputs, noise = self.outputs(embedding()[sequence], positions)
        gains = np.square(self.readout).sum(axis=1, keepdims=True)
        return outputs.transpose(1, 0, 2) @ self.readout, np.square(noise.T[..., None]) * gains

    def _steps(self, embedded: np.ndarray) -> np.ndarray:
        return _softplus(embedded @ self.step.T + self.step_bias)

    def _noise(self, magnitudes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A state that is stored after every token gathers as many roundings as it remembers."""
        memory = 1 / (_softplus(self.step_bias) * np.exp(self.log_rate))
        roundings = np.minimum(positions[:, None], memory / 2) * self.state_noise**2
        return magnitudes * np.sqrt(ROUNDINGS**2 + roundings / 3)


@dataclass
class Mamba2(_Recurrent):
    layer: Mamba2Layer

    @property
    def output_size(self) -> int:
        return self.layer.head_size

    @property
    def typical_output(self) -> float:
        return math.sqrt(self.layer.state_size) * (2 * INPUT_UNIT) ** 3

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The recurrence is unrolled: each earlier token adds its input, decayed since."""
        layer = self.layer
        first = max(positions.min() - FORGOTTEN_AFTER, 0)
        embedded = embedded[first:]
        channels = _convolved(embedded @ self.inputs.T, self.taps)
        sizes = np.cumsum([layer.heads * layer.head_size, layer.groups * layer.state_size])
        inputs, writes, reads = np.split(channels, sizes, axis=1)
        inputs = inputs.reshape(len(embedded), layer.heads, -1).transpose(1, 0, 2)
        writes = writes.reshape(len(embedded), layer.groups, -1).transpose(1, 2, 0)
        reads = reads.reshape(len(embedded), layer.groups, -1).transpose(1, 0, 2)
        steps = self._steps(embedded).T
        elapsed = np.cumsum(steps * np.exp(self.log_rate)[:, None], axis=1, dtype=np.float64)

        outputs = np.empty((len(positions), layer.heads, layer.head_size), np.float32)
        summed_content = np.empty((len(positions), layer.heads), np.float32)
        for start in range(0, len(positions), ROWS_AT_ONCE):
            rows = positions[start : start + ROWS_AT_ONCE] - first
            seen = slice(max(rows.min() - FORGOTTEN_AFTER, 0), rows.max() + 1)
            log_decay = (elapsed[:, None, seen] - elapsed[:, rows, None]).astype(np.float32)
            decay = np.exp(np.clip(log_decay, -40, 0)) * (np.arange(seen.start, seen.stop) <= rows[:, None])
            matches = (reads[:, rows] @ writes[:, :, seen]).repeat(layer.heads // layer.groups, axis=0)
            kept = decay * steps[:, None, seen]
            outputs[start : start + ROWS_AT_ONCE] = ((matches * kept) @ inputs[:, seen]).transpose(1, 0, 2)
            summed_content[start : start + ROWS_AT_ONCE] = _root_mean_square(kept @ embedded[seen, CONTENT]).T

        # A read that nearly cancels is still as noisy as its terms. Those are larger where tokens repeat and add up.
        memory = 1 / (_softplus(self.step_bias) * np.exp(self.log_rate))
        terms = np.minimum(positions[:, None] + 1, memory / 2)
        state_magnitudes = np.maximum(_softplus(self.step_bias) * np.sqrt(terms), summed_content)
        magnitudes = np.maximum(_root_mean_square(outputs), state_magnitudes * self.typical_output)
        return outputs, self._noise(magnitudes, positions)


@dataclass
class DeltaNet(_Recurrent):
    """`strength` projects to how much of each token's correction is written."""

    layer: DeltaNetLayer
    strength: np.ndarray

    @property
    def output_size(self) -> int:
        return self.layer.value_size

    @property
    def typical_output(self) -> float:
        return 4 * INPUT_UNIT / self.layer.key_size

    def outputs(self, embedded: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Token by token."""
        layer = self.layer
        first = max(positions.min() - FORGOTTEN_AFTER, 0)
        embedded = embedded[first : positions.max() + 1]
        channels = _convolved(embedded @ self.inputs.T, self.taps)
        key_channels = layer.key_heads * layer.key_size
        queries, keys, values = np.split(channels, [key_channels, 2 * key_channels], axis=1)
        queries = self._unit_heads(queries) / np.float32(math.sqrt(layer.key_size))
        keys = self._unit_heads(keys)
        values = values.reshape(len(embedded), layer.heads, 1, -1)
        decays = np.exp(-self._steps(embedded) * np.exp(self.log_rate))[..., None, None]
        strengths = (1 / (1 + np.exp(-embedded @ self.strength.T)))[..., None, None]

        state = np.zeros((layer.heads, layer.key_size, layer.value_size), np.float32)
        every_output = np.empty((len(embedded), layer.heads, layer.value_size), np.float32)
        for token in range(len(embedded)):
            state *= decays[token]
            correction = strengths[token] * (values[token] - keys[token] @ state)
            state += keys[token].transpose(0, 2, 1) * correction
            every_output[token] = (queries[token] @ state)[:, 0]
        outputs = every_output[positions - first]
        magnitudes = np.maximum(_root_mean_square(outputs), self.typical_output / 4)
        return outputs, self._noise(magnitudes, positions)

    def _unit_heads(self, channels: np.ndarray) -> np.ndarray:
        heads = channels.reshape(len(channels), self.layer.key_heads, 1, -1)
        heads = heads / np.sqrt(np.square(heads).sum(axis=-1, keepdims=True) + 1e-6)
        return heads.repeat(self.layer.heads // self.layer.key_heads, axis=1)


def _common(rng: np.random.RandomState, channels: int, heads: int, conv_size: int) -> tuple[np.ndarray, ...]:
    """A head with a longer memory takes smaller steps, so that all have outputs of one size."""
    memories = np.resize(MEMORIES, heads)
    steps = 1 / np.sqrt(memories)
    return (
        INPUT_UNIT * sparse_signs(rng, channels, CONTENT, READ_SIZE),
        rng.choice([-0.5, 0.5], (channels, conv_size)).astype(np.float32),
        INPUT_UNIT * sparse_signs(rng, heads, CONTENT, READ_SIZE),
        _in_bfloat16(np.log(np.expm1(steps))),
        _in_bfloat16(-np.log(memories * steps)),
    )


def mamba2_weights(rng: np.random.RandomState, layer: Mamba2Layer, state_noise: float) -> Mamba2:
    channels = layer.heads * layer.head_size + 2 * layer.groups * layer.state_size
    inputs, taps, step, step_bias, log_rate = _common(rng, channels, layer.heads, layer.conv_size)
    return Mamba2(inputs, taps, step, step_bias, log_rate, state_noise, layer)


def delta_net_weights(rng: np.random.RandomState, layer: DeltaNetLayer, state_noise: float) -> DeltaNet:
    channels = 2 * layer.key_heads * layer.key_size + layer.heads * layer.value_size
    inputs, taps, step, step_bias, log_rate = _common(rng, channels, layer.heads, layer.conv_size)
    strength = 4 * INPUT_UNIT * sparse_signs(rng, layer.heads, CONTENT, READ_SIZE)
    return DeltaNet(inputs, taps, step, step_bias, log_rate, state_noise, layer, strength)
