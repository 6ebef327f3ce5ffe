"""The proof that each of a cell's features was active, from what its engines counted.

An engine whose resolved config lacks a feature is never measured. So here only the counts remain to be looked at.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.core.cell import FLAG_PREFIX, OFF, Activity, Cell, Result
from harness.verdict.records import Verdict

# For each feature: the count that has to be above 0, and what it counts.
COUNTED = {
    "prefix_caching": ("prefix_hit_tokens", "tokens came from the prefix cache"),
    "cuda_graphs": ("graph_replays", "graphs were replayed"),
    "speculation": ("accepted_tokens", "draft tokens were accepted"),
    "cascade_attention": ("cascade_steps", "steps used cascade attention"),
    "kv_connector": ("external_hit_tokens", "tokens came from the connector"),
    "lora": ("adapter_steps", "steps were checked under an adapter"),
}
IN_CONFIG = "in the engine's resolved config"


@dataclass(frozen=True)
class Proof:
    """`active` is None for a flag that vLLM took, but that its config does not show."""

    name: str
    asked: str
    active: bool | None
    detail: str

    def __str__(self) -> str:
        return f"{self.name}={self.asked}: {self.detail}"


def _count_in_words(activity: Activity, counter: str) -> str:
    count = getattr(activity, counter) or 0
    if counter == "accepted_tokens" and activity.draft_tokens:
        return f"{count:,} of {activity.draft_tokens:,}"
    return f"{count:,}"


def _counted(name: str, asked: str, own: Activity, of_tracer: Activity | None) -> Proof:
    counter, what = COUNTED[name]
    counts = [getattr(activity, counter) for activity in (own, of_tracer) if activity]
    if all(count is None for count in counts):
        return Proof(name, asked, False, f"no engine counted how many {what}")
    detail = f"{_count_in_words(own, counter)} {what}"
    if of_tracer:
        detail += f", and {_count_in_words(of_tracer, counter)} in the tracer's engine"
    return Proof(name, asked, any(counts), detail)


def proofs_of(cell: Cell, result: Result, tracer: Result | None) -> list[Proof]:
    """A `result` with a trace is itself the tracer's."""
    if result.state != "measured":
        return []
    own = result.activity or Activity()
    of_tracer = tracer.activity if tracer and not result.trace else None
    proofs = []
    for name, asked in cell.features.items():
        if name in COUNTED and asked != OFF:
            proofs.append(_counted(name, asked, own, of_tracer))
        elif name.startswith(FLAG_PREFIX) and name.removeprefix(FLAG_PREFIX) not in own.flags:
            proofs.append(Proof(name, asked, None, "vLLM took it, but its config does not confirm it"))
        else:
            proofs.append(Proof(name, asked, True, IN_CONFIG))
    return proofs


def with_proofs(verdict: Verdict, proofs: Sequence[Proof]) -> Verdict:
    """A pass says what its features did. With one that did nothing, it is no pass."""
    if verdict.status != "pass":
        return verdict
    if idle := [proof for proof in proofs if proof.active is False]:
        reason = f"no alarm, but a feature was not shown to be active: {'; '.join(map(str, idle))}"
        return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
    told = [str(proof) for proof in proofs if proof.detail != IN_CONFIG]
    return replace(verdict, reason="; ".join([verdict.reason, *told]))
