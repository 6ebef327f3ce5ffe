"""Prints the table of `kvharness plan`."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from harness.api.plan import GIB
from harness.cli.flags import show

MIB = 2**20
HEADING = """\
{model} ({model_type}, {dtype}, tp={tp}), sequences of {lengths} tokens
Sized from {source}, with keys and values in {kv_cache_dtype}:"""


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
    """Returns one policy's figures, by the label of their row."""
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


def print_plan(details: dict[str, Any]) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    columns = []
    for policy, figures in details["policies"].items():
        table.add_column(policy, justify="right")
        columns.append(_column(figures, details["budget_bytes"]))
    for label in columns[0]:
        table.add_row(label, *(column[label] for column in columns))

    show(HEADING.format(**details))
    for kind in details["kinds"]:
        show(_kind_line(kind))
    Console().print(table)
    for note in details["notes"]:
        show(note)
    for policy, figures in details["policies"].items():
        if figures["reason"]:
            subject = policy if policy == "manual" else f"{policy} falls back to stock"
            show(f"{subject}: {figures['reason']}.")
