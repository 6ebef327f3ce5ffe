"""Verdicts for a stored run. They are always computed from the stored evidence, never stored themselves."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.proofs import proofs_of, with_proofs
from harness.analysis.totals import Differences, Totals, differences, totals_of
from harness.core.cell import AUTO, Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.store.records import Entry, Manifest, Twin
from harness.store.run import RunFolder
from harness.util.forked import forked_map
from harness.util.gc_pause import collector_paused
from harness.verdict.budget import alpha
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor, measure_floor, same_arithmetic
from harness.verdict.judge import compare, conclude, cross_check, floor_growth
from harness.verdict.protocol import had_another_limit, missing_part
from harness.verdict.records import Comparison, Rules, Status, Verdict
from harness.verdict.sentences import compared_with
from harness.verdict.tracer import judge_trace

REPEATED_CRASHES = 2
HELD_BYTES = 128 * 2**20


@dataclass(frozen=True)
class JudgedBaseline:
    """What the cells that share a baseline are compared with. `evidence` is None if it cannot be a reference."""

    evidence: Evidence | None
    floor: Floor
    verdict: Verdict
    yardstick: Thresholds | None = None


def lost_twin_verdict(result: Result, twin_passed: bool, reference: str = "against") -> Verdict | None:
    """A regression if a cell whose twin passed no longer runs at all."""
    if twin_passed and (result.state == "unsupported" or result.crashes >= REPEATED_CRASHES):
        now = "is refused" if result.state == "unsupported" else f"crashed {result.crashes} times in a row"
        reason = compared_with(reference, f"it passed there and now {now}: {result.reason}")
        return Verdict("regression", reason, ("crash",))
    return None


def verdict_of(result: Result, comparisons: list[Comparison], twin_passed: bool, reference: str = "against") -> Verdict:
    """An alarm stands even if the engine then died. Nothing else that an unfinished cell answered counts."""
    alarmed = any(comparison.status == "regression" for comparison in comparisons)
    if result.state == "measured" or alarmed:
        return conclude(comparisons)
    return lost_twin_verdict(result, twin_passed, reference) or Verdict(result.state, result.reason)


def tracer_comparison(result: Result) -> Comparison:
    """`result` is that of an engine that served a tracer."""
    comparison = judge_trace(result.trace) if result.trace else None
    if comparison and (result.state == "measured" or comparison.status == "regression"):
        return comparison
    status: Status = "unsupported" if result.state == "unsupported" else "error"
    return Comparison("tracer", status, result.reason or "its result is not stored")


def with_tracer(comparisons: list[Comparison], tracer: Result | None) -> list[Comparison]:
    """Its alarm comes first, since it says where the fault is. A model without a tracer is judged without one."""
    if tracer is None or tracer.state == "unsupported":
        return comparisons
    comparison = tracer_comparison(tracer)
    return [comparison, *comparisons] if comparison.status == "regression" else [*comparisons, comparison]


def is_verified(tracer: Result | None) -> bool:
    return tracer is not None and tracer_comparison(tracer).status == "pass"


def is_lossy(cell: Cell, baseline: Evidence | None) -> bool:
    """Whether its cache rounds keys and values in a way that the baseline's, and so the noise floor, does not."""
    used = (baseline and baseline.geometry) or Geometry()
    return cell.kv_cache_dtype not in (AUTO, used.kv_cache_dtype, used.dtype, cell.dtype)


def same_measurement(one: Result, other: Result) -> bool:
    """Whether both are copies of one stored result, as a baseline is that a later run reused."""
    return bool(one.finished_at) and one.finished_at == other.finished_at and one.evidence == other.evidence


