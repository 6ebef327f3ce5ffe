"""Reads what vLLM answered about a model's caches (harness.plugin.sizing.describe)."""

from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from harness.kinds import registry
from harness.kinds.base import Built, Layer, ModelLayers, OtherLayer
from harness.kv import packing, planner
from harness.models.shapes import ModelCache, Serving, UnknownCache

Answer = dict[str, Any]
Cache = dict[str, Any]

# These name the caches that no kind recognises, by a part of their class's name.
OTHER_NAMES = {
    "Index": "sparse-attention index",
    "MambaMixer": "Mamba-1",
    "MLAAttention": "MLA",
}
SPARSE_MLA = "sparse MLA"
SPARSE_FP8_NOTE = "These are plain fp8 pages. FLASHMLA_SPARSE keeps fp8_ds_mla instead, whose tokens are larger."


def _as_object(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return SimpleNamespace(**{name: _as_object(item) for name, item in value.items()})


def _built(answer: Answer) -> list[tuple[Cache, Built]]:
    if "refusal" in answer:
        raise UnknownCache(answer["refusal"])
    config = _as_object(answer["config"])
    pairs = []
    for cache in answer["caches"]:
        modules = (_as_object(cache["module"]), _as_object(cache["parent"]))
        reach = (cache["size"].get("window_tokens"), cache["size"].get("chunk_tokens"))
        pairs.append((cache, Built(*modules, config, cache["spec"], *reach)))
    return pairs


def _name(built: Built) -> str:
    """Names a cache's kind for people."""
    if layer := registry.recognise(built):
        return layer.NAME
    if getattr(built.module, "use_sparse", False):
        return SPARSE_MLA
    class_name: str = built.module.classes[0]
    for part, name in OTHER_NAMES.items():
        if part in class_name:
            return name
    return class_name


def _unknown_architecture(answer: Answer) -> list[str]:
    if not answer.get("built_as"):
        return []
    return [f"config.json's own architecture (vLLM lacks it, so {answer['built_as']} was built)"]


def layers_in(answer: Answer) -> ModelLayers:
    """Recognises the layers in an answer for one device and vLLM's default dtypes."""
    layers: list[Layer] = []
    index_of = {}
    left_out = _unknown_architecture(answer)
    for cache, built in _built(answer):
        if registry.is_part_of_a_layer(built):
            continue
        layer = registry.recognise(built) or OtherLayer(_name(built))
        left_out += layer.leaves_out(built)
        index_of[cache["name"]] = len(layers)
        layers.append(replace(layer, reads=index_of.get(cache["reads"])))
    return ModelLayers(
        layers=tuple(layers),
        dtype=answer["dtype"],
        # A backend that takes fp8_ds_mla unasked writes it into the config. Another backend may not have it.
        kv_cache_dtype=answer["kv_cache_dtype"].replace("fp8_ds_mla", "auto"),
        state_dtype=answer["state_dtype_setting"],
        max_tokens=answer["max_tokens"],
        not_mirrored=tuple(dict.fromkeys(left_out)),
    )


def _share_of_block(cache: Cache) -> packing.LayerShare:
    size = cache["size"]
    if "state_bytes" in size:
        return packing.LayerShare(cache["page_bytes"])
    return packing.LayerShare(cache["page_bytes"], cache["block_tokens"], size["window_tokens"], size["chunk_tokens"])


def cache_in(answer: Answer, tp: int) -> ModelCache:
    kept = [(cache, built) for cache, built in _built(answer) if not cache["reads"]]
    kept.sort(key=lambda pair: "state_bytes" in pair[0]["size"])  # A plan lists the paged layers first.
    attention = []
    states_bytes = []
    groups = defaultdict(list)
    for index, (cache, _) in enumerate(kept):
        groups[cache["group"]].append(index)
        if "state_bytes" in cache["size"]:
            states_bytes.append(cache["size"]["state_bytes"])
        else:
            attention.append(planner.AttentionSize(**cache["size"]))
    stock = planner.Plan(
        shape=planner.CacheShape(tuple(attention), tuple(states_bytes)),
        block_tokens=answer["block_tokens"],
        layers=tuple(_share_of_block(cache) for cache, _ in kept),
        groups=list(groups.values()),
        stated_block_bytes=answer["block_bytes"],
    )
    names = tuple(_name(built) for _, built in kept)
    notes = tuple(answer["notes"])
    notes += tuple(f"This leaves out {what}." for what in _unknown_architecture(answer))
    if SPARSE_MLA in names and answer["kv_cache_dtype"] in ("fp8", "fp8_e4m3"):
        notes += (SPARSE_FP8_NOTE,)
    return ModelCache(
        model_type=answer["model_type"],
        serving=Serving(answer["dtype"], answer["kv_cache_dtype"], answer["state_dtype"], tp).resolved(),
        stock=stock,
        names=names,
        is_plain=answer["is_plain"],
        max_tokens=answer["max_tokens"],
        source=f"vLLM {answer['vllm']}",
        notes=notes,
    )
