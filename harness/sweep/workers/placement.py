"""Spreads a plan over several kinds of hardware. Each kind has its own baselines and folders."""

from collections.abc import Mapping
from dataclasses import replace

from harness.store.records import Entry, Manifest, Twin
from harness.sweep.plan import SweepPlan
from harness.util.files import digest


def on_hardware(plan: SweepPlan, kind: str) -> SweepPlan:
    """Renames the entries as they are named when measured on this kind. Their order stays."""
    if kind == plan.manifest.hardware:
        return plan

    def renamed(name: str) -> str:
        return f"{name.rpartition('-')[0]}-{digest([name, kind])[:8]}"

    def gated(twin: Twin | None) -> Twin | None:
        return twin and replace(twin, same_hardware=plan.twin_hardware[twin.id] == kind)

    entries = tuple(
        replace(
            entry,
            id=renamed(entry.id),
            baseline_id=entry.baseline_id and renamed(entry.baseline_id),
            floor_id=entry.floor_id and renamed(entry.floor_id),
            transformers_id=entry.transformers_id and renamed(entry.transformers_id),
            twin=gated(entry.twin),
            anchor=gated(entry.anchor),
            hardware=kind,
        )
        for entry in plan.manifest.entries
    )
    floors = {renamed(name): cell for name, cell in plan.floors.items()}
    refusals = {renamed(name): reason for name, reason in plan.refusals.items()}
    manifest = replace(plan.manifest, entries=entries, hardware=kind)
    return replace(plan, manifest=manifest, floors=floors, refusals=refusals)


def placed_manifest(plan: SweepPlan, placed: Mapping[int, str]) -> Manifest:
    """Lists each entry on the kind where it was placed, or else beside its first baseline."""
    planned = plan.manifest.entries
    own_kind = plan.manifest.hardware
    entries_on = {kind: on_hardware(plan, kind).manifest.entries for kind in {own_kind, *placed.values()}}
    positions_by_baseline: dict[str, list[int]] = {}
    for position, entry in enumerate(planned):
        positions_by_baseline.setdefault(entry.baseline_id or entry.id, []).append(position)
    entries: list[Entry] = []
    for baseline, *cells in positions_by_baseline.values():
        kinds = [placed[position] for position in (baseline, *cells) if position in placed] or [own_kind]
        for kind in dict.fromkeys(kinds):
            cells_here = [position for position in cells if placed.get(position, kinds[0]) == kind]
            entries += [replace(entries_on[kind][position], hardware=kind) for position in (baseline, *cells_here)]
    machines = "; ".join(dict.fromkeys(str(entry.hardware) for entry in entries))
    return replace(plan.manifest, entries=tuple(entries), hardware=machines)
