"""Verdicts for a stored run. They are always computed from the stored evidence, never stored themselves."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.totals import Differences, Totals, differences, totals_of
from harness.core.cell import Result
from harness.core.evidence import Evidence
from harness.store.records import Entry, Manifest, Twin
from harness.store.run import RunFolder
from harness.util.forked import forked_map
from harness.util.gc_pause import collector_paused
from harness.verdict.budget import alpha
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor, measure_floor, same_arithmetic
from harness.verdict.judge import compare, conclude, cross_check, floor_growth
from harness.verdict.protocol import had_another_limit, missing_part
from harness.verdict.records import Comparison, Rules, Verdict

REPEATED_CRASHES = 2
HELD_BYTES = 128 * 2**20


@dataclass(frozen=True)
class JudgedBaseline:
    """What a family's cells are held against. `evidence` is None when the baseline cannot serve."""

    evidence: Evidence | None
    floor: Floor
    verdict: Verdict
    yardstick: Thresholds | None = None


def lost_twin_verdict(result: Result, twin_passed: bool, reference: str = "against") -> Verdict | None:
    if twin_passed and (result.state == "unsupported" or result.crashes >= REPEATED_CRASHES):
        now = "is refused" if result.state == "unsupported" else f"crashed {result.crashes} times in a row"
        return Verdict("regression", f"{reference}: it passed there and now {now}: {result.reason}", ("crash",))
    return None


def verdict_of(result: Result, comparisons: list[Comparison], twin_passed: bool, reference: str = "against") -> Verdict:
    """An alarm stands even if the engine then died. Nothing else that an unfinished cell answered counts."""
    alarmed = any(comparison.status == "regression" for comparison in comparisons)
    if result.state == "measured" or alarmed:
        return conclude(comparisons)
    return lost_twin_verdict(result, twin_passed, reference) or Verdict(result.state, result.reason)


def same_measurement(one: Result, other: Result) -> bool:
    """Whether both are copies of one stored result, as a baseline is that a later run reused."""
    return bool(one.finished_at) and one.finished_at == other.finished_at and one.evidence == other.evidence


