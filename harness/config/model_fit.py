"""Holds a cell's settings against its model's config.json."""

from functools import cache
from typing import Any

from harness.core.cell import Cell
from harness.models.config import read_model
from harness.util.errors import UsageError

# transformers gives these a `layer_types` that their config.json need not state.
IMPLY_LAYER_TYPES = ("qwen2", "qwen2_moe", "qwen3")
# Tensor parallelism splits each of these evenly.
SPLIT_HEADS = {
    "num_attention_heads": "attention heads",
    "mamba_n_heads": "Mamba heads",
    "mamba_num_heads": "Mamba heads",
    "linear_num_key_heads": "linear-attention key heads",
}


@cache
def _stated(model: str) -> dict[str, Any]:
    """Returns nothing if the file cannot be had. A dry run does without, and an engine would not start."""
    try:
        return read_model(model).values
    except UsageError:
        return {}


def _count(model: str, key: str) -> int:
    """Returns 0 where the file states no such number."""
    values = _stated(model)
    count = (values.get("text_config") or values).get(key)
    return count if isinstance(count, int) else 0


def has_mla(model: str) -> bool:
    return bool(_count(model, "kv_lora_rank"))


def lists_only_full_attention(model: str) -> bool:
    """Says whether vLLM ignores a `sliding_window` for this model, unless `layer_types` is overridden too."""
    values = _stated(model)
    if listed := values.get("layer_types"):
        return isinstance(listed, list) and all(kind == "full_attention" for kind in listed)
    return values.get("model_type") in IMPLY_LAYER_TYPES and not values.get("use_sliding_window")


def check_split(cell: Cell) -> None:
    """Refuses a tp, pp or dcp that vLLM would refuse for this model's heads or layers."""
    tp, dcp = cell.tp, cell.dcp
    if tp % dcp:
        raise UsageError(f"dcp={dcp} splits the cache among the workers of tp, so it must divide tp={tp}")
    if cell.workers == 1 or any(word.startswith(("--hf-overrides", "--hf_overrides")) for word in cell.args):
        return
    layers = _count(cell.model, "num_hidden_layers")
    if 0 < layers < cell.pp:
        raise UsageError(f"pp={cell.pp} is more than the {layers} layers of {cell.model}")
    for key, what in SPLIT_HEADS.items():
        if _count(cell.model, key) % tp:
            raise UsageError(f"tp={tp} does not divide the {_count(cell.model, key)} {what} of {cell.model}")
    kv_heads = _count(cell.model, "num_key_value_heads") or _count(cell.model, "num_attention_heads")
    if not kv_heads or has_mla(cell.model):
        return
    if kv_heads % tp and tp % kv_heads:
        raise UsageError(f"tp={tp} neither divides the {kv_heads} KV heads of {cell.model} nor is a multiple")
    heads_per_kv_head = _count(cell.model, "num_attention_heads") // kv_heads
    if dcp > 1 and (tp < dcp * kv_heads or heads_per_kv_head % dcp):
        raise UsageError(
            f"dcp={dcp} needs that many workers for each of the {kv_heads} KV heads of {cell.model} "
            f"(tp={dcp * kv_heads} or more), and must divide its {heads_per_kv_head} query heads per KV head"
        )
