"""Lists the kinds of cache, and chooses among them."""

from collections.abc import Iterator
from dataclasses import dataclass

from harness.kinds import (
    alibi,
    attention,
    chunked,
    compressed,
    decoders,
    delta_net,
    gemma,
    kda,
    mamba2,
    minimax,
    mla,
    short_conv,
    sparse_mla,
)
from harness.kinds.base import Architecture, Built, CannotMirror, Layer, Model, ModelLayers


@dataclass(frozen=True)
class Kind:
    layer: type[Layer]
    architectures: tuple[type[Architecture], ...]


# The first kind that recognises a layer gets it, so a special case goes above the general one.
KINDS = (
    Kind(kda.KdaLayer, (kda.KimiLinear,)),
    Kind(delta_net.DeltaNetLayer, (delta_net.Qwen35,)),
    Kind(mamba2.Mamba2Layer, (mamba2.NemotronH,)),
    Kind(compressed.CompressedLayer, (compressed.DeepseekV4,)),
    Kind(sparse_mla.SparseMlaLayer, (sparse_mla.DeepseekV32,)),
    Kind(mla.MlaLayer, (mla.DeepseekV3,)),
    Kind(minimax.PageSparseLayer, (minimax.MiniMaxM3,)),
    Kind(short_conv.ShortConvLayer, (short_conv.Lfm2,)),
    Kind(attention.AttentionLayer, decoders.ARCHITECTURES),
    Kind(attention.AttentionLayer, (gemma.Gemma4,)),
    Kind(attention.AttentionLayer, (chunked.Llama4,)),
    Kind(attention.AttentionLayer, (alibi.Falcon, alibi.Step1)),
)
LAYER_CLASSES = {kind.layer.__name__: kind.layer for kind in KINDS}


def cuda_class(name: str) -> str | None:
    """Returns the class that the architecture of this name declares."""
    for kind in KINDS:
        for architecture in kind.architectures:
            if name == architecture.NAME:
                return architecture.CUDA_CLASS
    return None


def recognise(built: Built) -> Layer | None:
    for kind in KINDS:
        if layer := kind.layer.recognise(built):
            return layer
    return None


def is_part_of_a_layer(built: Built) -> bool:
    return any(kind.layer.includes(built) for kind in KINDS)


def _architectures(model: ModelLayers) -> Iterator[type[Architecture]]:
    classes = {type(layer) for layer in model.layers}
    for kind in KINDS:
        for architecture in kind.architectures:
            if architecture.KINDS[0] in classes and classes <= set(architecture.KINDS):
                yield architecture


def fit(model: Model) -> tuple[type[Architecture], Model]:
    """Returns the first architecture that keeps the most of the model's traits, and what it keeps of the model.

    Raises CannotMirror if none has its layers.
    """
    names = " and ".join(sorted({layer.NAME for layer in model.layers}))
    refusals = []
    fits = []
    for architecture in _architectures(model):
        for without in ((), ("rope",), architecture.CARRIES):
            reduced = architecture.reduced(model, without)
            try:
                architecture(reduced).config()
            except CannotMirror as refusal:
                refusals.append(refusal)
            else:
                fits.append((architecture, reduced))
    if not fits:
        raise next(iter(refusals), CannotMirror(f"no plain architecture has its {names} layers together"))
    return max(fits, key=lambda pair: len(pair[1].traits()))
