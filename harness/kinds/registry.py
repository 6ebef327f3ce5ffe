"""Lists the kinds of cache, and chooses among them."""

from dataclasses import dataclass

from harness.kinds import attention, decoders, delta_net, mamba2, mla
from harness.kinds.base import Architecture, Built, CannotMirror, Layer, ModelLayers


@dataclass(frozen=True)
class Kind:
    layer: type[Layer]
    architectures: tuple[type[Architecture], ...]


# The first kind that recognises a layer gets it, so a special case goes above the general one.
KINDS = (
    Kind(delta_net.DeltaNetLayer, (delta_net.Qwen35,)),
    Kind(mamba2.Mamba2Layer, (mamba2.NemotronH,)),
    Kind(mla.MlaLayer, (mla.DeepseekV3,)),
    Kind(attention.AttentionLayer, decoders.ARCHITECTURES),
)
LAYER_CLASSES = {kind.layer.__name__: kind.layer for kind in KINDS}


def recognise(built: Built) -> Layer | None:
    for kind in KINDS:
        if layer := kind.layer.recognise(built):
            return layer
    return None


def is_part_of_a_layer(built: Built) -> bool:
    return any(kind.layer.includes(built) for kind in KINDS)


def architecture_for(model: ModelLayers) -> type[Architecture]:
    """Returns the first of the architectures that keep the most of the model's traits. Raises CannotMirror."""
    classes = {type(layer) for layer in model.layers}
    names = " and ".join(sorted({layer.NAME for layer in model.layers}))
    refusal = CannotMirror(f"no plain architecture has its {names} layers together")
    traits_kept = {}
    for kind in KINDS:
        for architecture in kind.architectures:
            if architecture.KINDS[0] not in classes or not classes <= set(architecture.KINDS):
                continue
            reduced = architecture.reduced(model)
            try:
                architecture(reduced).config()
            except CannotMirror as reason:
                refusal = reason
                continue
            traits_kept[architecture] = len(reduced.traits())
    if not traits_kept:
        raise refusal
    return max(traits_kept, key=traits_kept.__getitem__)
