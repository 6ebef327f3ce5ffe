"""Two stored runs, each cell against its twin."""

from dataclasses import replace

from harness.analysis.judged_run import JudgedCell
from harness.analysis.judging import is_verified, judge_run, same_measurement, verdict_of, with_tracer
from harness.analysis.twins import comparable_twin, same_axes
from harness.core.evidence import Evidence
from harness.store.run import RunFolder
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


def compare_runs(base: RunFolder, new: RunFolder, rules: Rules) -> dict[str, Verdict]:
    """Verdicts by the new run's cell ids, its canary aside.

    A measured cell without a healthy twin is inconclusive. So is one that only the base run has, under its id there.
    """
    before = judge_run(base)
    cells = [cell for cell in judge_run(new).cells if not cell.canary]
    twins = {cell.id: comparable_twin(cell.cell, cell.is_baseline, cell.exam, before.cells) for cell in cells}
    if not any(twins.values()):
        raise UsageError(f"no cell of {new.path} has a healthy twin, with the same axes, in {base.path}")
    rules = replace(rules, comparisons=sum(twin is not None for twin in twins.values()))

    verdicts = {}
    for cell in cells:
        if twin := twins[cell.id]:
            verdicts[cell.id] = _against(base, twin, new, cell, rules)
        elif cell.result.state == "measured":
            verdicts[cell.id] = Verdict("inconclusive", f"{base.path} has no healthy cell with the same axes")
        else:
            verdicts[cell.id] = Verdict(cell.result.state, cell.result.reason)

    paired = {twin.id for twin in twins.values() if twin}
    for old in before.cells:
        if old.id in paired or old.cell.faulty or old.result.state == "unsupported":
            continue
        was_healthy = old.verdict.status in ("pass", "inconclusive")
        if was_healthy or not any(same_axes(old.cell, cell.cell) for cell in cells):
            verdicts.setdefault(old.id, Verdict("inconclusive", f"{new.path} lacks this cell of {base.path}"))
    return verdicts
