"""Reads what a cell's settings depend on from its model's config.json."""

from functools import cache
from typing import Any

from harness.models.config import read_model
from harness.util.errors import UsageError

# transformers gives these a `layer_types` that their config.json need not state.
IMPLY_LAYER_TYPES = ("qwen2", "qwen2_moe", "qwen3")


@cache
def _stated(model: str) -> dict[str, Any]:
    """Returns nothing if the file cannot be had. A dry run does without, and an engine would not start."""
    try:
        return read_model(model).values
    except UsageError:
        return {}


def has_mla(model: str) -> bool:
    values = _stated(model)
    return bool((values.get("text_config") or values).get("kv_lora_rank"))


def lists_only_full_attention(model: str) -> bool:
    """Says whether vLLM ignores a `sliding_window` for this model, unless `layer_types` is overridden too."""
    values = _stated(model)
    if listed := values.get("layer_types"):
        return isinstance(listed, list) and all(kind == "full_attention" for kind in listed)
    return values.get("model_type") in IMPLY_LAYER_TYPES and not values.get("use_sliding_window")
