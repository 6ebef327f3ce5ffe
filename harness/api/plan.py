"""Implements `plan`."""

import os
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from harness.api.arguments import StrPath, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.engine.model_layers import LayersQuery, cache_of
from harness.kinds.base import CannotSplit
from harness.kv import planner
from harness.kv.packing import Lengths
from harness.models.config import read_model
from harness.models.shapes import CACHE_DTYPE_BYTES, DTYPE_BYTES, ModelCache, Serving, UnknownCache
from harness.util.errors import EXIT_OK, UsageError, choose

GIB = 2**30
BUDGET_GIB = 16.0
NUMBER_LIMIT = 2**31
SHOWN_LENGTHS = (100, 300, 1000, 3000, 10000, 30000)
NOT_PLAIN = "the block policies take only states and full or windowed attention"
DTYPES = ("auto", *DTYPE_BYTES)
CACHE_DTYPES = ("auto", *CACHE_DTYPE_BYTES)


def _parse_lengths(lengths: str | int | list[int]) -> Lengths:
    text = ",".join(map(str, lengths)) if isinstance(lengths, list) else str(lengths)
    try:
        return planner.parse_lengths(text)
    except ValueError as error:
        raise UsageError(f"--lengths: {error}") from error


def _span_text(span: range) -> str:
    return f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0])


def _manual(question: LayersQuery, cache: ModelCache, block_tokens: int) -> planner.Plan:
    shape = cache.stock.shape
    kernel_tokens = question.kernel_block_tokens
    if cache.is_plain and not planner.obstacle_of(shape):
        return planner.manual(shape, block_tokens, kernel_tokens)
    if block_tokens % kernel_tokens:
        raise ValueError(f"block size {block_tokens} is not a positive multiple of {kernel_tokens} tokens")
    stock = cache_of(replace(question, kernel_block_tokens=block_tokens)).stock
    if stock.block_tokens == block_tokens:
        return stock
    return replace(stock, reason=f"vLLM makes this model's block {stock.block_tokens} tokens instead")


def _plans(
    question: LayersQuery, cache: ModelCache, lengths: Lengths, block_tokens: int | None
) -> dict[str, planner.Plan]:
    stock = cache.stock
    plans = {"stock": stock}
    if cache.is_plain:
        plans["aggregate"] = planner.aggregate(stock.shape, question.kernel_block_tokens)
        plans["least-waste"] = planner.least_waste(stock.shape, lengths, question.kernel_block_tokens)
    for policy in ("aggregate", "least-waste"):
        if policy not in plans:
            plans[policy] = replace(stock, reason=planner.obstacle_of(stock.shape) or NOT_PLAIN)
        elif not plans[policy].packed:
            plans[policy] = replace(stock, reason=plans[policy].reason)
    if block_tokens:
        plans["manual"] = _manual(question, cache, block_tokens)
    return plans


def _kinds(cache: ModelCache) -> list[dict[str, Any]]:
    """Lists each kind of layer, with how many there are."""
    shape = cache.stock.shape
    sizes: list[planner.AttentionSize | int] = [*shape.attention, *shape.states_bytes]
    kinds = []
    for (name, size), layers in Counter(zip(cache.names, sizes, strict=True)).items():
        fields = {"state_bytes": size} if isinstance(size, int) else asdict(size)
        kinds.append({"kind": name, "layers": layers, **fields})
    return kinds


def _figures(plan: planner.Plan, lengths: Lengths, budget_bytes: int) -> dict[str, Any]:
    paged = plan.layers[: len(plan.shape.attention)]
    return {
        "block_size": plan.block_tokens,
        "page_bytes": max(layer.page_bytes for layer in paged or plan.layers),
        "block_bytes": plan.block_bytes,
        "cache_groups": len(plan.groups),
        "padding_bytes": plan.state_padding_bytes,
        "waste_bytes": float(plan.waste_bytes(lengths)),
        "waste_bytes_by_length": {str(n): int(plan.waste_bytes([range(n, n + 1)])) for n in SHOWN_LENGTHS},
        "sequences": plan.sequences(budget_bytes, lengths),
        "reason": plan.reason,
    }


def _result(details: dict[str, Any]) -> Result:
    rows = []
    for policy, figures in details["policies"].items():
        row = {"block_policy": policy, **figures}
        del row["waste_bytes_by_length"]
        rows.append(row)
    reason = "Tokens in a block: " + ", ".join(f"{row['block_policy']} {row['block_size']}" for row in rows)
    return Result(status="planned", reason=reason, exit_code=EXIT_OK, details=details, _rows=rows)


@checked
@isolated()
def plan(
    model: StrPath,
    *,
    tp: int = 1,
    dtype: str = "auto",
    state_dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    block_size: int | None = None,
    kernel_block_size: int = planner.KERNEL_BLOCK_TOKENS,
    lengths: str | int | list[int] | None = None,
    budget_gib: float = BUDGET_GIB,
) -> Result:
    """Gives block size, padding and waste under each block policy, for a hub name, a model's folder or a config.json.

    The keywords are the flags of `kvharness plan`. All figures are for one device.
    """
    numbers = {"tp": tp, "block-size": block_size, "kernel-block-size": kernel_block_size, "budget-gib": budget_gib}
    for flag, value in numbers.items():
        if value is not None and not 0 < value < NUMBER_LIMIT:
            raise UsageError(f"--{flag} must be a positive number below {NUMBER_LIMIT}, not {value}")
    dtype = choose("dtype", dtype, DTYPES)
    state_dtype = choose("state_dtype", state_dtype, DTYPES)
    kv_cache_dtype = choose("kv_cache_dtype", kv_cache_dtype, CACHE_DTYPES)
    spans = None if lengths is None else _parse_lengths(lengths)

    question = LayersQuery(
        read_model(os.fspath(model)), Serving(dtype, kv_cache_dtype, state_dtype, tp), kernel_block_size
    )
    budget_bytes = int(budget_gib * GIB)
    try:
        cache = cache_of(question)
        spans = spans or planner.typical_lengths(cache.max_tokens or planner.TYPICAL_MAX_TOKENS)
        plans = _plans(question, cache, spans, block_size)
        policies = {policy: _figures(each, spans, budget_bytes) for policy, each in plans.items()}
    except UnknownCache as error:
        raise UsageError(f"cannot size the cache of {os.fspath(model)}: {error}") from error
    except (ValueError, CannotSplit) as error:
        raise UsageError(str(error)) from error

    shape = cache.stock.shape
    details = {
        "model": os.fspath(model),
        "model_type": cache.model_type,
        **asdict(cache.serving),
        "attention_layers": len(shape.attention),
        "ssm_layers": len(shape.states_bytes),
        "token_bytes": max((layer.token_bytes for layer in shape.attention), default=0),
        "state_bytes": max(shape.states_bytes, default=0),
        "lengths": ",".join(map(_span_text, spans)),
        "budget_bytes": budget_bytes,
        "policies": policies,
        "kinds": _kinds(cache),
        "source": cache.source,
        "notes": list(cache.notes),
    }
    return _result(details)
