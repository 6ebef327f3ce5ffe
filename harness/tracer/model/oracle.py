"""Builds a whole tracer, and computes the logits that it has to give. Nothing here comes from an engine.

Each logit reads one group of heads (for attention, one KV head) of one layer. So a wrong logit says where the fault is.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.kinds import tokens
from harness.kinds.base import Mixer
from harness.kinds.draft import draft_for
from harness.kinds.registry import fit
from harness.kinds.rounding import error_bound
from harness.kinds.tokens import BANK_SIZE, BANKS, READ_SIZE
from harness.tracer.model.spec import TracerSpec

MLP_SIZE = 16  # Its weights are zero.
MIN_WRITE_SIZE = 192
MIN_DIMENSIONS_PER_GROUP = 4
LOGIT_SPREAD = 2.0  # With one token in the context. Longer ones average it down.
BANK_PENALTY = 32.0  # For each bit in which a token's bank is not the next one.
# Logprobs are float32 sums of terms as large as that penalty, which limits how small a logit can be told.
MIN_NOISE_SCALE = 0.01
LOGIT_NOISE = 0.5  # A logit is rounded itself, which adds this share of its size to the scale.


@dataclass(frozen=True)
class Readout:
    """Dimensions `columns` of the written part are made from the outputs of these heads of this layer."""

    layer: int
    group: int
    heads: slice
    columns: np.ndarray


@dataclass(frozen=True)
class Exact:
    """Holds the next bank's logits and the scales of their rounding noise, both as [rows, BANK_SIZE].

    They are made from `written`, the written part of the hidden state, and the `variance` of its rounding noise.
    """

    banks: np.ndarray
    logits: np.ndarray
    scales: np.ndarray
    written: np.ndarray
    variance: np.ndarray


def _noise_scales(variance: np.ndarray, logit_sizes: np.ndarray) -> np.ndarray:
    return np.sqrt(variance + (LOGIT_NOISE * logit_sizes) ** 2 + MIN_NOISE_SCALE**2)


def _readout_weights(rng: np.random.RandomState, mixer: Mixer, head_groups: int, logits: int) -> np.ndarray:
    """Draws signs times a power of two."""
    inputs = mixer.heads // head_groups * mixer.output_size
    size = 2.0 ** round(math.log2(LOGIT_SPREAD / mixer.typical_output / math.sqrt(inputs)))
    return rng.choice([-size, size], (mixer.heads, mixer.output_size, logits)).astype(np.float32)


class Tracer:
    def __init__(self, spec: TracerSpec) -> None:
        self.spec = spec
        self.bound = error_bound(spec.dtype, spec.kv_cache_dtype, spec.scaled)
        groups = []
        for index, layer in enumerate(spec.layers):
            groups += [(group, index) for group in range(layer.head_groups)]
        groups.sort()  # This order passes through all layers before it returns to one.
        write_size = max(MIN_WRITE_SIZE, MIN_DIMENSIONS_PER_GROUP * len(groups))
        architecture, _ = fit(spec)
        self.architecture = architecture(spec, READ_SIZE + write_size, math.lcm(MLP_SIZE, spec.tp))
        self.draft = draft_for(self.architecture, spec.draft)
        self.hidden_size = self.architecture.hidden_size
        self.write_size = write_size // len(groups) * len(groups)

        rng = np.random.RandomState(1)
        self.mixers: list[Mixer] = []
        for layer in spec.layers:
            self.mixers.append(layer.mixer(rng, self.architecture, self.mixers))
        for layer, mixer in zip(spec.layers, self.mixers, strict=True):
            mixer.read_out(_readout_weights(rng, mixer, layer.head_groups, self.write_size // len(groups)))

        self.readout_of_column = np.arange(self.write_size) % len(groups)
        self.readouts = []
        for at, (group, index) in enumerate(groups):
            heads = self.mixers[index].heads // spec.layers[index].head_groups
            own_heads = slice(group * heads, (group + 1) * heads)
            self.readouts.append(Readout(index, group, own_heads, np.flatnonzero(self.readout_of_column == at)))

        # A bank's first token has the logit 0. That gives the others' logits from their logprobs.
        live_tokens = np.arange(BANKS * (BANK_SIZE - 1)).reshape(BANKS, -1)
        self.columns = np.pad(live_tokens % self.write_size, ((0, 0), (1, 0)))
        self.signs = np.pad(rng.choice([-1.0, 1.0], live_tokens.shape), ((0, 0), (1, 0)))

    def _written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the written part of the hidden state, and the variance of its rounding noise."""
        by_layer = [mixer.written(sequence[: positions[-1] + 1], positions) for mixer in self.mixers]
        written = np.empty((len(positions), self.write_size))
        variance = np.empty_like(written)
        for readout in self.readouts:
            shares, variances = by_layer[readout.layer]
            written[:, readout.columns] = shares[readout.heads].sum(axis=0)
            variance[:, readout.columns] = variances[readout.heads].sum(axis=0)
        return written, variance

    def exact(self, sequence: np.ndarray, positions: np.ndarray) -> Exact:
        """Returns the logits after the tokens at `positions`, which ascend."""
        written, variance = self._written(sequence, positions)
        return self.exact_from(tokens.next_bank(sequence[positions]), written, variance)

    def exact_from(self, banks: np.ndarray, written: np.ndarray, variance: np.ndarray) -> Exact:
        logits = np.take_along_axis(written, self.columns[banks], axis=1) * self.signs[banks]
        logit_variance = np.take_along_axis(variance, self.columns[banks], axis=1) * np.abs(self.signs[banks])
        return Exact(banks, logits, _noise_scales(logit_variance, logits), written, variance)

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Says at which of the positions each of the layers' own conditions holds."""
        conditions: dict[str, np.ndarray] = {}
        for mixer in self.mixers:
            conditions |= mixer.conditions(sequence, positions)
        return conditions

    @property
    def condition_names(self) -> tuple[str, ...]:
        return tuple(self.conditions(np.zeros(1, int), np.zeros(1, int)))

    def of_all_banks(self, exact: Exact, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns these rows' logits and their scales for the whole vocabulary, as [rows, VOCABULARY_SIZE]."""
        columns = self.columns.ravel()
        signs = self.signs.ravel()
        differing_bits = tokens.bits_apart(exact.banks[rows], np.arange(BANKS))
        penalties = BANK_PENALTY * differing_bits.repeat(BANK_SIZE, axis=1)
        unpenalised = exact.written[rows][:, columns] * signs
        logit_variance = exact.variance[rows][:, columns] * np.abs(signs)
        return unpenalised - penalties, _noise_scales(logit_variance, np.abs(unpenalised) + penalties)


@lru_cache(maxsize=2)
def tracer_of(spec: TracerSpec) -> Tracer:
    return Tracer(spec)
