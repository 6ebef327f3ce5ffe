"""Real bugs of vLLM 0.30 under the general workload, each with only the feature that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.results import ROOT
from benchmarks.table import Options, Table
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected import mended, undone
from benchmarks.tracer.injected.base import MODELS, Fault
from benchmarks.tracer.injected.catalogue import overrides_of
from harness.nightly.trial import install, requirement_of

NEWEST = "0.36.0"
AIM = 8
MAX_SECONDS = 300


@dataclass(frozen=True)
class Bug:
    """Its other side is vLLM 0.30 with the overrides in `fixed`, or without any, the same cell on the newest vLLM."""

    name: str
    overrides: Sequence[str]
    fixed: Sequence[str] = ()
    undone: type[Fault] | None = None
    crash: str | None = None


def _undone(name: str, fault: type[Fault]) -> Bug:
    return Bug(f"{name}, undone", overrides_of(fault), fault.overrides, fault)


def _with_drafts(patch: type[Fault]) -> list[str]:
    """Without preemption, after which a short last chunk is taken for drafts: one more bug, which is not mended."""
    return [*overrides_of(patch), "tracer.preempt=false"]


ALL_MENDED = _with_drafts(mended.BothMended)
BUGS = (
    Bug("`ROCM_ATTN`'s window is one token short", ("backend=ROCM_ATTN", "window=32", "block_size=48")),
    Bug("A fully masked tile pins a row's maximum at 0", ("backend=TRITON_ATTN", "window=32")),
    Bug("fp8 probabilities underflow", ("backend=TRITON_ATTN", "kv_cache_dtype=fp8")),
    Bug("Soft capping gives NaN on large scores", ("backend=TRITON_ATTN", f"model={MODELS / 'soft-cap'}")),
    Bug("vllm#42125: the prefix cache knows an adapter by name alone", ("lora=on",)),
    Bug("A delta net decodes a first token from a stale state", (f"model={MODELS / 'delta-net'}", "block_size=auto")),
    Bug("vllm#52942: a step without drafts reads the wrong state", _with_drafts(mended.FirstTokenMended), ALL_MENDED),
    Bug("A Mamba-2 state keeps a first token's padding", _with_drafts(mended.StepWithoutDraftsMended), ALL_MENDED),
    Bug(
        "A load after a forced preemption fails an assertion",
        ("kv_connector=OffloadingConnector", "tracer.preempt=true"),
        crash="AssertionError",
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


def measure(options: Options) -> Table:
    bugs = BUGS[: options.sample]
    newest_python = install(requirement_of(NEWEST), ROOT / f".venv-vllm-{NEWEST}", owner="bench")
    cells = Cells(options.folder, options.overrides, options.lanes)
    outcomes = cells.verify([Trial(bug.name, bug.overrides) for bug in bugs])

    table = Table("Real bugs of vLLM", ["bug", "result", "seconds to the alarm", "the other side"])
    alarms = []
    for bug, outcome in zip(bugs, outcomes, strict=True):
        result = result_of(bug, outcome)
        if result == "caught":
            alarms.append((bug, outcome))
        else:
            table.rows.append([bug.name, result, "", ""])

    sides = [other_side(bug, str(newest_python)) for bug, _ in alarms]
    caught = 0
    for (bug, outcome), side, side_outcome in zip(alarms, sides, cells.verify(sides), strict=True):
        seconds = outcome.seconds_to_alarm or outcome.seconds
        table.rows.append([bug.name, "caught", f"{seconds:.0f}", f"{side.label}: {side_outcome.status}"])
        caught += seconds <= MAX_SECONDS and side_outcome.status == "pass"

    table.rows += [[name, f"out of reach: {why}", "", ""] for name, why in OUT_OF_REACH.items()]
    table.figures["Caught on a CPU"] = f"{caught} of {len(table.rows)}"
    table.figures["Further cells that alarm, but do not count"] = str(len(alarms) - caught)
    table.notes.append(
        "Each bug is one cell in bfloat16 under the general workload, with only the feature that it needs. It counts "
        f"if it is caught within {MAX_SECONDS} s, and the same cell passes with the fix or on vLLM {NEWEST}."
    )
    if caught < AIM:
        table.misses.append(f"the aim is {AIM}")
    return table
