"""Block size, padding and waste under each policy, from a model's config.json alone."""

import argparse
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from harness.api.plan import BUDGET_GIB, CACHE_DTYPES, DTYPES, GIB, plan
from harness.kv import planner

MIB = 2**20
HEADING = """\
{model} ({model_type}, {dtype}, tp={tp}), sequences of {lengths} tokens
Sized from {source}, with keys and values in {kv_cache_dtype}:"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config.json")
    add("--tp", type=int, default=1, help="tensor-parallel size; all figures are for one device")
    add("--dtype", type=str.lower, choices=DTYPES, default="auto", help="auto: half precision, as in vLLM")
    add("--state-dtype", type=str.lower, choices=DTYPES, default="auto", help="vLLM's --mamba-ssm-cache-dtype")
    add("--kv-cache-dtype", type=str.lower, choices=CACHE_DTYPES, default="auto", help="auto: as vLLM would")
    add("--block-size", type=int, metavar="TOKENS", help="also show the manual policy at this size")
    add(
        "--kernel-block-size",
        type=int,
        default=planner.KERNEL_BLOCK_TOKENS,
        metavar="TOKENS",
        help="the attention kernel's smallest block (default: %(default)s)",
    )
    add("--lengths", help="the mix of sequence lengths, such as 300,1000-4000 (default: 1-8192, or the model's limit)")
    add("--budget-gib", type=float, default=BUDGET_GIB, help="KV memory of one device (default: %(default)s)")
    add("--json", action="store_true", help="print one JSON object")


def _kind_line(kind: dict[str, Any]) -> str:
    line = f"  {kind['layers']} {kind['kind']} layers of "
    if "state_bytes" in kind:
        return f"{line}{kind['state_bytes']:,} bytes a state"
    unit = "a token" if kind["entry_tokens"] == 1 else f"for each {kind['entry_tokens']} tokens"
    line += f"{kind['token_bytes']:,} bytes {unit}"
    if kind["window_tokens"]:
        line += f", with a window of {kind['window_tokens']:,} tokens"
    if kind["chunk_tokens"]:
        line += f", which keep only the current chunk of {kind['chunk_tokens']:,} tokens"
    return line


def _column(figures: dict[str, Any], budget_bytes: int) -> dict[str, str]:
    """One policy's figures, by the label of their row."""
    column = {
        "block size, tokens": str(figures["block_size"]),
        "page bytes": f"{figures['page_bytes']:,}",
        "cache groups": str(figures["cache_groups"]),
        "state padding per sequence, MiB": f"{figures['padding_bytes'] / MIB:.2f}",
        "mean waste per sequence, MiB": f"{figures['waste_bytes'] / MIB:.2f}",
    }
    for length, waste_bytes in figures["waste_bytes_by_length"].items():
        column[f"  at {length} tokens"] = f"{waste_bytes / MIB:.2f}"
    column[f"sequences in {budget_bytes / GIB:g} GiB"] = str(figures["sequences"])
    return column


def _print_table(details: dict[str, Any]) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    columns = []
    for policy, figures in details["policies"].items():
        table.add_column(policy, justify="right")
        columns.append(_column(figures, details["budget_bytes"]))
    for label in columns[0]:
        table.add_row(label, *(column[label] for column in columns))

    print(HEADING.format(**details))
    for kind in details["kinds"]:
        print(_kind_line(kind))
    Console().print(table)
    for note in details["notes"]:
        print(note)
    for policy, figures in details["policies"].items():
        if figures["reason"]:
            subject = policy if policy == "manual" else f"{policy} falls back to stock"
            print(f"{subject}: {figures['reason']}.")


def run(args: argparse.Namespace) -> int:
    result = plan(
        args.model,
        tp=args.tp,
        dtype=args.dtype,
        state_dtype=args.state_dtype,
        kv_cache_dtype=args.kv_cache_dtype,
        block_size=args.block_size,
        kernel_block_size=args.kernel_block_size,
        lengths=args.lengths,
        budget_gib=args.budget_gib,
    )
    if args.json:
        print(json.dumps(result.details, indent=2))
    else:
        _print_table(result.details)
    return result.exit_code
