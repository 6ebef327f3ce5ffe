"""Derives a tracer's layers from a model's: the same cache geometry, with less to compute."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotMirror, Layer, ModelLayers, Size
from harness.kinds.registry import fit
from harness.kinds.rounding import CACHE_DTYPES, ROUNDOFF, SCALED_CACHE_DTYPES
from harness.tracer.model.spec import TracerSpec

MAX_LAYERS = 64
DEFAULT_MAX_TOKENS = 2**17  # The oracle takes minutes and some GB for a context this long.
MAX_TOKENS = 2**20

FULL = Size()
ON_CPU = Size(query_width=8192, state_elements=2**17)
INTERPRETED = Size(query_width=384, kv_heads=2, state_elements=2**15)


def _pattern(layers: list[Layer], least: int) -> list[Layer]:
    """Takes the first layers, with runs of one kind cut to two, until there are enough and each kind came twice."""
    if len(set(layers)) == 1:
        return layers[:least]
    longest_run = 2 if least > 2 else 1
    shortened: list[Layer] = []
    for _, run in groupby(layers):
        shortened += list(run)[:longest_run]
    wanted = Counter(shortened) & Counter(list(set(shortened)) * longest_run)
    for count in range(least, len(shortened)):
        if Counter(shortened[:count]) >= wanted:
            return shortened[:count]
    return shortened


def _kept_layers(real: Sequence[Layer], size: Size) -> list[Layer]:
    """Gives every stage of a pipeline the same layers. Then it adds one of each kind that reads another's cache."""
    stages = size.workers.pp
    with_own_cache = [layer for layer in real if layer.reads is None]
    kept = _pattern(with_own_cache, math.ceil(size.layers / stages)) * stages
    last_index = {layer: index for index, layer in enumerate(kept)}
    for layer in real:
        if layer.reads is not None and stages == 1:  # A reader and its source might fall into different stages.
            reader = replace(layer, reads=last_index[real[layer.reads]])
            if reader not in kept:
                kept.append(reader)
    return kept


def _smaller(layers: list[Layer], size: Size) -> list[Layer]:
    """Lets attention lose heads in step with the states, so that vLLM makes blocks of about the same size."""
    excess = max(1, *(layer.excess(size) for layer in layers))
    factor = 2 ** math.ceil(math.log2(excess))
    small = [layer.divided(factor, size.workers).narrowed(size) for layer in layers]
    # Some architectures have one number of query heads for layers of several shapes.
    head_counts = {layer.heads for layer in layers if type(layer) is AttentionLayer}
    if len(head_counts) == 1:
        common_multiple = math.lcm(*(layer.heads for layer in small if type(layer) is AttentionLayer))
        for index, layer in enumerate(small):
            if type(layer) is AttentionLayer:
                small[index] = replace(layer, heads=min(common_multiple, *head_counts))
    return small


def with_window(model: ModelLayers, window: int | None, layer_types: Sequence[str] | None = None) -> ModelLayers:
    """Puts the window on the layers that `layer_types` names, or else on those that have one, or else on all."""
    attention = model.of_kind(AttentionLayer)
    if window and not attention:
        raise CannotMirror("it has no layer that could take a window")
    has_windows = any(layer.window for layer in attention)
    layers = list(model.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, AttentionLayer):
            windowed = bool(layer.window) or not has_windows
            if isinstance(layer_types, list) and len(layer_types) == len(layers):
                windowed = layer_types[index] == "sliding_attention"
            layers[index] = replace(layer, window=window if windowed else None)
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
        layer.check()
    if fit(spec)[1] != spec:
        raise CannotMirror(f"no architecture has all of {', '.join(spec.traits())}")


def mirror(
    model: ModelLayers,
    name: str,
    size: Size,
    dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    max_tokens: int | None = None,
) -> TracerSpec:
    """Returns the model's tracer, which names whatever it lacks. Raises CannotMirror, with the reason."""
    if dtype != "auto":
        model = replace(model, dtype=dtype)
    if kv_cache_dtype != "auto":
        model = replace(model, kv_cache_dtype=kv_cache_dtype)
    model = replace(model, scaled=model.kv_cache_dtype in SCALED_CACHE_DTYPES)
    for layer in model.layers:
        layer.check()

    wanted_tokens = max_tokens or min(model.max_tokens, DEFAULT_MAX_TOKENS)
    max_tokens = min(wanted_tokens, size.max_tokens or wanted_tokens)
    kept = _kept_layers(model.layers, size)
    small = _smaller(kept, replace(size, window=size.window or max_tokens * 3 // 4))
    spec = TracerSpec(
        layers=tuple(small),
        dtype=model.dtype,
        kv_cache_dtype=model.kv_cache_dtype,
        state_dtype=model.state_dtype,
        max_tokens=max_tokens,
        model=name,
        scaled=model.scaled,
        extreme_scores=model.dtype == "bfloat16" and model.kv_cache_dtype in ("auto", "bfloat16"),
        tp=size.workers.tp,
    )
    _, spec = fit(spec)
    check_spec(spec)

    shrunk = []
    if len(spec.layers) < len(model.layers):
        shrunk.append(f"{len(spec.layers)} of {len(model.layers)} layers")
    for before, after in zip(kept, spec.layers, strict=False):  # Only layers at the end may have been dropped.
        shrunk += before.differences(after)
    if max_tokens < wanted_tokens:
        shrunk.append(f"contexts of {max_tokens:,} for {wanted_tokens:,} tokens")
    lacking = [trait for trait in model.traits() if trait not in spec.traits()]
    lacking += model.not_mirrored
    return replace(spec, shrunk=tuple(dict.fromkeys(shrunk)), not_mirrored=tuple(dict.fromkeys(lacking)))
