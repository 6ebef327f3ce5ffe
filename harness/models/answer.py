"""Reads what vLLM answered about a model's cache (harness.plugin.sizing.describe)."""

from collections import defaultdict
from typing import Any

from harness.kv import packing, planner
from harness.models import layers
from harness.models.layers import Layer, ModelLayers, OtherLayer, UnknownCache
from harness.models.shapes import ModelCache, Serving

Answer = dict[str, Any]


def _layers_in(answer: Answer) -> list[dict[str, Any]]:
    if "refusal" in answer:
        raise UnknownCache(answer["refusal"])
    return list(answer["layers"])


def _record(layer: dict[str, Any]) -> Layer:
    if layer["geometry"] is None:
        return OtherLayer(f"{layer['name']} layers")
    fields = dict(layer["geometry"])
    record: Layer = getattr(layers, fields.pop("record"))(**fields)
    return record


def layers_in(answer: Answer) -> ModelLayers:
    """The answer has to be one for vLLM's defaults."""
    return ModelLayers(
        layers=tuple(map(_record, _layers_in(answer))),
        dtype=answer["dtype"],
        max_tokens=answer["max_tokens"],
        kv_cache_dtype=answer["kv_cache_dtype"],
        state_dtype=answer["state_dtype_setting"],
        shared_layers=answer["shared_layers"],
    )


def _share_of_block(layer: dict[str, Any]) -> packing.Layer:
    size = layer["size"]
    if "state_bytes" in size:
        return packing.Layer(layer["page_bytes"])
    return packing.Layer(layer["page_bytes"], layer["block_tokens"], size["window_tokens"], size["chunk_tokens"])


def cache_in(answer: Answer, tp: int) -> ModelCache:
    paged = [layer for layer in _layers_in(answer) if "token_bytes" in layer["size"]]
    states = [layer for layer in _layers_in(answer) if "state_bytes" in layer["size"]]
    ordered = paged + states
    shape = planner.CacheShape(
        attention=tuple(planner.Attention(**layer["size"]) for layer in paged),
        states_bytes=tuple(layer["size"]["state_bytes"] for layer in states),
    )
    groups = defaultdict(list)
    for index, layer in enumerate(ordered):
        groups[layer["group"]].append(index)
    stock = planner.Plan(
        shape=shape,
        block_tokens=answer["block_tokens"],
        layers=tuple(map(_share_of_block, ordered)),
        groups=list(groups.values()),
        stated_block_bytes=answer["block_bytes"],
    )
    served = Serving(answer["dtype"], answer["kv_cache_dtype"], answer["state_dtype"], tp)
    return ModelCache(
        model_type=answer["model_type"],
        serving=served.resolved("auto", "auto", "auto"),
        stock=stock,
        names=tuple(layer["name"] for layer in ordered),
        is_plain=answer["is_plain"],
        max_tokens=answer["max_tokens"],
        source=f"vLLM {answer['vllm']}",
        notes=tuple(answer["notes"]),
    )