class Judge:
    def __init__(self, run: RunFolder, rules: Rules, started_at: str = "") -> None:
        self.run = run
        self.rules = rules
        self.started_at = started_at
        self._exam = cache(run.exam)
        self._reference_floor = cache(self._measure_reference_floor)

    def is_reused(self, result: Result) -> bool:
        """Whether an earlier sweep measured it. Both times are in UTC, in one format."""
        return result.state == "measured" and "" < result.finished_at < self.started_at

    def _measure_reference_floor(self, baseline_id: str, floor_id: str | None) -> Floor:
        baseline = self.run.reference(baseline_id).load().evidence
        return measure_floor(baseline, self.run.reference(floor_id).load().evidence if floor_id else None)

    def twin_floor(self, twin: Twin, own_floor: Floor) -> Floor:
        """The noise floor of the twin's own run, which the build under test cannot have widened.

        Where that is not stored, this run's floor may raise an alarm but shows nothing to be inside it.
        """
        if twin.baseline_id:
            return self._reference_floor(twin.baseline_id, twin.floor_id)
        return Floor(own_floor.peak_bound_nats(alpha(self.rules, "peak", len(own_floor.peaks))))

    def missing_part(self, entry: Entry, result: Result, baseline: Evidence | None) -> str | None:
        if result.state != "measured" or result.evidence.stopped_early:
            return None
        return missing_part(result.evidence, self._exam(entry.exam_id), baseline or result.evidence)

    def _against_twin(self, name: str, twin: Twin, entry: Entry, result: Result, floor: Floor) -> Comparison | None:
        stored = self.run.reference(twin.id).load()
        if entry.baseline_id is None and same_measurement(stored, result):
            return None
        protocol_checked = twin.baseline_id is not None or result.state != "measured"
        if not protocol_checked and had_another_limit(stored.evidence, self._exam(entry.exam_id)):
            return Comparison(name, "inconclusive", "that run generated its answers under another max_tokens")
        gate_speed = twin.same_hardware and not self.is_reused(result)
        twin_floor = self.twin_floor(twin, floor)
        return compare(name, stored.evidence, result.evidence, twin_floor, self.rules, gate_speed=gate_speed)

    def _verdict(
        self, entry: Entry, result: Result, comparisons: list[Comparison], floor: Floor, baseline: Evidence | None
    ) -> Verdict:
        with_twins = [self._against_twin(name, twin, entry, result, floor) for name, twin in entry.twins.items()]
        comparisons = [*filter(None, with_twins), *comparisons]
        passed_in = next((name for name, twin in entry.twins.items() if twin.passed), "against")
        verdict = verdict_of(result, comparisons, entry.passed_before, passed_in)
        if verdict.status == "pass" and (missing := self.missing_part(entry, result, baseline)):
            return Verdict("inconclusive", missing, comparisons=verdict.comparisons)
        return verdict

    def _grown_floor(self, entry: Entry, baseline: Evidence, other: Evidence) -> tuple[Comparison, Floor] | None:
        """The finding, and the earlier floor that then serves in place of this run's."""
        for name, twin in entry.twins.items():
            if not (twin.baseline_id and twin.floor_id and twin.same_hardware):
                continue
            old_floor = self._reference_floor(twin.baseline_id, twin.floor_id)
            if not (old_floor.peaks and same_arithmetic(self.run.reference(twin.floor_id).load().evidence, other)):
                continue
            if growth := floor_growth(name, baseline, other, old_floor, self.rules):
                return growth, old_floor
        return None

    def _cross_check(self, name: str, other: Result, baseline: Result) -> Comparison:
        if other.state != "measured":
            return Comparison(name, "inconclusive", f"it could not be measured: {other.reason}")
        return cross_check(name, other.evidence, baseline.evidence, self.rules, authority=name == "transformers")

    def standard(self, entry: Entry, result: Result) -> JudgedBaseline:
        comparisons = []
        floor = measure_floor(result.evidence, None)
        if entry.transformers_id:
            transformers = self.run.reference(entry.transformers_id).load()
            comparisons.append(self._cross_check("transformers", transformers, result))
        if entry.floor_id:
            other = self.run.reference(entry.floor_id).load()
            comparisons.append(self._cross_check("noise floor", other, result))
            if other.state == "measured":
                floor = measure_floor(result.evidence, other.evidence)
                if grown := self._grown_floor(entry, result.evidence, other.evidence):
                    growth, floor = grown
                    comparisons.append(growth)
        verdict = self._verdict(entry, result, comparisons, floor, None)
        answers_wrong = verdict.status == "regression" and not set(verdict.detectors) <= {"speed", "noise floor"}
        if result.state != "measured" or answers_wrong:
            return JudgedBaseline(None, floor, verdict)
        return JudgedBaseline(result.evidence, floor, verdict, Thresholds(result.evidence, floor, self.rules))

    def cell(self, entry: Entry, result: Result, standard: JudgedBaseline) -> Verdict:
        if standard.evidence:
            sides = standard.evidence, result.evidence
            comparison = compare("baseline", *sides, standard.floor, self.rules, yardstick=standard.yardstick)
        else:
            reason = f"it is no reference ({standard.verdict.status}: {standard.verdict.reason})"
            comparison = Comparison("baseline", "inconclusive", reason)
        verdict = self._verdict(entry, result, [comparison], standard.floor, standard.evidence)
        if entry.canary and verdict.status in ("pass", "unsupported"):
            reason = f"the injected fault was not caught, so this run's passes prove little ({verdict.reason})"
            return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
        return verdict


@dataclass(frozen=True)
class _Finding:
    """`summary` is what a report needs of a result that has released its long lists."""

    result: Result
    verdict: Verdict
    floor: Floor
    missing: str | None
    summary: tuple[Totals, Differences] | None = None


