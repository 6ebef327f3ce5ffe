"""Describes what vLLM caches on one device, in bytes."""

from dataclasses import dataclass

from harness.kv import planner

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CACHE_DTYPE_BYTES = DTYPE_BYTES | {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}


class UnknownCache(Exception):
    """The config is fine, but its cache cannot be determined. The message completes "cannot size the cache: "."""


@dataclass(frozen=True)
class Serving:
    """`state_dtype` is that of the recurrent state; the convolution's inputs keep the model's."""

    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    state_dtype: str = "auto"
    tp: int = 1

    def resolved(self, dtype: str = "auto", kv_cache_dtype: str = "auto", state_dtype: str = "auto") -> "Serving":
        """Puts the model's own dtypes in the place of `auto`. Where those are `auto` too, it takes the served one."""
        dtype = _first_stated(self.dtype, dtype)
        kv_cache_dtype = _first_stated(self.kv_cache_dtype, kv_cache_dtype, dtype)
        return Serving(dtype, kv_cache_dtype, _first_stated(self.state_dtype, state_dtype, dtype), self.tp)


def _first_stated(*dtypes: str) -> str:
    return next(dtype for dtype in dtypes if dtype != "auto")


@dataclass(frozen=True)
class ModelCache:
    """Holds a model's cache under vLLM's own rule. `names` has the kind of each layer of `stock`, for people.

    `is_plain` means that the block policies can take it: it has only states and full or windowed attention.
    """

    model_type: str
    serving: Serving
    stock: planner.Plan
    names: tuple[str, ...]
    is_plain: bool
    max_tokens: int
    source: str
    notes: tuple[str, ...] = ()
