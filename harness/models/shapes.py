"""What vLLM caches on one device, in bytes."""

from dataclasses import dataclass

from harness.kv import planner
from harness.kv.planner import Attention, CacheShape
from harness.models.layers import AttentionLayer, DeltaNetLayer, Mamba2Layer, MlaLayer, ModelLayers
from harness.util.errors import UsageError

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
CACHE_DTYPE_BYTES = DTYPE_BYTES | {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
NAMES = {AttentionLayer: "attention", MlaLayer: "MLA", Mamba2Layer: "Mamba-2", DeltaNetLayer: "gated delta net"}


@dataclass(frozen=True)
class Serving:
    """`state_dtype` is that of the recurrent state; the convolution's inputs keep the model's."""

    dtype: str
    kv_cache_dtype: str
    state_dtype: str
    tp: int = 1

    def resolved(self, dtype: str, kv_cache_dtype: str, state_dtype: str) -> "Serving":
        """With the model's own dtypes in the place of `auto`. Where those are `auto` too, it is the served one."""
        dtype = _first_stated(self.dtype, dtype)
        kv_cache_dtype = _first_stated(self.kv_cache_dtype, kv_cache_dtype, dtype)
        return Serving(dtype, kv_cache_dtype, _first_stated(self.state_dtype, state_dtype, dtype), self.tp)


BY_DEFAULT = Serving("auto", "auto", "auto")


@dataclass(frozen=True)
class ModelCache:
    """A model's cache under vLLM's own rule. `names` has the kind of each layer of `stock`, for people.

    `is_plain` means that the block policies can take it: it has only states and full or windowed attention.
    """

    model_type: str
    serving: Serving
    stock: planner.Plan
    names: tuple[str, ...]
    is_plain: bool
    max_tokens: int | None
    source: str
    notes: tuple[str, ...] = ()


def _first_stated(*dtypes: str) -> str:
    return next(dtype for dtype in dtypes if dtype != "auto")


def shard(count: int, tp: int, what: str, replicable: bool = False) -> int:
    if replicable and tp % count == 0:
        return 1
    if count % tp:
        raise UsageError(f"--tp {tp} does not divide the model's {count} {what}")
    return count // tp


def _attention(layer: AttentionLayer | MlaLayer, serving: Serving) -> Attention:
    shard(layer.heads, serving.tp, "attention heads")
    element_bytes = CACHE_DTYPE_BYTES[serving.kv_cache_dtype]
    if isinstance(layer, MlaLayer):  # Every device keeps the whole latent.
        return Attention((layer.latent_size + layer.rope_size) * element_bytes)
    kv_heads = shard(layer.kv_heads, serving.tp, "KV heads", replicable=True)
    return Attention(kv_heads * (layer.head_size + layer.value_size) * element_bytes, layer.window)


def _state_bytes(layer: Mamba2Layer | DeltaNetLayer, serving: Serving) -> int:
    if isinstance(layer, Mamba2Layer):
        channels = shard(layer.heads, serving.tp, "SSM heads") * layer.head_size
        groups = shard(layer.groups, serving.tp, "SSM groups", replicable=layer.groups == 1)
        state_size = layer.state_size
    else:
        groups = shard(layer.key_heads, serving.tp, "linear key heads")
        channels = shard(layer.heads, serving.tp, "linear value heads") * layer.value_size
        state_size = layer.key_size
    convolution = (channels + 2 * groups * state_size) * (layer.conv_size - 1)
    return convolution * DTYPE_BYTES[serving.dtype] + channels * state_size * DTYPE_BYTES[serving.state_dtype]


def common_cache(model_type: str, model: ModelLayers, serving: Serving, kernel_block_tokens: int) -> ModelCache:
    """Of a model from harness.models.common."""
    serving = serving.resolved(model.dtype, model.kv_cache_dtype, model.state_dtype)
    paged = [layer for layer in model.layers if isinstance(layer, AttentionLayer | MlaLayer)]
    recurrent = [layer for layer in model.layers if isinstance(layer, Mamba2Layer | DeltaNetLayer)]
    shape = CacheShape(
        attention=tuple(_attention(layer, serving) for layer in paged),
        states_bytes=tuple(_state_bytes(layer, serving) for layer in recurrent),
    )
    return ModelCache(
        model_type=model_type,
        serving=serving,
        stock=planner.stock(shape, kernel_block_tokens),
        names=tuple(NAMES[type(layer)] for layer in [*paged, *recurrent]),
        is_plain=not any(isinstance(layer, MlaLayer) for layer in paged),
        max_tokens=model.max_tokens,
        source="config.json",
    )
