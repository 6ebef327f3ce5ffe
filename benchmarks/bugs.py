"""Real bugs of vLLM 0.30 under the general workload, each with only the feature that it needs."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tracer.cells import Cells, Outcome
from benchmarks.tracer.injected.base import MODELS, Fault
from benchmarks.tracer.injected.catalogue import overrides_of
from benchmarks.tracer.injected.undone import FirstTokenTakenForDecode, StateHitInItsOwnStep
from benchmarks.tracer.table import Table
from harness.engine.launchers import Launchers

AIM = 8


@dataclass(frozen=True)
class Bug:
    """The other side of a fix that is `undone` is the same engine with the fix."""

    name: str
    overrides: tuple[str, ...] = ()
    undone: type[Fault] | None = None


BUGS = (
    Bug("`ROCM_ATTN`'s window is one token short", ("backend=ROCM_ATTN", "window=32", "block_size=48")),
    Bug("vllm#42125: the prefix cache knows an adapter by name alone", ("lora=on",)),
    Bug("vllm#29387, undone", undone=StateHitInItsOwnStep),
    Bug("vllm#32118, undone", undone=FirstTokenTakenForDecode),
    Bug("A fully masked tile pins a row's maximum at 0", ("backend=TRITON_ATTN", "window=32")),
    Bug("fp8 probabilities underflow", ("backend=TRITON_ATTN", "kv_cache_dtype=fp8")),
    Bug(
        "A delta net decodes a one-token prompt from a stale state",
        (f"model={MODELS / 'delta-net'}", "block_size=auto"),
    ),
)
OUT_OF_REACH = {
    "vllm#52942: a step without drafts reads the wrong state": "the delta net's other bug raises the alarm first",
    "Soft capping gives NaN on large scores": "a tracer has no soft cap",
    "vllm#49377: a dropped token keeps its block hash": "the completions route has no streaming input",
    "vllm#55178, undone": "the CPU's Mamba-2 kernels take no drafts",
}


def result_of(bug: Bug, outcome: Outcome) -> str:
    if outcome.status == "unsupported":
        return f"out of reach: {outcome.reason}"
    if not outcome.ran:
        return f"{outcome.status}: {outcome.reason}"
    if outcome.status == "pass":
        return "missed"
    return "caught" if outcome.triggered or not bug.undone else "an alarm without its trigger"


def measure(cells: Cells, other_python: str | None) -> Table:
    table = Table("Real bugs", ["bug", "result", "seconds to the alarm", "the other side"])
    caught = 0
    for bug in BUGS:
        outcome = cells.verify(bug.name, overrides_of(bug.undone) if bug.undone else bug.overrides)
        result = result_of(bug, outcome)
        other_side = ""
        if result == "caught" and bug.undone:
            other_side = cells.verify("with the fix", bug.undone.overrides).status
        elif result == "caught" and other_python:
            other_side = cells.verify(bug.name, [*bug.overrides, f"engine.python={other_python}"]).status
        caught += result == "caught"
        seconds = "" if outcome.seconds_to_alarm is None else f"{outcome.seconds_to_alarm:.0f}"
        table.rows.append([bug.name, result, seconds, other_side])
    table.rows += [[name, f"out of reach: {why}", "", ""] for name, why in OUT_OF_REACH.items()]
    if caught < AIM:
        table.misses.append(f"{caught} bugs were caught, and the aim is {AIM}")
    return table


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench-bugs", description=__doc__)
    parser.add_argument("--python", metavar="PATH", help="one with vLLM 0.35, as the other side")
    args = parser.parse_args()
    with Launchers() as launchers:
        table = measure(Cells(Path("runs", "bench-bugs"), launchers), args.python)
    table.print()
    return int(bool(table.misses))


if __name__ == "__main__":
    sys.exit(main())
