"""Defines what a kind of cache has to provide: a layer, its mixer, and an architecture that serves them."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from harness.kinds.tokens import ONE, READ_SIZE

Config = dict[str, Any]
Tensors = dict[str, np.ndarray]
T = TypeVar("T")

# With so large an epsilon, an RMS norm only divides by a constant. No layer can move another through a norm.
NORM_EPSILON = 2.0**20
NORM_DIVISOR = math.sqrt(NORM_EPSILON)
GATE = 32.0  # SiLU leaves this number as it is, and its sigmoid is 1.
MAX_HEADS = 256
SCALES = "the scales of a quantised cache"


class CannotMirror(Exception):
    """No tracer can stand for the model. The message completes "no tracer mirrors this model: "."""


class CannotSplit(Exception):
    """The model cannot be divided among so many workers."""


def added(default: T) -> T:
    """Declares a field that released tracers lack. At its default, it leaves a tracer's tag as it was."""
    return field(default=default, repr=False, kw_only=True)


@dataclass(frozen=True)
class Built:
    """Describes one cache of a model that vLLM has built.

    `module` and `parent` are copies of vLLM's modules. They have the plain attributes, the submodules two levels
    down, and `classes`, which names the class and its bases. A tensor is replaced by its shape.
    A rotary embedding also has `rope_parameters`.
    """

    module: Any
    parent: Any
    config: Any  # The language model's, with transformers' defaults filled in.
    spec: str  # The class of its cache spec without "Spec", such as FullAttention, MLAAttention or Mamba.
    window: int | None
    chunk: int | None


@dataclass(frozen=True)
class Workers:
    tp: int = 1
    pp: int = 1
    dcp: int = 1


@dataclass(frozen=True)
class Size:
    """Says how much of a model a tracer keeps. None keeps all. What is kept must still divide among `workers`."""

    layers: int = 4
    query_width: int | None = None  # Query heads times their size.
    kv_heads: int | None = None
    state_elements: int | None = None
    window: int | None = None
    max_tokens: int | None = None
    block_tokens: int = 128
    workers: Workers = Workers()


@dataclass(frozen=True)
class OnCpu:
    """Says what a layer needs on the CPU platform, whose own kernels cover only plain attention and Mamba-2."""

    backend: str | None = None  # Unless the command names one.
    interpreted: bool = False  # Its own Triton kernels run, whatever the backend.
    takes_float32: bool = True
    # Of a context, where kernels are interpreted. Past 256, TRITON_ATTN's split decode has several tiles in a segment.
    max_tokens: int = 384
    pool_tokens: int = 1024
    # Graphs are captured as for a context of at least this length, since its buffers have another shape.
    graph_tokens: int = 0


