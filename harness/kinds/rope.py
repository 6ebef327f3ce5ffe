"""Rotates queries and keys by their positions."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

ROPE_THETA = 2.0**64  # Most dimensions then do not turn, and so are not rounded.
PLAIN_ROPE = {"rope_type": "default", "rope_theta": ROPE_THETA}
STILL_RADIANS = 2.0**-30  # A pair that turns less than this per token is left as it is.
ROPE_NAMES = {"yarn": "YaRN", "deepseek_yarn": "YaRN", "llama3": "Llama 3's RoPE", "longrope": "LongRoPE"}

RopeParameters = tuple[tuple[str, Any], ...]


def scaled_rope_of(module: Any) -> RopeParameters | None:
    """Returns the parameters of the rotary embedding in one of vLLM's modules, unless it is a plain one."""
    for child in vars(module).values():
        parameters = getattr(child, "rope_parameters", None)
        if parameters is None or not hasattr(child, "rotary_dim"):
            continue
        values = vars(parameters)
        if values.get("rope_type", "default") != "default" or "mrope_section" in values:
            return frozen(sorted(values.items()))
    return None


def frozen(value: Any) -> Any:
    """Turns lists into tuples, at any depth."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    return value


def rope_name(parameters: RopeParameters) -> str:
    values = dict(parameters)
    if "mrope_section" in values:
        return "M-RoPE"
    return ROPE_NAMES.get(values["rope_type"], f"{values['rope_type']} RoPE")


@dataclass(frozen=True)
class Rotary:
    """The oracle lists a head's dimensions in `order`, which puts each turning pair side by side, at the front."""

    order: np.ndarray
    frequencies: tuple[float, ...]  # Radians per token.

    def apply(self, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Rotates [heads, tokens, size] in place."""
        turns = _turns(self.frequencies, 2 ** int(positions.max()).bit_length())
        heads.view(np.complex64)[..., : len(self.frequencies)] *= turns[positions]
        return heads


@cache
def _turns(frequencies: tuple[float, ...], positions: int) -> np.ndarray:
    return np.exp(1j * np.outer(np.arange(positions), frequencies)).astype(np.complex64)


def plain_rotary(head_size: int, rope_size: int, interleaved: bool) -> Rotary:
    """Turns the last `rope_size` dimensions of a head."""
    start = head_size - rope_size
    turning = np.arange(start, head_size)
    if not interleaved:
        turning = turning.reshape(2, -1).T.ravel()
    frequencies = ROPE_THETA ** (-np.arange(0, rope_size, 2) / max(rope_size, 1))
    order = np.concatenate([turning, np.arange(start)])
    return Rotary(order, tuple(frequencies[frequencies > STILL_RADIANS]))
