"""Compares two stored runs or cells. The later run is judged as if it had been swept with `against=`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis.earlier_run import CellChange, EarlierRun, checks_not_repeated, is_fixed
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import count_comparisons, judge_run
from harness.analysis.twins import AXES, find_earlier, is_reference, same_axes
from harness.store.run import RunFolder, locate_cell
from harness.util.errors import UsageError
from harness.verdict.records import Rules, Verdict


def _judge_against(base: EarlierRun, new: RunFolder, earlier: dict[str, JudgedCell], rules: Rules) -> JudgedRun:
    """Judges `new` with the margin and the demand of `rules`. `earlier` holds the twins, by new id."""
    manifest = new.manifest()
    entries = []
    for entry in manifest.entries:
        entry = replace(entry, twin=None, anchor=None, before=None)
        if entry.id in earlier:
            hardware = entry.hardware or manifest.hardware
            entry = base.pair(entry, earlier[entry.id], new.question_set(entry.exam_id), hardware)
        entries.append(entry)
    comparisons = sum(map(count_comparisons, entries))
    if not comparisons and rules != Rules():
        raise UsageError(f"--margin and --require are about scores, and {new.path} holds only tracers")
    rules = replace(
        manifest.rules,
        margin_points=rules.margin_points,
        require_accuracy=rules.require_accuracy,
        comparisons=max(comparisons, 1),
    )
    return judge_run(new, replace(manifest, entries=tuple(entries), rules=rules), base.folders_to_copy)


def _without_twin(earlier: JudgedCell | None, cell: JudgedCell, base: EarlierRun) -> Verdict:
    """Qualifies the pass of a cell that could not be held against an earlier one."""
    if earlier is None:
        gap = f"{base.run.path} has no cell with the same axes"
    elif earlier.missing or (earlier.verdict.status == "error" and not earlier.broken):
        gap = f"the earlier cell was not measured in full: {earlier.missing or earlier.verdict.reason}"
    elif checks := checks_not_repeated(cell):
        gap = f"the earlier cell was broken, and what caught it was not repeated: {', '.join(checks)}"
    elif is_fixed(cell):
        return replace(cell.verdict, reason=f"fixed; {cell.verdict.reason}")
    else:
        return replace(cell.verdict, reason=f"the earlier cell is no reference; {cell.verdict.reason}")
    return Verdict("inconclusive", gap, comparisons=cell.verdict.comparisons)


def _change(earlier: JudgedCell | None, cell: JudgedCell, base: EarlierRun) -> CellChange:
    if cell.verdict.status == "pass" and not (earlier and is_reference(earlier)):
        cell = replace(cell, verdict=_without_twin(earlier, cell, base))
    return CellChange(cell, cell.verdict, earlier, cell)


def _dropped(base: JudgedRun, paired: Sequence[JudgedCell], new: JudgedRun) -> list[JudgedCell]:
    """Lists the cells that the base run tested and the new one lacks."""
    listed = {cell.id for cell in (*paired, *new.cells)}
    dropped = []
    for old in base.cells:
        if old.id in listed or old.cell.faulty or old.result.state == "unsupported":
            continue
        if is_reference(old) or not any(same_axes(old.cell, cell.cell) for cell in new.cells):
            dropped.append(old)
    return dropped


def changes_between_runs(base_folder: RunFolder, new: RunFolder, rules: Rules) -> tuple[list[CellChange], list[str]]:
    """Pairs the cells of both runs, canaries aside. Also says what the new run left untested."""
    base = EarlierRun("against", base_folder)
    earlier = {}
    for entry in new.manifest().entries:
        twin = find_earlier(entry.cell, entry.is_baseline, base.judged.cells)
        if twin and not entry.canary:
            earlier[entry.id] = twin
    if not earlier:
        raise UsageError(
            f"no cell of {new.path} has a twin, with the same axes, in {base_folder.path}. "
            "To pair two cells that differ, name their folders under cells/"
        )
    judged = _judge_against(base, new, earlier, rules)
    cells = [cell for cell in judged.cells if not cell.canary]
    changes = [_change(earlier.get(cell.id), cell, base) for cell in cells]
    for old in _dropped(base.judged, list(earlier.values()), judged):
        verdict = Verdict("inconclusive", f"{new.path} lacks this cell of {base_folder.path}")
        changes.append(CellChange(old, verdict, old, None))
    untested = list(judged.untested)
    if not untested and all(cell.is_baseline or cell.result.state == "unsupported" for cell in cells):
        untested.append(f"{new.path} measured no cell other than a baseline")
    return changes, untested


def change_between_cells(base_path: Path, new_path: Path, rules: Rules) -> CellChange:
    """Pairs two cells that may differ in how they keep the cache, but not in what they compute."""
    base_folder, old_entry = locate_cell(base_path)
    new, entry = locate_cell(new_path)
    differences = []
    for axis in AXES:
        old, now = getattr(old_entry.cell, axis), getattr(entry.cell, axis)
        if old != now:
            differences.append(f"{axis} ({old} and {now})")
    if differences:
        raise UsageError(f"the two cells cannot be paired, since they differ in {', '.join(differences)}")
    base = EarlierRun("against", base_folder)
    earlier = base.cells[old_entry.id]
    judged = _judge_against(base, new, {entry.id: earlier}, rules)
    cell = next(cell for cell in judged.cells if cell.id == entry.id)
    return _change(earlier, cell, base)