class Judge:
    def __init__(self, run: RunFolder, rules: Rules, started_at: str = "") -> None:
        self.run = run
        self.rules = rules
        self.started_at = started_at
        self.question_set = cache(run.exam)
        self._reference_floor = cache(self._measure_reference_floor)

    def is_reused(self, result: Result) -> bool:
        """Whether an earlier sweep measured it. Both times are in UTC, in one format."""
        return result.state == "measured" and "" < result.finished_at < self.started_at

    def _measure_reference_floor(self, baseline_id: str, floor_id: str | None) -> Floor:
        baseline = self.run.reference(baseline_id).load().evidence
        floor_engine = self.run.reference(floor_id).load().evidence if floor_id else None
        return measure_floor(baseline, floor_engine)

    def twin_floor(self, twin: Twin, own_floor: Floor) -> Floor:
        """The noise floor of the twin's own run, which the build under test cannot have widened.

        Where that is not stored, this run's floor may raise an alarm but shows nothing to be inside it.
        """
        if twin.baseline_id:
            return self._reference_floor(twin.baseline_id, twin.floor_id)
        return Floor(own_floor.peak_bound_nats(alpha(self.rules, "peak", len(own_floor.peaks))))

    def missing_part(self, entry: Entry, result: Result, baseline: Evidence | None) -> str | None:
        evidence = result.evidence
        if result.state != "measured" or evidence.stopped_early or entry.tracer_only:
            return None
        baseline = baseline or evidence
        tracer = self.tracer(entry, result)
        if tracer and tracer.trace and not (evidence.waves or evidence.conditions):  # It took the probes' place.
            baseline = Evidence(samples=baseline.samples)
        return missing_part(evidence, self.question_set(entry.exam_id), baseline)

    def tracer(self, entry: Entry, result: Result) -> Result | None:
        if entry.tracer_only:
            return result
        return self.run.cell(entry.id).tracer.summary() if entry.traced else None

    def _against_twin(
        self, name: str, twin: Twin, entry: Entry, result: Result, floor: Floor, lossy: bool
    ) -> Comparison | None:
        if entry.tracer_only:  # Its twin only says whether it ran before.
            return None
        stored = self.run.reference(twin.id).load()
        if entry.is_baseline and same_measurement(stored, result):
            return None
        # A sweep that stored the twin's baseline had also checked that both runs asked their questions alike.
        protocol_checked = twin.baseline_id is not None or result.state != "measured"
        if not protocol_checked and had_another_limit(stored.evidence, self.question_set(entry.exam_id)):
            reason = "that run generated its answers under another max_tokens"
            return Comparison(name, "inconclusive", reason, lacks="reference")
        gate_speed = twin.same_hardware and not self.is_reused(result)
        twin_floor = self.twin_floor(twin, floor)
        verified = is_verified(self.tracer(entry, result))
        sides = (stored.evidence, result.evidence)
        return compare(name, *sides, twin_floor, self.rules, gate_speed=gate_speed, verified=verified, lossy=lossy)

    def _verdict(
        self, entry: Entry, result: Result, comparisons: list[Comparison], floor: Floor, baseline: Evidence | None
    ) -> Verdict:
        lossy = is_lossy(entry.cell, baseline if entry.baseline_id else result.evidence)
        tracer = self.tracer(entry, result)
        with_twins = [self._against_twin(name, twin, entry, result, floor, lossy) for name, twin in entry.twins.items()]
        comparisons = with_tracer([*filter(None, with_twins), *comparisons], tracer)
        passed_in = next((name for name, twin in entry.twins.items() if twin.passed), "against")
        verdict = verdict_of(result, comparisons, entry.passed_before, passed_in)
        if verdict.status == "pass" and (missing := self.missing_part(entry, result, baseline)):
            return Verdict("inconclusive", missing, comparisons=verdict.comparisons)
        if entry.canary and verdict.status in ("pass", "unsupported"):
            reason = f"the injected fault was not caught, so this run's passes prove little ({verdict.reason})"
            return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
        return with_proofs(verdict, proofs_of(entry.cell, result, tracer))

    def _grown_floor(self, entry: Entry, baseline: Evidence, other: Evidence) -> tuple[Comparison, Floor] | None:
        """If the noise floor has grown since a twin's run: that regression, and the earlier floor to use instead."""
        for name, twin in entry.twins.items():
            if not (twin.baseline_id and twin.floor_id and twin.same_hardware):
                continue
            old_floor = self._reference_floor(twin.baseline_id, twin.floor_id)
            if not old_floor.peaks:
                continue
            if not same_arithmetic(self.run.reference(twin.floor_id).load().evidence, other):
                continue
            if growth := floor_growth(name, baseline, other, old_floor, self.rules):
                return growth, old_floor
        return None

    def _cross_check(self, name: str, other: Result, baseline: Result) -> Comparison:
        if other.state != "measured":
            return Comparison(name, "inconclusive", f"that could not be measured: {other.reason}", lacks="reference")
        return cross_check(name, other.evidence, baseline.evidence, self.rules, authority=name == "transformers")

    def standard(self, entry: Entry, result: Result) -> JudgedBaseline:
        """Judges a baseline, against transformers, its noise-floor engine and its twins, or a cell that has none."""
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
        """Judges a cell: against its baseline (`standard`) and its twins."""
        if standard.evidence:
            comparison = compare(
                "baseline",
                standard.evidence,
                result.evidence,
                standard.floor,
                self.rules,
                yardstick=standard.yardstick,
                verified=is_verified(self.tracer(entry, result)),
                lossy=is_lossy(entry.cell, standard.evidence),
            )
        else:
            reason = f"the baseline is no reference ({standard.verdict.status}: {standard.verdict.reason})"
            comparison = Comparison("baseline", "inconclusive", reason, lacks="reference")
        return self._verdict(entry, result, [comparison], standard.floor, standard.evidence)


