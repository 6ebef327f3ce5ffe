"""Rotates queries and keys by their positions, plainly or as a model with scaled RoPE does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from harness.kinds.base import CannotMirror, Config

ROPE_THETA = 2.0**64  # Most dimensions then do not turn, and so are not rounded.
PLAIN_ROPE = {"rope_type": "default", "rope_theta": ROPE_THETA}
STILL_RADIANS = 2.0**-30  # A pair that turns less than this per token is left as it is.
ROPE_NAMES = {"yarn": "YaRN", "deepseek_yarn": "YaRN", "llama3": "Llama 3's RoPE", "longrope": "LongRoPE"}
MIRRORED_TYPES = ("default", "linear", "llama3", "yarn", "deepseek_yarn", "longrope", "proportional")

RopeParameters = tuple[tuple[str, Any], ...]


def scaled_rope_of(module: Any) -> RopeParameters | None:
    """Returns the parameters of the rotary embedding in one of vLLM's modules, unless it is a plain one."""
    for child in vars(module).values():
        parameters = getattr(child, "rope_parameters", None)
        if parameters is None or not hasattr(child, "rotary_dim"):
            continue
        values = {"rope_type": "default", "rope_theta": 10000.0} | vars(parameters)
        if values["rope_type"] != "default" or "mrope_section" in values:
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


def rope_keys(of_layers: Sequence[RopeParameters | None], takes_mrope: bool = False) -> Config:
    """Returns the config for the one kind of RoPE that these layers have. Raises CannotMirror for any other."""
    if not any(of_layers):
        return {}
    if len(set(of_layers)) > 1:
        raise CannotMirror("its layers differ in their RoPE")
    values = dict(of_layers[0] or ())
    is_unusual = values["rope_type"] not in MIRRORED_TYPES or "rope_dim" in values
    if is_unusual or ("mrope_section" in values and not takes_mrope):
        raise CannotMirror(f"it has {rope_name(frozen(list(values.items())))}")
    return {"rope_theta": values["rope_theta"], "rope_parameters": values}


@dataclass(frozen=True)
class Rotary:
    """The oracle lists a head's dimensions in `order`, which puts each turning pair side by side, at the front."""

    order: np.ndarray
    frequencies: tuple[float, ...]  # Radians per token.
    gain: float = 1.0  # Some kinds of RoPE also lengthen what they turn.

    @property
    def turning(self) -> np.ndarray:
        return self.order[: 2 * len(self.frequencies)]

    def leaves_alone(self, dimension: int, tokens: int) -> bool:
        """Says whether this dimension keeps its value over so many tokens, to well within bfloat16's rounding."""
        pair = int(np.flatnonzero(self.order == dimension)[0]) // 2
        return pair >= len(self.frequencies) or (self.gain == 1 and self.frequencies[pair] * tokens < 2**-7)

    def apply(self, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Rotates [heads, tokens, size] in place."""
        turns = _turns(self.frequencies, self.gain, 2 ** int(positions.max(initial=0)).bit_length())
        heads.view(np.complex64)[..., : len(self.frequencies)] *= turns[positions]
        return heads


@cache
def _turns(frequencies: tuple[float, ...], gain: float, positions: int) -> np.ndarray:
    return (gain * np.exp(1j * np.outer(np.arange(positions), frequencies))).astype(np.complex64)


def _order(head_size: int, turning: np.ndarray, interleaved: bool) -> np.ndarray:
    still = np.setdiff1d(np.arange(head_size), turning)
    if not interleaved:
        turning = turning.reshape(2, -1).T.ravel()
    return np.concatenate([turning, still])


def _frequencies(theta: float, rope_size: int) -> np.ndarray:
    return theta ** (-np.arange(0, rope_size, 2) / max(rope_size, 1))


def plain_rotary(head_size: int, rope_size: int, interleaved: bool) -> Rotary:
    """Turns the last `rope_size` dimensions of a head."""
    order = _order(head_size, np.arange(head_size - rope_size, head_size), interleaved)
    frequencies = _frequencies(ROPE_THETA, rope_size)
    return Rotary(order, tuple(frequencies[frequencies > STILL_RADIANS]))


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(values: Config, frequencies: np.ndarray) -> tuple[np.ndarray, float]:
    """Slows the pairs that turn less than `beta_fast` times over the original context, fully from `beta_slow` on."""
    factor = values["factor"]
    pairs = len(frequencies)
    turns = np.array([values.get("beta_fast", 32), values.get("beta_slow", 1)])
    wavelengths = values["original_max_position_embeddings"] / turns
    first, last = pairs * np.log(wavelengths / (2 * math.pi)) / math.log(values["rope_theta"])
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)

    gain = yarn_gain(factor, 1)
    if values["rope_type"] == "deepseek_yarn" or (values.get("mscale") and values.get("mscale_all_dim")):
        gain = yarn_gain(factor, values.get("mscale", 1)) / yarn_gain(factor, values.get("mscale_all_dim", 0))
    return frequencies * (1 - slowed + slowed / factor), values.get("attention_factor") or gain


def _llama3(values: Config, frequencies: np.ndarray) -> np.ndarray:
    turns = values["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = values["low_freq_factor"], values["high_freq_factor"]
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return frequencies * (kept + (1 - kept) / values["factor"])


def _longrope(values: Config, frequencies: np.ndarray, max_tokens: int) -> tuple[np.ndarray, float]:
    """Chooses one set of factors for all requests by the longest context, as vLLM does."""
    original = values["original_max_position_embeddings"]
    length = "long" if max_tokens > original else "short"
    gain = math.sqrt(1 + math.log(max(max_tokens / original, 1), original))
    return frequencies / np.array(values[f"{length}_factor"]), values.get(f"{length}_mscale") or gain


def own_rotary(parameters: RopeParameters, head_size: int, max_tokens: int, last: int | None = None) -> Rotary:
    """Rotates as the model does. `last` is for MLA, which turns so many dimensions at the end, interleaved."""
    values = dict(parameters)
    rope_size = last or int(head_size * values.get("partial_rotary_factor", 1))
    turning = np.arange(head_size - last, head_size) if last else np.arange(rope_size)
    frequencies = _frequencies(values["rope_theta"], rope_size)
    gain = 1.0
    match values["rope_type"]:
        case "linear":
            frequencies /= values["factor"]
        case "llama3":
            frequencies = _llama3(values, frequencies)
        case "yarn" | "deepseek_yarn":
            frequencies, gain = _yarn(values, frequencies)
        case "longrope":
            frequencies, gain = _longrope(values, frequencies, max_tokens)
        case "proportional":  # It pairs dimensions as if all of them turned.
            turning = np.arange(head_size)
            frequencies = _frequencies(values["rope_theta"], head_size)[: rope_size // 2]
    return Rotary(_order(head_size, turning, interleaved=bool(last)), tuple(frequencies), gain)