class Mixer:
    """Holds one layer's weights, and computes the layer's exact output from a sequence's tokens."""

    write_gain = 2.0  # In half precision: too small to move a norm, and too large to underflow in one.
    readout: np.ndarray  # [heads, output_size, logits of the head's group]

    @property
    def heads(self) -> int:
        raise NotImplementedError

    @property
    def output_size(self) -> int:
        raise NotImplementedError

    @property
    def typical_output(self) -> float:
        return 1.0

    def conditions(self, sequence: np.ndarray, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Names the conditions that only this kind of layer has, and says at which of the positions each holds."""
        return {}

    def read_out(self, weights: np.ndarray) -> None:
        self.readout = weights

    def written(self, sequence: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each head's share of its group's logits, and the variance of that share's rounding noise.

        Both are [heads, positions, logits]. The variance is in squared roundoffs of the model's dtype.
        """
        raise NotImplementedError

    def tensors(self, architecture: "Architecture", output: np.ndarray) -> Tensors:
        """Returns the weights under their usual names in a decoder layer. `output` is the output projection."""
        raise NotImplementedError


@dataclass(frozen=True)
class Layer:
    """Describes a layer by the sizes that shape its cache.

    A subclass's name and fields are stored in tracer.json and enter the tracer's tag, so they never change.
    """

    NAME: ClassVar[str]
    # The fields that a tracer may have fewer of, with their names for people.
    COUNTS: ClassVar[dict[str, str]] = {}
    # The values that the oracle needs in --attention-config, of a vLLM that has these keys.
    ATTENTION_OPTIONS: ClassVar[Config] = {}

    _: KW_ONLY
    reads: int | None = added(None)  # The index of the layer whose cache it reads. It then keeps none of its own.

    @classmethod
    def recognise(cls, built: Built) -> Self | None:
        """Returns the layer, if vLLM's module is of this kind."""
        return None

    @classmethod
    def includes(cls, built: Built) -> bool:
        """Says whether this is a further cache of a layer that `recognise` finds by another module."""
        return False

    def leaves_out(self, built: Built) -> list[str]:
        """Names what vLLM's module has and this record cannot describe."""
        return []

    @property
    def head_groups(self) -> int:
        """Counts the groups of heads that get logits of their own. An error is located to such a group."""
        raise NotImplementedError

    @property
    def state_elements(self) -> int:
        return 0

    def cache_bytes(self, tokens: int, requests: int) -> int:
        """Returns a rough upper bound on the cache for so many tokens in so many requests."""
        return 5 * requests * self.state_elements  # A state is in float32 at most, and a convolution's comes on top.

    def check(self) -> None:
        """Raises CannotMirror if no tracer can have this layer."""
        for count, name in self.COUNTS.items():
            if name.endswith("heads") and getattr(self, count) > MAX_HEADS:
                raise CannotMirror(f"it has {getattr(self, count)} {name}, over the limit of {MAX_HEADS}")

    def check_workers(self, workers: Workers) -> None:
        """Raises CannotSplit where vLLM would refuse to divide this layer."""

    def excess(self, size: Size) -> float:
        """Says how many times too large this layer is. All layers are divided by the largest such factor."""
        return self.state_elements / (size.state_elements or math.inf)

    def divided(self, factor: int, workers: Workers) -> Self:
        """Returns the layer with its cache `factor` times smaller, as far as its heads allow."""
        return self

    def narrowed(self, size: Size) -> Self:
        """Returns the layer with no more to compute than `size` allows."""
        return self

    def differences(self, small: Self) -> list[str]:
        """Says how the tracer's layer is smaller than this one."""
        notes = []
        for count, name in self.COUNTS.items():
            if getattr(small, count) != getattr(self, count):
                notes.append(f"{getattr(small, count)} of {getattr(self, count)} {name}")
        return notes

    def traits(self) -> dict[str, str]:
        """Names, by field, what this layer has and some architectures lack. Without it, the field is None."""
        return {}

    def on_cpu(self, speculates: bool) -> OnCpu:
        return OnCpu()

    def mixer(self, rng: np.random.RandomState, architecture: "Architecture", earlier: Sequence[Mixer]) -> Mixer:
        """Draws the layer's weights. `earlier` has the mixers of the layers before it."""
        raise NotImplementedError


@dataclass(frozen=True)
class OtherLayer(Layer):
    """Stands for a cache that no kind recognises."""

    name: str

    def check(self) -> None:
        raise CannotMirror(f"it has {self.name} layers")


@dataclass(frozen=True)
class ModelLayers:
    """Lists the layers that keep or read a cache, in order, before they are divided among workers.

    A cache dtype or state dtype of `auto` means `dtype`.
    """

    layers: tuple[Layer, ...]
    dtype: str = "bfloat16"
    kv_cache_dtype: str = "auto"
    state_dtype: str = "auto"
    max_tokens: int = 8192
    _: KW_ONLY
    scaled: bool = added(False)  # Its quantised cache has scales other than 1.
    extreme_scores: bool = added(False)  # Its last attention layer has scores as large as a real model's get.
    not_mirrored: tuple[str, ...] = added(())  # What the real model has, and these records do not.

    def of_kind(self, kind: type[T]) -> list[T]:
        return [layer for layer in self.layers if isinstance(layer, kind)]

    def traits(self) -> list[str]:
        """Names what this model has and some architectures lack."""
        names: list[str] = []
        for layer in self.layers:
            names += layer.traits().values()
            if layer.reads is not None:
                names.append("layers that read another layer's cache")
        if self.scaled:
            names.append(SCALES)
        return list(dict.fromkeys(names))


Model = TypeVar("Model", bound=ModelLayers)


class Architecture:
    """Lays a tracer out as a published architecture. This class has Llama's names for the tensors.

    Every factor in the weights is a power of two, so that it changes no rounding.
    """

    NAME: ClassVar[str]
    MODEL_TYPE: ClassVar[str]
    KINDS: ClassVar[tuple[type[Layer], ...]]  # It takes layers of exactly these classes, and needs the first.
    CARRIES: ClassVar[tuple[str, ...]] = ()  # The fields of `traits` that it can have, and "reads" or "scaled".
    HAS_TEXT_CONFIG = False  # vLLM knows its model_type only as that of a multimodal model.
    # The class that vLLM takes on CUDA, as `module:name`. The CPU platform takes it too, with its stand-ins.
    CUDA_CLASS: ClassVar[str | None] = None
    rotates = True
    norm_weight = NORM_DIVISOR

    def __init__(self, model: ModelLayers, least_hidden_size: int = READ_SIZE, mlp_size: int = 16) -> None:
        self.model = model
        self.least_hidden_size = least_hidden_size
        self.mlp_size = mlp_size

    @classmethod
    def reduced(cls, model: Model, without: Sequence[str] = ()) -> Model:
        """Returns the model without these traits, and without those that this architecture cannot have."""
        carried = set(cls.CARRIES) - set(without)
        layers = []
        for layer in model.layers:
            lacking: dict[str, Any] = dict.fromkeys(set(layer.traits()) - carried)
            if layer.reads is None or "reads" in carried:
                layers.append(replace(layer, **lacking))
        return replace(model, layers=tuple(layers), scaled=model.scaled and "scaled" in carried)

    def config(self) -> Config:
        """Returns the keys of config.json that depend on the layers. Raises CannotMirror if they do not fit."""
        raise NotImplementedError

    @property
    def hidden_size(self) -> int:
        """Rounds up to a multiple of the query heads, as transformers demands."""
        multiple = math.lcm(8, self.config().get("num_attention_heads", 1))
        multiple = math.lcm(multiple, self.config().get("swa_num_attention_heads", 1))
        return -(-self.least_hidden_size // multiple) * multiple

    def rotates_in(self, layer: Layer) -> bool:
        return self.rotates

    def softmax_scale(self, layer: Layer, head_size: int) -> float:
        return head_size**-0.5

    def alibi_slopes(self, layer: Layer) -> np.ndarray | None:
        return None

    @property
    def norm_gain(self) -> float:
        return self.norm_weight / NORM_DIVISOR

    def norm(self, size: int | None = None) -> np.ndarray:
        return np.full(size or self.hidden_size, self.norm_weight)

    def reading(self, weights: np.ndarray) -> np.ndarray:
        """Turns a projection of the embedding into one of the normed hidden state."""
        rows = weights.reshape(-1, READ_SIZE) / self.norm_gain
        return np.pad(rows, ((0, 0), (0, self.hidden_size - READ_SIZE)))

    def layer_tensors(self, mixer: Mixer, output: np.ndarray) -> Tensors:
        """Returns one decoder layer. Its MLP is zero."""
        return mixer.tensors(self, output) | {
            "input_layernorm.weight": self.norm(),
            "post_attention_layernorm.weight": self.norm(),
            "mlp.gate_proj.weight": np.zeros((self.mlp_size, self.hidden_size)),
            "mlp.up_proj.weight": np.zeros((self.mlp_size, self.hidden_size)),
            "mlp.down_proj.weight": np.zeros((self.hidden_size, self.mlp_size)),
        }

    def tensors(self, embedding: np.ndarray, layers: Sequence[Tensors], output_head: np.ndarray) -> Tensors:
        """Returns the whole checkpoint."""
        tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": self.norm()}
        for index, layer in enumerate(layers):
            tensors |= under(f"model.layers.{index}", layer)
        return tensors | {"lm_head.weight": output_head / self.norm_gain}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def renamed(tensors: Tensors, new_parts: dict[str, str]) -> Tensors:
    """Replaces parts of the tensors' names."""
    for old, new in new_parts.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def constant(shape: tuple[int, ...], value: float) -> np.ndarray:
    """Returns a projection that gives every token this value."""
    weights = np.zeros((*shape, READ_SIZE))
    weights[..., ONE] = value
    return weights


def the_only(values: Sequence[T], what: str) -> T:
    """Returns the value that all layers share. `what` names the layers for the refusal."""
    if len(set(values)) != 1:
        raise CannotMirror(f"its {what} differ in shape" if values else f"it has no {what}")
    return values[0]


def check_split(count: int, what: str, tp: int, replicable: bool = False) -> None:
    """Raises CannotSplit unless each worker gets an equal share, or a copy of one where that is allowed."""
    if count % tp and not (replicable and tp % count == 0):
        raise CannotSplit(f"tp={tp} does not divide the model's {count} {what}")


def fewer(count: int, most: int, divisor: int) -> int:
    """Lowers a count towards `most`, but keeps every factor that it shares with `divisor`."""
    step = math.gcd(count, divisor)
    return min(count, max(most // step, 1) * step)


def share(count: int, factor: int, divisor: int) -> int:
    """Divides a count by as much of `factor` as it has, but keeps every factor that it shares with `divisor`."""
    return count // math.gcd(count // math.gcd(count, divisor), factor)
