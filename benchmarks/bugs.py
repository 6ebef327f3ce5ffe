"""Real bugs of vLLM 0.30 under the general workload, each with only the feature that it needs."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import sweep
from benchmarks.lanes import MAX_LANES
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected import mended, undone
from benchmarks.tracer.injected.base import FIRED, MODELS, Fault
from benchmarks.tracer.injected.catalogue import overrides_of
from benchmarks.tracer.table import Table
from benchmarks.versions import NEWEST, installed_python
from harness.engine.launchers import Launchers
from harness.store.run import CellFolder

FOLDER = Path("runs", "bench-bugs")
AIM = 8
MAX_SECONDS = 300
GATE_QUESTIONS = 64
# As in vLLM's gsm8k gate, all questions have the same shots and are sent at once.
GATE_REQUESTS = (
    "dataset=gsm8k",
    "accuracy=shared",
    f"limit={GATE_QUESTIONS}",
    f"accuracy.concurrency={GATE_QUESTIONS}",
)
NOTHING_ELSE = ("padding=none", "tracer.enabled=false", "probes.enabled=false", "timing=none", "early_stop=false")


@dataclass(frozen=True)
class Bug:
    """Its other side is vLLM 0.30 with the overrides in `fixed`, or without any, the same cell on the newest vLLM.

    `gate` says whether vLLM's gsm8k gate would notice. The gate's requests are sent where a fix was `undone`.
    """

    name: str
    overrides: Sequence[str]
    fixed: Sequence[str] = ()
    undone: type[Fault] | None = None
    crash: str | None = None
    gate: str | None = "cannot run: interpreted"


def _undone(name: str, fault: type[Fault]) -> Bug:
    return Bug(f"{name}, undone", overrides_of(fault), fault.overrides, fault, gate=None)


def _with_drafts(patch: type[Fault]) -> list[str]:
    """Without preemption, after which a short last chunk is taken for drafts: one more bug, which is not mended."""
    return [*overrides_of(patch), "tracer.preempt=false"]


ALL_MENDED = _with_drafts(mended.BothMended)
BUGS = (
    Bug("`ROCM_ATTN`'s window is one token short", ("backend=ROCM_ATTN", "window=32", "block_size=48")),
    Bug("A fully masked tile pins a row's maximum at 0", ("backend=TRITON_ATTN", "window=32")),
    Bug("fp8 probabilities underflow", ("backend=TRITON_ATTN", "kv_cache_dtype=fp8")),
    Bug("vllm#42125: the prefix cache knows an adapter by name alone", ("lora=on",), gate="no: it swaps no adapter"),
    Bug("A delta net decodes a first token from a stale state", (f"model={MODELS / 'delta-net'}", "block_size=auto")),
    Bug("vllm#52942: a step without drafts reads the wrong state", _with_drafts(mended.FirstTokenMended), ALL_MENDED),
    Bug("A Mamba-2 state keeps a first token's padding", _with_drafts(mended.StepWithoutDraftsMended), ALL_MENDED),
    Bug(
        "A load after a forced preemption fails an assertion",
        ("kv_connector=OffloadingConnector", "tracer.preempt=true"),
        crash="AssertionError",
        gate="no: it forces no preemption",
    ),
    _undone("vllm#29387", undone.StateHitInItsOwnStep),
    _undone("vllm#32118", undone.FirstTokenTakenForDecode),
    Bug(
        "vllm#55178, undone",
        _with_drafts(undone.PaddedTailTakenForPrefill),
        ALL_MENDED,
        undone.PaddedTailTakenForPrefill,
    ),
    _undone("vllm#33775", undone.LoadEvictsAnotherGroupsHit),
)
OUT_OF_REACH = {
    "Soft capping gives NaN on large scores": "a tracer has no soft cap",
    "vllm#49377: a dropped token keeps its block hash": "the completions route has no streaming input",
}


def result_of(bug: Bug, outcome: Outcome) -> str:
    if outcome.status == "unsupported":
        return f"out of reach: {outcome.reason}"
    if bug.crash and outcome.status == "error" and bug.crash in outcome.reason:
        return "caught"
    if not outcome.ran:
        return f"{outcome.status}: {outcome.reason}"
    was_triggered = outcome.triggered or not bug.undone
    if outcome.status == "pass":
        return "missed" if was_triggered else "missed: never triggered"
    return "caught" if was_triggered else "an alarm without its trigger"


def other_side(bug: Bug, newest_python: str) -> Trial:
    if bug.fixed:
        return Trial("with the fix", bug.fixed)
    return Trial(NEWEST, [*bug.overrides, f"engine.python={newest_python}"])


def under_the_gates_requests(bug: Bug) -> str:
    """If they change no answer, the gate cannot notice. If they do, only a trained model could tell by how much."""
    places = [f"runs_dir={FOLDER / 'runs'}", f"reports_dir={FOLDER / 'reports'}", "name=gate"]
    with Launchers() as launchers:
        run = sweep(["block_size=16", *bug.overrides, *GATE_REQUESTS, *NOTHING_ELSE, *places], launchers)
    baseline, cell = run.cells
    if cell.result.state != "measured" or baseline.result.state != "measured":
        return f"did not run: {cell.verdict.reason}"
    if FIRED not in CellFolder(cell.directory).log.read_text(errors="replace"):
        return f"no: {GATE_QUESTIONS} questions never trigger it"
    right_texts = {sample.prompt_hash: sample.completion.text for sample in baseline.result.evidence.samples}
    changed = sum(sample.completion.text != right_texts[sample.prompt_hash] for sample in cell.result.evidence.samples)
    return f"{'perhaps' if changed else 'no'}: {changed} of {GATE_QUESTIONS} answers change"


def measure(newest_python: str) -> Table:
    """The bugs' own cells are timed, so they run one at a time."""
    outcomes = Cells(FOLDER).verify([Trial(bug.name, bug.overrides) for bug in BUGS])
    results = list(map(result_of, BUGS, outcomes))
    sides = {
        bug.name: other_side(bug, newest_python)
        for bug, result in zip(BUGS, results, strict=True)
        if result == "caught"
    }
    side_outcomes = dict(zip(sides, Cells(FOLDER, max_lanes=MAX_LANES).verify(list(sides.values())), strict=True))

    table = Table("Real bugs", ["bug", "result", "seconds to the alarm", "the other side", "vLLM's 8-point gate"])
    caught = 0
    for bug, outcome, result in zip(BUGS, outcomes, results, strict=True):
        if result != "caught":
            table.rows.append([bug.name, result, "", "", ""])
            continue
        seconds = outcome.seconds_to_alarm or outcome.seconds
        side_status = side_outcomes[bug.name].status
        gate = bug.gate or under_the_gates_requests(bug)
        table.rows.append([bug.name, result, f"{seconds:.0f}", f"{sides[bug.name].label}: {side_status}", gate])
        caught += seconds <= MAX_SECONDS and side_status == "pass"

    table.rows += [[name, f"out of reach: {why}", "", "", ""] for name, why in OUT_OF_REACH.items()]
    table.notes.append(f"{caught} were caught within {MAX_SECONDS} s, with a pass on their other side.")
    if caught < AIM:
        table.misses.append(f"the aim is {AIM}")
    return table


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench-bugs", description=__doc__)
    parser.add_argument("--python", metavar="PATH", help=f"one with vLLM {NEWEST}, which is otherwise installed (8 GB)")
    args = parser.parse_args()
    table = measure(args.python or installed_python(NEWEST))
    table.print()
    return int(bool(table.misses))


if __name__ == "__main__":
    sys.exit(main())
