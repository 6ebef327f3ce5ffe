"""From a model's layers to those of its tracer: the same cache geometry, with less to compute."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from harness.models.layers import AttentionLayer, DeltaNetLayer, Layer, Mamba2Layer, MlaLayer, ModelLayers, OtherLayer
from harness.tracer.model.architectures import CannotMirror, architecture
from harness.tracer.model.rounding import CACHE_DTYPES, ROUNDOFF
from harness.tracer.model.spec import TracerLayer, TracerSpec

MIN_HEAD_SIZE = 8
MAX_HEAD_SIZE = 1024
MAX_HEADS = 256
MAX_LAYERS = 64
DEFAULT_MAX_TOKENS = 32_768
MAX_TOKENS = 2**20


@dataclass(frozen=True)
class Size:
    """How much of a model a tracer keeps. None keeps all."""

    layers: int = 4
    query_width: int | None = None  # Query heads times their size.
    kv_heads: int | None = None
    state_elements: int | None = None
    window: int | None = None
    max_tokens: int | None = None


FULL = Size()
ON_CPU = Size(query_width=8192, state_elements=2**17)
INTERPRETED = Size(query_width=384, kv_heads=2, state_elements=2**15)


def _pattern(layers: list[TracerLayer], least: int) -> list[TracerLayer]:
    """The first layers, with runs of one kind cut to two, until there are enough and each kind has come twice."""
    if len(set(layers)) == 1:
        return layers[:least]
    longest_run = 2 if least > 2 else 1
    shortened = [layer for _, run in groupby(layers) for layer in list(run)[:longest_run]]
    wanted = Counter({layer: min(count, longest_run) for layer, count in Counter(shortened).items()})
    for count in range(least, len(shortened)):
        if Counter(shortened[:count]) >= wanted:
            return shortened[:count]
    return shortened


def _state_elements(layer: TracerLayer) -> int:
    if isinstance(layer, Mamba2Layer):
        return layer.heads * layer.head_size * layer.state_size
    if isinstance(layer, DeltaNetLayer):
        return layer.heads * layer.key_size * layer.value_size
    return 0


def _divided(layer: TracerLayer, by: int) -> TracerLayer:
    """With a share of its heads, as under tensor parallelism. One of each stays."""

    def share(heads: int) -> int:
        return heads // math.gcd(heads, by)

    if isinstance(layer, AttentionLayer):
        kv_heads = share(layer.kv_heads)
        return replace(layer, kv_heads=kv_heads, heads=layer.heads // layer.kv_heads * kv_heads)
    if isinstance(layer, Mamba2Layer):
        return replace(layer, heads=share(layer.heads), groups=share(layer.groups))
    if isinstance(layer, DeltaNetLayer):
        key_heads = share(layer.key_heads)
        return replace(layer, key_heads=key_heads, heads=layer.heads // layer.key_heads * key_heads)
    return layer


def _smaller_states(layers: list[TracerLayer], most_elements: int) -> list[TracerLayer]:
    """Attention loses heads in step with the states, so that vLLM makes blocks of about the same size."""
    elements = max(map(_state_elements, layers))
    if elements <= most_elements:
        return layers
    factor = 2 ** math.ceil(math.log2(elements / most_elements))
    return [_divided(layer, factor) for layer in layers]


def _narrower(layer: TracerLayer, size: Size) -> TracerLayer:
    if isinstance(layer, MlaLayer) and size.query_width:
        return replace(layer, heads=min(layer.heads, max(size.query_width // layer.latent_size, 2)))
    if not isinstance(layer, AttentionLayer):
        return layer
    group = layer.heads // layer.kv_heads
    kv_heads = min(layer.kv_heads, size.kv_heads or layer.kv_heads)
    if size.query_width:
        group = min(group, max(size.query_width // (kv_heads * layer.head_size), 2))
    window = layer.window and min(layer.window, size.window or layer.window)
    return replace(layer, heads=group * kv_heads, kv_heads=kv_heads, window=window, soft_cap=None)


def _checked(layer: Layer) -> TracerLayer:
    if isinstance(layer, OtherLayer):
        raise CannotMirror(f"it has {layer.kind}")
    if layer.heads > MAX_HEADS:
        raise CannotMirror(f"it has {layer.heads} heads, over the limit of {MAX_HEADS}")
    if isinstance(layer, AttentionLayer):
        if layer.head_size % 2 or not MIN_HEAD_SIZE <= layer.head_size <= MAX_HEAD_SIZE:
            raise CannotMirror(
                f"its head size is {layer.head_size}, not even and from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}"
            )
        if layer.heads % layer.kv_heads:
            raise CannotMirror(f"its {layer.heads} query heads do not divide among {layer.kv_heads} KV heads")
    return layer


def _differences(real: list[TracerLayer], kept: list[TracerLayer], small: list[TracerLayer]) -> tuple[str, ...]:
    notes = [f"{len(kept)} of {len(real)} layers"] if len(kept) < len(real) else []
    for before, after in zip(kept, small, strict=True):
        recurrent = isinstance(before, Mamba2Layer | DeltaNetLayer)
        names = {"heads": "state heads" if recurrent else "query heads", "kv_heads": "KV heads"}
        for field, name in names.items():
            if getattr(before, field, None) != getattr(after, field, None):
                notes.append(f"{getattr(after, field)} of {getattr(before, field)} {name}")
        if isinstance(before, AttentionLayer) and isinstance(after, AttentionLayer):
            if before.window != after.window:
                notes.append(f"a window of {after.window} for {before.window}, so that contexts pass it")
            if before.soft_cap:
                notes.append("no soft cap on scores")
    return tuple(dict.fromkeys(notes))


def with_window(model: ModelLayers, window: int, layer_types: Sequence[str] | None = None) -> ModelLayers:
    """On the layers that `layer_types` names. Otherwise it resizes the model's own windows, or goes on all."""
    has_windows = any(isinstance(layer, AttentionLayer) and layer.window for layer in model.layers)
    if not any(isinstance(layer, AttentionLayer) for layer in model.layers):
        raise CannotMirror("it has no layer that could take a window")
    layers = list(model.layers)
    for at, layer in enumerate(layers):
        if isinstance(layer, AttentionLayer):
            windowed = bool(layer.window) or not has_windows
            if isinstance(layer_types, list) and len(layer_types) == len(layers):
                windowed = layer_types[at] == "sliding_attention"
            layers[at] = replace(layer, window=window if windowed else None)
    return replace(model, layers=tuple(layers))


