"""The kinds of layer that keep a cache, by the sizes that shape it."""

from dataclasses import dataclass


class UnknownCache(Exception):
    """The config is fine, but its cache cannot be determined. The message completes "cannot size the cache: "."""


@dataclass(frozen=True)
class AttentionLayer:
    """`window` counts the current token. With `chunk`, a token sees only its own stretch of that many."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class MlaLayer:
    """Multi-head latent attention. A token caches one latent and one rotary key for all heads."""

    heads: int
    latent_size: int
    rope_size: int
    nope_size: int
    value_size: int


@dataclass(frozen=True)
class Mamba2Layer:
    heads: int
    head_size: int
    state_size: int
    groups: int
    conv_size: int


@dataclass(frozen=True)
class DeltaNetLayer:
    """A gated delta net, as in Qwen3-Next."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    conv_size: int


@dataclass(frozen=True)
class OtherLayer:
    """A cache that none of the above describes. `kind` names it for people."""

    kind: str


Layer = AttentionLayer | MlaLayer | Mamba2Layer | DeltaNetLayer | OtherLayer


@dataclass(frozen=True)
class ModelLayers:
    """The layers that keep a cache, in order, before tensor parallelism.

    The dtypes are what vLLM makes of `auto` for this model. `auto` itself means the dtype that it is served in.
    """

    layers: tuple[Layer, ...]
    dtype: str
    max_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    state_dtype: str = "auto"
    shared_layers: int = 0  # Further attention layers, which read another's cache and keep none.
