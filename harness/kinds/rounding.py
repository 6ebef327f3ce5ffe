"""Says what rounding may do to a tracer's logits, and how a quantised cache stores keys and values."""

import numpy as np

# The largest relative error of one rounding. GPU kernels may multiply float32 as TF32, which has float16's precision.
ROUNDOFF = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-11}
BOUND_IN_ROUNDOFFS = 6.0

# Mantissa bits, the exponent of the smallest normal number, and the largest number.
FLOAT8 = {"fp8": (3, -6, 448), "fp8_e4m3": (3, -6, 448), "fp8_e5m2": (2, -14, 57344)}
INT8_PER_TOKEN_HEAD = "int8_per_token_head"
FP8_PER_TOKEN_HEAD = "fp8_per_token_head"
PER_TOKEN_DTYPES = (INT8_PER_TOKEN_HEAD, FP8_PER_TOKEN_HEAD)
SCALED_CACHE_DTYPES = ("fp8", "fp8_e4m3", *PER_TOKEN_DTYPES)
CACHE_DTYPES = ("auto", "bfloat16", "float16", *FLOAT8, *PER_TOKEN_DTYPES, "fp8_ds_mla")
# These widen the bound of a tracer without scales, for kernels that round queries and attention weights too.
CACHE_ROUNDOFF = dict.fromkeys(SCALED_CACHE_DTYPES, 2.0**-4) | {"fp8_e5m2": 2.0**-3, INT8_PER_TOKEN_HEAD: 2.0**-8}
CACHE_BOUND_IN_ROUNDOFFS = 3.0


def error_bound(dtype: str, kv_cache_dtype: str, scaled: bool = False) -> float:
    """Returns the largest error of a healthy engine, in units of the oracle's noise scale. It depends on no engine."""
    bound = BOUND_IN_ROUNDOFFS * max(ROUNDOFF[dtype], ROUNDOFF.get(kv_cache_dtype, 0))
    if scaled:
        return bound
    return float(np.hypot(bound, CACHE_BOUND_IN_ROUNDOFFS * CACHE_ROUNDOFF.get(kv_cache_dtype, 0)))


def as_cached(values: np.ndarray, kv_cache_dtype: str, scale: float | np.ndarray = 1.0) -> np.ndarray:
    """Returns keys or values as they come back from the cache. The last axis is one token's head."""
    if kv_cache_dtype == FP8_PER_TOKEN_HEAD:
        peaks = np.abs(values).max(axis=-1, keepdims=True)
        return as_cached(values, "fp8", np.maximum(peaks / FLOAT8["fp8"][2], 1e-6))
    if kv_cache_dtype in FLOAT8:
        values = values / scale
        mantissa_bits, min_exponent, largest = FLOAT8[kv_cache_dtype]
        exponent = np.maximum(np.frexp(values)[1] - 1, min_exponent)
        step = np.exp2(exponent - mantissa_bits, dtype=np.float32)
        return np.clip(np.round(values / step) * step, -largest, largest) * scale
    if kv_cache_dtype == INT8_PER_TOKEN_HEAD:
        step = np.maximum(np.abs(values).max(axis=-1, keepdims=True) / 127, 1e-6)
        return np.round(values / step) * step
    return values
