"""`plan`."""

import os
from dataclasses import asdict
from typing import Any

from harness.api.arguments import StrPath, checked
from harness.api.isolation import isolated
from harness.api.result import Result
from harness.kv import planner
from harness.kv.packing import Lengths
from harness.models.config import load_config
from harness.models.shapes import CACHE_DTYPE_BYTES, DTYPE_BYTES, Serving, cache_shape, default_dtype
from harness.util.errors import EXIT_OK, UsageError, choose

GIB = 2**30
BUDGET_GIB = 16.0
NUMBER_LIMIT = 2**31
SHOWN_LENGTHS = (100, 300, 1000, 3000, 10000, 30000)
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


def _plans(
    shape: planner.CacheShape, lengths: Lengths, kernel_tokens: int, block_tokens: int | None
) -> dict[str, planner.Plan]:
    plans = {
        "stock": planner.stock(shape, kernel_tokens),
        "aggregate": planner.aggregate(shape, kernel_tokens),
        "least-waste": planner.least_waste(shape, lengths, kernel_tokens),
    }
    if block_tokens:
        plans["manual"] = planner.manual(shape, block_tokens, kernel_tokens)
    return plans


def _figures(plan: planner.Plan, lengths: Lengths, budget_bytes: int) -> dict[str, Any]:
    return {
        "block_size": plan.block_tokens,
        "page_bytes": plan.layers[0].page_bytes,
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
    """Block size, padding and waste under each block policy, for a hub name, a model's folder or a config.json.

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

    config = load_config(os.fspath(model))
    if dtype == "auto":
        dtype = default_dtype(config)
    if kv_cache_dtype == "auto":
        kv_cache_dtype = dtype
    if state_dtype == "auto":
        state_dtype = dtype
    serving = Serving(dtype, kv_cache_dtype, state_dtype, tp)
    shape = cache_shape(config, serving)
    max_tokens = getattr(config, "max_position_embeddings", None) or planner.TYPICAL_MAX_TOKENS
    try:
        spans = spans or planner.typical_lengths(max_tokens)
        plans = _plans(shape, spans, kernel_block_size, block_size)
    except ValueError as error:
        raise UsageError(str(error)) from error

    budget_bytes = int(budget_gib * GIB)
    details = {
        "model": os.fspath(model),
        "model_type": config.model_type,
        **asdict(serving),
        "attention_layers": len(shape.attention),
        "ssm_layers": len(shape.states_bytes),
        "token_bytes": max((layer.token_bytes for layer in shape.attention), default=0),
        "state_bytes": max(shape.states_bytes, default=0),
        "lengths": ",".join(map(_span_text, spans)),
        "budget_bytes": budget_bytes,
        "policies": {policy: _figures(each, spans, budget_bytes) for policy, each in plans.items()},
    }
    return _result(details)
