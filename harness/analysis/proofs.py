"""Decides whether what was asked for has happened. Without that, neither a cell nor a run passes.

An engine whose config lacks a feature is never measured. What remains here are its workers and its counts.
The conditions within one trace are judged in `verdict.tracer`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.core.cell import FLAG_PREFIX, NIXL, OFF, ON, Activity, Cell, Result
from harness.core.evidence import Geometry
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
PARALLEL_AXES = ("tp", "pp", "dcp")
# Single combinations may be refused by design. All the cells with one value of these axes may not.
REQUIRED_AXES = ("backend", "model", "allocator", "runner")
# These keys name a whole grid, and so each of its axes.
GRID_KEYS = ("experiment", "parts", "gate")


@dataclass(frozen=True)
class Proof:
    """Shows that one setting took effect. `active` is None for a flag that vLLM's config does not show."""

    name: str
    asked: str
    active: bool | None
    detail: str
    worth_telling: bool = True

    def __str__(self) -> str:
        return f"{self.name}={self.asked}: {self.detail}"


def not_mirrored(tracer: Result | None) -> tuple[str, ...]:
    if tracer is None or tracer.trace is None:
        return ()
    return tracer.trace.not_mirrored


def _count_in_words(activity: Activity, name: str) -> str:
    counter, what = COUNTED[name]
    count = getattr(activity, counter) or 0
    if name == "speculation" and activity.draft_tokens:
        return f"{count:,} of {activity.draft_tokens:,} {what}"
    if name == "kv_connector":
        if activity.transferred_bytes is None:
            return f"{count:,} {what}, which counted no bytes"
        return f"{count:,} {what}, in {activity.transferred_bytes:,} bytes"
    return f"{count:,} {what}"


def _did_something(name: str, asked: str, activity: Activity) -> bool:
    """Tells whether one engine used the feature. Its count of graphs is that of its idlest worker."""
    counter, _ = COUNTED[name]
    if not getattr(activity, counter):
        return False
    if name != "kv_connector":
        return True
    if activity.transferred_bytes is None:  # Another connector need not count its bytes.
        return asked != NIXL
    return activity.transferred_bytes > 0


def _counted(cell: Cell, name: str, activities: Sequence[Activity]) -> Proof:
    """Proves a feature by the counts of the cell's own engine, or else of its tracer's."""
    asked = cell.features[name]
    counter, what = COUNTED[name]
    if all(getattr(activity, counter) is None for activity in activities):
        return Proof(name, asked, False, f"no engine counted how many {what}")
    detail = _count_in_words(activities[0], name)
    for activity in activities[1:]:
        detail += f", and in the tracer's engine {_count_in_words(activity, name)}"
    if name == "cuda_graphs" and cell.platform == "cpu":
        detail += " (emulated on the CPU)"
    return Proof(name, asked, any(_did_something(name, asked, each) for each in activities), detail)


def _server_flaw(side: Cell, workers: Sequence[Geometry]) -> str | None:
    """Says how the workers of one server differ from what was asked of it."""
    ranks = {worker.rank for worker in workers}
    if len(ranks) != side.workers:
        return f"{len(ranks)} of {side.workers} workers reported"
    for worker in workers:
        for axis in PARALLEL_AXES:
            if getattr(worker, axis) != getattr(side, axis):
                return f"rank {worker.rank} ran with {axis}={getattr(worker, axis)}"
        if side.async_scheduling == ON and not worker.async_scheduling:
            return f"rank {worker.rank} ran without async scheduling"
    return None


def _deployment_flaw(cell: Cell, geometry: Geometry | None) -> str | None:
    if geometry is None:
        return "no worker said what it used"
    prefill_workers = [worker for worker in geometry.workers if worker.role == "prefill"]
    other_workers = [worker for worker in geometry.workers if worker.role != "prefill"]
    if cell.prefill_side and (flaw := _server_flaw(cell.prefill_side, prefill_workers)):
        return f"on the prefill server, {flaw}"
    return _server_flaw(cell, other_workers)


