"""Two stored runs or cells. Each cell is judged against its twin or, if that was broken, by its own run."""

from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis.before_after import Change, Side, checks_not_repeated, is_fixed, side_of
from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.judging import Judge, is_verified, judge_run, same_measurement, verdict_of, with_tracer
from harness.analysis.twins import AXES, find_earlier, is_reference, require_same_protocol, same_axes
from harness.core.evidence import Evidence
from harness.store.run import RunFolder, locate_cell
from harness.store.snapshot import Snapshot
from harness.util.errors import UsageError
from harness.verdict.disturbance import disturbance
from harness.verdict.floor import same_arithmetic, unmeasured_floor
from harness.verdict.judge import compare, floor_growth
from harness.verdict.records import Comparison, Rules, Verdict


def _floor_engine(run: RunFolder, baseline: JudgedCell) -> Evidence:
    entry = next(entry for entry in run.manifest().entries if entry.id == baseline.id)
    return run.reference(entry.floor_id).load().evidence if entry.floor_id else Evidence()


def _against(base: RunFolder, twin: JudgedCell, new: RunFolder, cell: JudgedCell, rules: Rules) -> Verdict:
    result = cell.result
    floor = twin.floor or unmeasured_floor(twin.result.evidence)
    same_hardware = twin.hardware == cell.hardware
    if cell.tracer_only:
        comparisons = []
    elif cell.is_baseline and same_measurement(twin.result, result):
        comparisons = [Comparison("against", "pass", "not compared: both runs hold the same stored baseline")]
    else:
        gate_speed = same_hardware and not cell.reused
        sides = (twin.result.evidence, result.evidence)
        verified = is_verified(cell.tracer)
        comparisons = [compare("against", *sides, floor, rules, gate_speed=gate_speed, verified=verified)]
        if cause := disturbance(result.evidence.timings) or disturbance(twin.result.evidence.timings):
            comparisons = [replace(comparisons[0], reason=f"{comparisons[0].reason}; speed not judged: {cause}")]
    if cell.is_baseline and same_hardware and floor.peaks:
        floor_engine = _floor_engine(new, cell)
        if same_arithmetic(_floor_engine(base, twin), floor_engine):
            comparisons += filter(None, [floor_growth("against", result.evidence, floor_engine, floor, rules)])
    verdict = verdict_of(result, with_tracer(comparisons, cell.tracer), twin_passed=twin.verdict.status == "pass")
    if verdict.status == "pass" and (missing := cell.missing or twin.missing):
        return Verdict("inconclusive", missing, comparisons=verdict.comparisons)
    return verdict


def _in_its_own_run(run: RunFolder, cell: JudgedCell, rules: Rules) -> Verdict:
    """By its baseline and its tracer, under the margin and the demand of this comparison."""
    manifest = run.manifest()
    own_rules = replace(manifest.rules, margin_points=rules.margin_points, require_accuracy=rules.require_accuracy)
    if own_rules == manifest.rules:
        return cell.verdict
    judge = Judge(run, own_rules, manifest.started_at)
    entry = next(entry for entry in manifest.entries if entry.id == cell.id)
    baseline_entry = manifest.baseline_of(entry)
    baseline = judge.standard(baseline_entry, run.cell(baseline_entry.id).load())
    return judge.cell(entry, cell.result, baseline) if entry.baseline_id else baseline.verdict


def _without_reference(before: Snapshot, new: RunFolder, cell: JudgedCell, rules: Rules) -> Verdict:
    """The earlier cell can earn it nothing, so its own run decides."""
    verdict = _in_its_own_run(new, cell, rules)
    if verdict.status != "pass":
        return verdict
    if before.status == "error" and not before.broken:
        reason = f"the earlier cell was not measured: {before.reason}"
        return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
    if checks := checks_not_repeated(before, verdict, cell):
        reason = f"the earlier cell was broken, and what caught it was not repeated: {', '.join(checks)}"
        return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
    if is_fixed(before, verdict, cell):
        return replace(verdict, reason=f"fixed; {verdict.reason}")
    return replace(verdict, reason=f"the earlier cell is no reference; {verdict.reason}")


@dataclass(frozen=True)
class _Run:
    folder: RunFolder
    judged: JudgedRun

    def side(self, cell: JudgedCell, verdict: Verdict | None = None) -> Side:
        return side_of(self.judged, cell, verdict or cell.verdict)


def _change(base: _Run, earlier: JudgedCell | None, new: _Run, cell: JudgedCell, rules: Rules) -> Change:
    if earlier is None:
        verdict = Verdict("inconclusive", f"{base.folder.path} has no cell with the same axes")
        if cell.result.state != "measured":
            verdict = Verdict(cell.result.state, cell.result.reason)
        return Change(cell, verdict, None, new.side(cell, verdict))
    require_same_protocol(earlier, cell.exam)
    before = base.side(earlier)
    if is_reference(earlier):
        verdict = _against(base.folder, earlier, new.folder, cell, rules)
    else:
        verdict = _without_reference(before.snapshot, new.folder, cell, rules)
    return Change(cell, verdict, before, new.side(cell, verdict))


def changes_between_runs(base_folder: RunFolder, new_folder: RunFolder, rules: Rules) -> list[Change]:
    """The new run's cells, its canary aside, and then those that only the base run has, which are inconclusive."""
    base = _Run(base_folder, judge_run(base_folder))
    new = _Run(new_folder, judge_run(new_folder))
    cells = [cell for cell in new.judged.cells if not cell.canary]
    earlier_cells = {cell.id: find_earlier(cell.cell, cell.is_baseline, base.judged.cells) for cell in cells}
    paired = [earlier for earlier in earlier_cells.values() if earlier]
    if not paired:
        raise UsageError(
            f"no cell of {new_folder.path} has a twin, with the same axes, in {base_folder.path}. "
            "To pair two cells that differ, name their folders under cells/"
        )
    rules = replace(rules, comparisons=max(sum(map(is_reference, paired)), 1))
    changes = [_change(base, earlier_cells[cell.id], new, cell, rules) for cell in cells]

    listed = {cell.id for cell in (*paired, *cells)}
    for old in base.judged.cells:
        if old.id in listed or old.cell.faulty or old.result.state == "unsupported":
            continue
        if is_reference(old) or not any(same_axes(old.cell, cell.cell) for cell in cells):
            verdict = Verdict("inconclusive", f"{new_folder.path} lacks this cell of {base_folder.path}")
            changes.append(Change(old, verdict, base.side(old), None))
    return changes


def _stored_cell(path: Path) -> tuple[_Run, JudgedCell]:
    folder, entry = locate_cell(path)
    judged = judge_run(folder)
    return _Run(folder, judged), next(cell for cell in judged.cells if cell.id == entry.id)


def change_between_cells(base_path: Path, new_path: Path, rules: Rules) -> Change:
    """They may differ in how they keep the cache, but not in what they compute."""
    base, earlier = _stored_cell(base_path)
    new, cell = _stored_cell(new_path)
    differences = []
    for axis in AXES:
        if getattr(earlier.cell, axis) != getattr(cell.cell, axis):
            differences.append(f"{axis} ({getattr(earlier.cell, axis)} and {getattr(cell.cell, axis)})")
    if differences:
        raise UsageError(f"the two cells cannot be paired, since they differ in {', '.join(differences)}")
    return _change(base, earlier, new, cell, rules)


def compare_runs(base: RunFolder, new: RunFolder, rules: Rules) -> dict[str, Verdict]:
    """Verdicts by cell id."""
    return {change.cell.id: change.verdict for change in changes_between_runs(base, new, rules)}
