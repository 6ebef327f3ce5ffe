"""Gives a quantised cache scales that differ by layer, between keys and values, and by token.

The format holds a tracer's keys and values exactly, but only under their own scales. The bound is therefore that of
the model's dtype. Steps at which a sound kernel has to round to fp8 get a larger noise scale instead.
"""

from dataclasses import dataclass

import numpy as np

from harness.kinds.base import Config, ModelLayers, Tensors
from harness.kinds.rounding import PER_TOKEN_DTYPES, ROUNDOFF
from harness.kinds.tokens import CONTENT, ONE

# This factor takes more bits than fp8 has, and no more than bfloat16 has. So a scale shows even if it is never loaded.
ODD_FACTOR = 17 / 16
FP8_NOISE = 2.0**-5  # Half of fp8's roundoff, since the bound allows six roundings and three are enough.
SMALLEST_PEAK = 7.0  # It is above every other key and value, and is fp8's largest number over a power of two.

COMPRESSED_TENSORS = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
FP8_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}


@dataclass(frozen=True)
class Scales:
    """Holds a layer's scales in the checkpoint, and the noise that its cache adds, in the model's roundoffs."""

    query: float = 1.0
    key: float = 1.0
    value: float = 1.0
    weight_noise: float = 0.0  # A kernel may round attention weights to fp8.
    score_noise: float = 0.0  # Rotated queries and keys are not exact in the cache's format.

    def tensors(self) -> Tensors:
        if self.key == 1:
            return {}
        scales = {"q": self.query, "k": self.key, "v": self.value}
        return {f"self_attn.{name}_scale": np.array([scale]) for name, scale in scales.items()}


def has_checkpoint_scales(model: ModelLayers) -> bool:
    return model.scaled and model.kv_cache_dtype not in PER_TOKEN_DTYPES


def scales_of(model: ModelLayers, index: int, exact_scores: bool, query_gain: float = 1.0) -> Scales:
    """Chooses the scales of the model's attention layer number `index`."""
    if not model.scaled:
        return Scales()
    noise = FP8_NOISE / ROUNDOFF[model.dtype]
    score_noise = 0.0 if exact_scores else noise
    if model.kv_cache_dtype in PER_TOKEN_DTYPES:
        return Scales(score_noise=score_noise)
    return Scales(
        query=query_gain * 2.0 ** (1 + index % 3),
        key=ODD_FACTOR * 2.0 ** -(1 + index % 4),
        value=ODD_FACTOR * 2.0 ** -(1 + (index + 2) % 4),
        weight_noise=noise,
        score_noise=score_noise,
    )


def add_peaks(rng: np.random.RandomState, weights: np.ndarray) -> None:
    """Makes each head's last dimension its largest: 1, 2 or 4 times SMALLEST_PEAK, by the token.

    A cache with a scale for each token and head then gets scales that are powers of two apart.
    """
    weights[:, -1] = 0
    for head in weights:
        first, second = CONTENT.start + rng.permutation(CONTENT.stop - CONTENT.start)[:2]
        head[-1, [ONE, first, second]] = SMALLEST_PEAK * np.array([1.5, 1.5, 1.0])


def quantization_keys(model: ModelLayers) -> Config:
    if not has_checkpoint_scales(model):
        return {}
    return {"quantization_config": COMPRESSED_TENSORS | {"kv_cache_scheme": FP8_SCHEME}}
