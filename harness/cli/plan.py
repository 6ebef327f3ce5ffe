"""Block size, padding and waste under each policy, from a model's config.json alone."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from harness.kv import planner
from harness.kv.packing import Lengths
from harness.models.config import load_config
from harness.models.shapes import CACHE_DTYPE_BYTES, DTYPE_BYTES, Serving, cache_shape, default_dtype
from harness.util.errors import UsageError

MIB, GIB = 2**20, 2**30
SHOWN_LENGTHS = (100, 300, 1000, 3000, 10000, 30000)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    dtypes, cache_dtypes = ["auto", *DTYPE_BYTES], ["auto", *CACHE_DTYPE_BYTES]
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config.json")
    add("--tp", type=int, default=1, help="tensor-parallel size; all figures are for one device")
    add("--dtype", type=str.lower, choices=dtypes, default="auto", help="auto: half precision, as in vLLM")
    add("--state-dtype", type=str.lower, choices=dtypes, default="auto", help="vLLM's --mamba-ssm-cache-dtype")
    add("--kv-cache-dtype", type=str.lower, choices=cache_dtypes, default="auto")
    add("--block-size", type=int, metavar="TOKENS", help="also show the manual policy at this size")
    add(
        "--kernel-block-size",
        type=int,
        default=planner.KERNEL_BLOCK_TOKENS,
        metavar="TOKENS",
        help="the attention kernel's smallest block (default: %(default)s)",
    )
    add("--lengths", help="the mix of sequence lengths, such as 300,1000-4000 (default: 1-8192, or the model's limit)")
    add("--budget-gib", type=float, default=16.0, help="KV memory of one device (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    for name in ("tp", "block_size", "kernel_block_size", "budget_gib"):
        if (value := getattr(args, name)) is not None and not 0 < value < 2**31:
            raise UsageError(f"--{name.replace('_', '-')} must be a positive number below {2**31}, not {value}")
    try:
        given = None if args.lengths is None else planner.parse_lengths(args.lengths)
    except ValueError as error:
        raise UsageError(f"--lengths: {error}") from error
    config = load_config(args.model)
    dtype = default_dtype(config) if args.dtype == "auto" else args.dtype
    kv_cache_dtype, state_dtype = (dtype if d == "auto" else d for d in (args.kv_cache_dtype, args.state_dtype))
    serving = Serving(dtype, kv_cache_dtype, state_dtype, args.tp)
    shape = cache_shape(config, serving)
    max_tokens = getattr(config, "max_position_embeddings", None) or planner.TYPICAL_MAX_TOKENS
    try:
        lengths = given or planner.typical_lengths(max_tokens)
        plans = _plans(shape, lengths, args.kernel_block_size, args.block_size)
    except ValueError as error:
        raise UsageError(str(error)) from error
    budget_bytes = int(args.budget_gib * GIB)
    summary = {
        "model": args.model,
        "model_type": config.model_type,
        **asdict(serving),
        "attention_layers": len(shape.attention),
        "ssm_layers": len(shape.states_bytes),
        "token_bytes": max((layer.token_bytes for layer in shape.attention), default=0),
        "state_bytes": max(shape.states_bytes, default=0),
        "lengths": ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in lengths),
        "budget_bytes": budget_bytes,
        "policies": {policy: _figures(plan, lengths, budget_bytes) for policy, plan in plans.items()},
    }
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)
    return 0


def _plans(
    shape: planner.CacheShape, lengths: Lengths, kernel_tokens: int, block_tokens: int | None
) -> dict[str, planner.Plan]:
    plans = {
        "stock": planner.stock(shape, kernel_tokens),
        "aggregate": planner.aggregate(shape, kernel_tokens),
        "least-waste": planner.least_waste(shape, lengths, kernel_tokens),
    }
    return plans | ({"manual": planner.manual(shape, block_tokens, kernel_tokens)} if block_tokens else {})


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


def _show(summary: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    def column(figures: dict[str, Any]) -> dict[str, str]:
        by_length = figures["waste_bytes_by_length"]
        return {
            "block size, tokens": str(figures["block_size"]),
            "page bytes": f"{figures['page_bytes']:,}",
            "cache groups": str(figures["cache_groups"]),
            "state padding per sequence, MiB": f"{figures['padding_bytes'] / MIB:.2f}",
            "mean waste per sequence, MiB": f"{figures['waste_bytes'] / MIB:.2f}",
            **{f"  at {length} tokens": f"{waste_bytes / MIB:.2f}" for length, waste_bytes in by_length.items()},
            f"sequences in {summary['budget_bytes'] / GIB:g} GiB": str(figures["sequences"]),
        }

    table = Table("", box=box.SIMPLE_HEAD)
    columns = [column(figures) for figures in summary["policies"].values()]
    for policy in summary["policies"]:
        table.add_column(policy, justify="right")
    for label in columns[0]:
        table.add_row(label, *(cells[label] for cells in columns))
    print(
        "{model} ({model_type}, {dtype}, tp={tp}), sequences of {lengths} tokens\n"
        "{attention_layers} attention layers of {token_bytes:,} bytes a token, "
        "{ssm_layers} SSM layers of {state_bytes:,} bytes a state".format(**summary)
    )
    Console().print(table)
    for policy, figures in summary["policies"].items():
        if figures["reason"]:
            print(f"{policy}{'' if policy == 'manual' else ' falls back to stock'}: {figures['reason']}.")