def check_spec(spec: TracerSpec) -> None:
    """Raises CannotMirror, with the reason."""
    if spec.kv_cache_dtype not in CACHE_DTYPES or spec.dtype not in ROUNDOFF:
        raise CannotMirror(f"the oracle cannot round as a cache of {spec.kv_cache_dtype} in {spec.dtype} does")
    if not 0 < spec.max_tokens <= MAX_TOKENS:
        raise CannotMirror(f"contexts of {spec.max_tokens:,} tokens are over the limit of {MAX_TOKENS:,}")
    if len(spec.layers) > MAX_LAYERS:
        raise CannotMirror(f"it would take {len(spec.layers)} layers, over the limit of {MAX_LAYERS}")
    for layer in spec.layers:
        _checked(layer)
    architecture(spec)


def mirror(
    model: ModelLayers,
    name: str,
    size: Size,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    max_tokens: int | None = None,
) -> TracerSpec:
    """Raises CannotMirror, with the reason."""
    dtype = model.dtype if dtype == "auto" else dtype
    kv_cache_dtype = model.kv_cache_dtype if kv_cache_dtype == "auto" else kv_cache_dtype
    if not model.layers:
        raise CannotMirror("it keeps no cache")
    max_tokens = max_tokens or min(model.max_tokens or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS)
    shorter: tuple[str, ...] = ()
    if size.max_tokens and size.max_tokens < max_tokens:
        shorter = (f"contexts of {size.max_tokens:,} for {max_tokens:,} tokens",)
        max_tokens = size.max_tokens

    real = [_checked(layer) for layer in model.layers]
    kept = _pattern(real, size.layers)
    small = _smaller_states(kept, size.state_elements) if size.state_elements else kept
    size = replace(size, window=size.window or max_tokens * 3 // 4)
    small = [_narrower(layer, size) for layer in small]
    differences = _differences(real, kept, small) + shorter
    if model.shared_layers:
        differences += (f"none of the {model.shared_layers} layers that read another layer's cache",)
    spec = TracerSpec(tuple(small), dtype, kv_cache_dtype, model.state_dtype, max_tokens, name, differences)
    check_spec(spec)
    return spec