def _deployment_proofs(cell: Cell, engines: Sequence[Result]) -> list[Proof]:
    """Proves that every worker of every server took part, in the cell's engine and in its tracer's."""
    asked = {axis: str(getattr(cell, axis)) for axis in PARALLEL_AXES if getattr(cell, axis) > 1}
    if cell.prefill_side:
        asked["prefill.tp"] = str(cell.prefill_side.tp)
    geometry = engines[0].evidence.geometry
    predates_workers = geometry and geometry.pp is None and cell.pp == cell.dcp == 1
    if predates_workers and cell.kv_connector != NIXL:  # Older runs hold their first worker alone.
        return []
    flaws = [_deployment_flaw(cell, engine.evidence.geometry) for engine in engines]
    flaw = next(filter(None, flaws), None)
    if flaw:
        return [Proof(name, value, False, flaw) for name, value in asked.items()]
    return [Proof(name, value, True, "every worker confirmed it") for name, value in asked.items()]


def proofs_of(cell: Cell, result: Result, tracer: Result | None) -> list[Proof]:
    """Gives a proof for each feature and parallel axis. A `result` with a trace is itself the tracer's."""
    if result.state != "measured":
        return []
    engines = [result]
    if tracer and tracer.state == "measured" and not result.trace:
        engines.append(tracer)
    own = result.activity or Activity()
    activities = [own, *(engine.activity for engine in engines[1:] if engine.activity)]
    proofs = []
    for name, asked in cell.features.items():
        if f"{name}={asked}" in not_mirrored(result):
            proofs.append(Proof(name, asked, False, "the tracer ran without it; a sweep tests it"))
        elif name in COUNTED and asked != OFF:
            proofs.append(_counted(cell, name, activities))
        elif name.startswith(FLAG_PREFIX) and name.removeprefix(FLAG_PREFIX) not in own.flags:
            proofs.append(Proof(name, asked, None, "vLLM took it, but its config does not confirm it"))
        else:
            proofs.append(Proof(name, asked, True, "in the engine's resolved config", worth_telling=False))
    return proofs + _deployment_proofs(cell, engines)


def with_proofs(verdict: Verdict, proofs: Sequence[Proof], unmirrored: Sequence[str] = ()) -> Verdict:
    """Adds to a pass what its features did and what its tracer lacked. An idle feature undoes the pass."""
    if verdict.status != "pass":
        return verdict
    idle = [str(proof) for proof in proofs if proof.active is False]
    if idle:
        reason = f"no alarm, but a feature was not shown to be active: {'; '.join(idle)}"
        return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
    told = [str(proof) for proof in proofs if proof.worth_telling]
    if unmirrored:
        told.append(f"not tested by the tracer: {', '.join(unmirrored)}")
    return replace(verdict, reason="; ".join([verdict.reason, *told]))


def _named_axes(command: str) -> Sequence[str]:
    keys = re.findall(r"\s'?\+*([\w.-]+)=", command.lower())
    if "--from" in command.split() or set(keys) & set(GRID_KEYS):
        return REQUIRED_AXES
    return [axis for axis in REQUIRED_AXES if axis in keys]


def untested_in_run(command: str, tried: Sequence[tuple[Cell, Result]], listed: Sequence[Cell]) -> tuple[str, ...]:
    """Says which values that `command` named were refused in every cell. `listed` are known failures."""
    launched = [cell for cell, result in tried if result.state != "unsupported"]
    sentences = []
    for axis in _named_axes(command):
        accounted_for = {getattr(cell, axis) for cell in (*launched, *listed)}
        for cell, result in tried:
            value = getattr(cell, axis)
            if value not in accounted_for:
                sentences.append(f"No cell with {axis}={value} could run: {result.reason}")
                accounted_for.add(value)
    return tuple(sentences)