class _Reader:
    """Judges stored cells. It holds one baseline at a time, so ask family by family."""

    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self.run, self.judge = run, Judge(run, manifest.rules, manifest.started_at)
        self.entries = {entry.id: entry for entry in manifest.entries}
        self.baseline: tuple[str, Result, JudgedBaseline] | None = None

    def _baseline(self, entry: Entry) -> tuple[Result, JudgedBaseline]:
        name = entry.baseline_id or entry.id
        if not self.baseline or self.baseline[0] != name:
            result = self.run.cell(name).load()
            self.baseline = name, result, self.judge.standard(self.entries[name], result)
        return self.baseline[1:]

    def held(self, entry: Entry) -> _Finding:
        with collector_paused():
            result, standard = self._baseline(entry)
            if entry.baseline_id is None:
                return _Finding(result, standard.verdict, standard.floor, self.judge.missing_part(entry, result, None))
            result = self.run.cell(entry.id).load()
            missing = self.judge.missing_part(entry, result, standard.evidence)
            return _Finding(result, self.judge.cell(entry, result, standard), standard.floor, missing)

    def released(self, entry: Entry) -> _Finding:
        with collector_paused(), self.run.cell(entry.id).borrowed() as result:
            baseline, standard = self._baseline(entry)
            verdict = self.judge.cell(entry, result, standard) if entry.baseline_id else standard.verdict
            summary = totals_of(result.evidence), differences(baseline.evidence.samples, result.evidence.samples)
            missing = self.judge.missing_part(entry, result, standard.evidence)
            return _Finding(result, verdict, standard.floor, missing, summary)


def _findings(run: RunFolder, manifest: Manifest, held_bytes: int) -> dict[str, _Finding]:
    places = {entry.id: at for at, entry in enumerate(manifest.entries)}
    entries = sorted(manifest.entries, key=lambda entry: places[entry.baseline_id or entry.id])
    held = sum(total <= held_bytes for total in accumulate(run.cell(entry.id).evidence_bytes for entry in entries))
    reader = _Reader(run, manifest)
    with forked_map(reader.released, entries[held:]) as rest:
        return dict(zip((entry.id for entry in entries), chain(map(reader.held, entries[:held]), rest), strict=True))


def judge_run(run: RunFolder, *, held_bytes: int = HELD_BYTES) -> JudgedRun:
    """Evidence of up to `held_bytes` of files stays in memory. That of later cells is read again when asked for."""
    manifest = run.manifest()
    exams = {exam_id: run.exam(exam_id) for exam_id in {entry.exam_id for entry in manifest.entries}}
    findings, cells = _findings(run, manifest, held_bytes), []
    judge = Judge(run, manifest.rules, manifest.started_at)
    for entry in manifest.entries:
        found, folder = findings[entry.id], run.cell(entry.id)
        asked = (entry.id, entry.cell, entry.baseline_id, entry.overrides, folder.path, exams[entry.exam_id])
        marks = (entry.hardware or manifest.hardware, entry.known_failure, entry.canary)
        reused = judge.is_reused(found.result)
        cells.append(JudgedCell(*asked, found.result, found.verdict, *marks, found.floor, reused, found.missing))
        if found.summary:
            cells[-1].remember(*found.summary, findings[entry.baseline_id or entry.id].result.evidence)
    facts = (manifest.name, manifest.started_at, manifest.hardware, manifest.command, manifest.against)
    return JudgedRun(*facts, manifest.rules, manifest.notes, tuple(cells), manifest.anchor)


def floor_of(run: RunFolder, entry: Entry) -> Floor:
    """The noise floor of the family that a stored cell belongs to."""
    manifest = run.manifest()
    baseline = manifest.baseline_of(entry)
    return Judge(run, manifest.rules).standard(baseline, run.cell(baseline.id).load()).floor