@dataclass(frozen=True)
class _Judgement:
    """`summary` is what a report needs of a result whose answers and timings were dropped from memory."""

    result: Result
    verdict: Verdict
    floor: Floor
    missing: str | None
    summary: tuple[Totals, Differences] | None = None


class _StoredCells:
    """Loads and judges stored cells. Only one baseline is cached, so ask for the cells that share it in a row."""

    def __init__(self, judge: Judge, manifest: Manifest) -> None:
        self.judge = judge
        self.entries = {entry.id: entry for entry in manifest.entries}
        self._baseline = lru_cache(maxsize=1)(self._load_baseline)

    def _load_baseline(self, baseline_id: str) -> tuple[Result, JudgedBaseline]:
        result = self.judge.run.cell(baseline_id).load()
        return result, self.judge.standard(self.entries[baseline_id], result)

    def _judged(self, entry: Entry, result: Result, baseline: JudgedBaseline) -> _Judgement:
        verdict = self.judge.cell(entry, result, baseline) if entry.baseline_id else baseline.verdict
        missing = self.judge.missing_part(entry, result, baseline.evidence)
        return _Judgement(result, verdict, baseline.floor, missing)

    def in_memory(self, entry: Entry) -> _Judgement:
        with collector_paused():
            baseline_result, baseline = self._baseline(entry.baseline_id or entry.id)
            result = self.judge.run.cell(entry.id).load() if entry.baseline_id else baseline_result
            return self._judged(entry, result, baseline)

    def summarised(self, entry: Entry) -> _Judgement:
        with collector_paused(), self.judge.run.cell(entry.id).borrowed() as result:
            baseline_result, baseline = self._baseline(entry.baseline_id or entry.id)
            judgement = self._judged(entry, result, baseline)
            totals = totals_of(result.evidence)
            from_baseline = differences(baseline_result.evidence.samples, result.evidence.samples)
            return replace(judgement, summary=(totals, from_baseline))


def _judge_cells(judge: Judge, manifest: Manifest, held_bytes: int) -> dict[str, _Judgement]:
    """The cells that fit `held_bytes` are judged in this process, while forked ones summarise the rest."""
    positions = {entry.id: position for position, entry in enumerate(manifest.entries)}
    entries = sorted(manifest.entries, key=lambda entry: positions[entry.baseline_id or entry.id])
    sizes = [judge.run.cell(entry.id).evidence_bytes for entry in entries]
    fitting = sum(total <= held_bytes for total in accumulate(sizes))
    cells = _StoredCells(judge, manifest)
    with forked_map(cells.summarised, entries[fitting:]) as summarised:
        judgements = [cells.in_memory(entry) for entry in entries[:fitting]]
        judgements += summarised
    return {entry.id: judgement for entry, judgement in zip(entries, judgements, strict=True)}


def judge_run(run: RunFolder, *, held_bytes: int = HELD_BYTES) -> JudgedRun:
    """Evidence of up to `held_bytes` of files stays in memory. That of later cells is read again when asked for."""
    manifest = run.manifest()
    judge = Judge(run, manifest.rules, manifest.started_at)
    question_sets = {entry.exam_id: judge.question_set(entry.exam_id) for entry in manifest.entries}
    judgements = _judge_cells(judge, manifest, held_bytes)
    cells = []
    for entry in manifest.entries:
        judgement = judgements[entry.id]
        cell = JudgedCell(
            id=entry.id,
            cell=entry.cell,
            baseline_id=entry.baseline_id,
            overrides=entry.overrides,
            directory=run.cell(entry.id).path,
            exam=question_sets[entry.exam_id],
            result=judgement.result,
            verdict=judgement.verdict,
            hardware=entry.hardware or manifest.hardware,
            tracer=judge.tracer(entry, judgement.result),
            known_failure=entry.known_failure,
            canary=entry.canary,
            floor=judgement.floor,
            reused=judge.is_reused(judgement.result),
            missing=judgement.missing,
            before=entry.before,
            gate=manifest.gate,
        )
        if judgement.summary:
            baseline = judgements[entry.baseline_id or entry.id]
            cell.remember(*judgement.summary, baseline.result.evidence)
        cells.append(cell)
    return JudgedRun(
        name=manifest.name,
        started_at=manifest.started_at,
        hardware=manifest.hardware,
        command=manifest.command,
        against=manifest.against,
        rules=manifest.rules,
        notes=manifest.notes,
        cells=tuple(cells),
        anchor=manifest.anchor,
    )
