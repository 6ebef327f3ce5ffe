"""Judges a stored run. Verdicts are always computed from its evidence, and never stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from harness.analysis.judged_run import JudgedCell, JudgedRun
from harness.analysis.proofs import not_mirrored, proofs_of, with_proofs
from harness.analysis.totals import judge_gate, tally, without_logprobs
from harness.core.cell import AUTO, Cell, Result
from harness.core.evidence import Evidence, Geometry
from harness.core.known_failure import KnownFailure
from harness.store.records import Entry, Gate, Manifest, Twin
from harness.store.run import CellFolder, RunFolder
from harness.util.gc_pause import collector_paused
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor, measure_floor, same_arithmetic
from harness.verdict.judge import compare, conclude, cross_check, floor_growth
from harness.verdict.records import Comparison, Rules, Verdict, alpha
from harness.verdict.sentences import compared_with
from harness.verdict.soundness import had_another_limit, missing_part
from harness.verdict.speed import counterparts, disturbance_of, lost_acceptance
from harness.verdict.tracer import judge_trace

REPEATED_CRASHES = 2
# These alarms do not say that a baseline's answers are wrong, so it still serves as a reference.
HARMLESS_TO_ANSWERS = {"speed", "noise floor", "threshold", "crash"}


@dataclass(frozen=True)
class JudgedBaseline:
    """Holds what a baseline's cells are compared with. `evidence` is None if it cannot be a reference."""

    evidence: Evidence | None
    floor: Floor
    verdict: Verdict
    thresholds: Thresholds | None = None


def tracer_comparison(result: Result) -> Comparison:
    """Judges the result of an engine that served a tracer."""
    if result.trace:
        comparison = judge_trace(result.trace)
        if result.state == "measured" or comparison.status == "regression":
            return comparison
    if result.state == "unsupported":
        return Comparison("tracer", "unsupported", result.reason)
    return Comparison("tracer", "error", result.reason or "its result is not stored")


def is_verified(tracer: Result | None) -> bool:
    """Tells whether a tracer passed, and had all that its cell has."""
    if tracer is None or not_mirrored(tracer):
        return False
    return tracer_comparison(tracer).status == "pass"


def is_lossy(cell: Cell, baseline: Evidence | None) -> bool:
    """Tells whether the cell's cache rounds in a way that the baseline's, and so the noise floor, does not."""
    used = (baseline and baseline.geometry) or Geometry()
    return cell.kv_cache_dtype not in (AUTO, used.kv_cache_dtype, used.dtype, cell.dtype)


def same_measurement(one: Result, other: Result) -> bool:
    """Tells whether both are copies of one stored result, as a baseline is that a later run reused."""
    return bool(one.finished_at) and one.finished_at == other.finished_at and one.evidence == other.evidence


def count_comparisons(entry: Entry) -> int:
    """Counts the entry's comparisons that share in the false-alarm rate."""
    if not entry.checks.evaluation:
        return 0
    if entry.is_baseline:
        return 2 * len(entry.twins)  # Its noise floor meets each twin's, too.
    return 1 + len(entry.twins)


def _stopped_running(entry: Entry, result: Result, tracer: Result | None) -> str | None:
    """Says how a cell whose twin passed no longer runs at all, if that is so."""
    passed_in = [name for name, twin in entry.twins.items() if twin.passed]
    if not passed_in:
        return None
    if result.state == "unsupported":
        return compared_with(passed_in[0], f"it passed there and now is refused: {result.reason}")
    for check in (result, tracer):
        if check and check.crashes >= REPEATED_CRASHES:
            finding = f"it passed there and now crashed {check.crashes} times in a row: {check.reason}"
            return compared_with(passed_in[0], finding)
    return None


def _conclude_cell(entry: Entry, result: Result, tracer: Result | None, comparisons: list[Comparison]) -> Verdict:
    """Lets an alarm stand even if the engine then died. Nothing else of an unfinished cell counts."""
    if tracer and tracer.state != "unsupported":
        by_tracer = tracer_comparison(tracer)
        # Its alarm comes first, since it says where the fault is.
        position = 0 if by_tracer.status == "regression" else len(comparisons)
        comparisons.insert(position, by_tracer)
    verdict = Verdict("unsupported" if result.state == "unsupported" else "error", result.reason)
    alarmed = any(comparison.status == "regression" for comparison in comparisons)
    if comparisons and (result.state == "measured" or alarmed):
        verdict = conclude(comparisons)
    if not alarmed and (reason := _stopped_running(entry, result, tracer)):
        return Verdict("regression", reason, ("crash",), comparisons=verdict.comparisons)
    return verdict


def _explanation(entry: Entry, checks: list[Result]) -> KnownFailure | None:
    """Returns a listed failure if each of these failed checks is explained by one."""
    listed = [*entry.known_failures, *filter(None, [entry.known_failure])]
    # A broad entry matches healthy cells too. Only one that was broken before is rid of its failure.
    was_broken = bool(entry.before and entry.before.broken)
    found = [failure for failure in listed if failure.signature is None or was_broken]
    for check in checks:
        found = [failure for failure in listed if failure.explains(check)]
        if not found:
            return None
    return next(iter(found), None)


def _failed_checks(result: Result, tracer: Result | None, verdict: Verdict) -> list[Result]:
    if verdict.status in ("pass", "unsupported"):
        return []
    if tracer is None or tracer_comparison(tracer).status in ("pass", "unsupported"):
        return [result]
    # An evaluation that is inconclusive has not failed: its pass would have rested on the tracer.
    others = {comparison.status for comparison in verdict.comparisons if comparison.reference != "tracer"}
    if result.state == "error" or others & {"regression", "error"}:
        return [tracer, result]
    return [tracer]


class Judge:
    """Judges the cells of one run. `borrowed` maps reference ids to folders that lie in another run."""

    def __init__(
        self,
        run: RunFolder,
        rules: Rules,
        started_at: str = "",
        gate: Gate | None = None,
        borrowed: Mapping[str, CellFolder] | None = None,
    ) -> None:
        self.run = run
        self.rules = rules
        self.started_at = started_at
        self.gate = gate
        self.borrowed = borrowed or {}
        self.question_set = cache(run.question_set)
        self._reference_floor = cache(self._measure_reference_floor)

    def _reference(self, reference_id: str) -> Result:
        return self.borrowed.get(reference_id, self.run.reference(reference_id)).load()

    def is_reused(self, result: Result) -> bool:
        """Tells whether an earlier sweep measured it. Both times are in UTC, in one format."""
        return result.state == "measured" and "" < result.finished_at < self.started_at

    def tracer(self, entry: Entry, result: Result) -> Result | None:
        if not entry.checks.evaluation:
            return result
        return self.run.tracer(entry).load() if entry.checks.tracer else None

    def missing_part(self, entry: Entry, result: Result, baseline: Evidence | None) -> str | None:
        """Says what a finished evaluation lacks of its run's questions and its baseline's probes."""
        evidence = result.evidence
        if result.state != "measured" or evidence.stopped_early or not entry.checks.evaluation:
            return None
        baseline = baseline or evidence
        tracer = self.tracer(entry, result)
        replaces_probes = tracer and tracer.trace and not not_mirrored(tracer)
        if replaces_probes and not (evidence.waves or evidence.conditions):
            baseline = Evidence(samples=baseline.samples)
        return missing_part(evidence, self.question_set(entry.exam_id), baseline)

    def _measure_reference_floor(self, baseline_id: str, floor_id: str | None) -> Floor:
        floor_engine = self._reference(floor_id).evidence if floor_id else None
        return measure_floor(self._reference(baseline_id).evidence, floor_engine)

    def twin_floor(self, twin: Twin, own_floor: Floor) -> Floor:
        """Returns the noise floor of the twin's own run, which the build under test cannot have widened.

        Where that is not stored, this run's floor may raise an alarm but shows nothing to be inside it.
        """
        if twin.baseline_id:
            return self._reference_floor(twin.baseline_id, twin.floor_id)
        return Floor(own_floor.peak_bound_nats(alpha(self.rules, "peak", len(own_floor.peaks))))

    def _against_twin(
        self, name: str, entry: Entry, result: Result, floor: Floor, verified: bool, lossy: bool
    ) -> Comparison | None:
        twin = entry.twins[name]
        earlier = self._reference(twin.id)
        if entry.is_baseline and same_measurement(earlier, result):
            return None
        # A sweep that stored the twin's baseline had also checked that both runs asked alike.
        protocol_checked = twin.baseline_id is not None or result.state != "measured"
        if not protocol_checked and had_another_limit(earlier.evidence, self.question_set(entry.exam_id)):
            reason = "that run generated its answers under another max_tokens"
            return Comparison(name, "inconclusive", reason, lacks="reference")
        in_turns = counterparts(result.evidence, twin.id)
        comparison = compare(
            name,
            earlier.evidence,
            result.evidence,
            self.twin_floor(twin, floor),
            self.rules,
            gate_speed=bool(in_turns) or (twin.same_hardware and not self.is_reused(result)),
            timed_as=twin.id,
            verified=verified,
            lossy=lossy,
        )
        if loss := lost_acceptance(earlier.evidence, result.evidence, self.rules):
            reason = f"{comparison.reason}; {loss}" if comparison.status == "regression" else loss
            detectors = comparison.detectors if comparison.status == "regression" else ()
            return replace(comparison, status="regression", reason=reason, detectors=(*detectors, "speed"), lacks=None)
        cause = disturbance_of(result.evidence)
        if not in_turns:
            cause = cause or disturbance_of(earlier.evidence)
        if cause:
            return replace(comparison, reason=f"{comparison.reason}; speed not judged: {cause}")
        return comparison

    def _failed_threshold(self, entry: Entry, result: Result) -> Comparison | None:
        if self.gate is None:
            return None
        questions = len(self.question_set(entry.exam_id).questions)
        evidence = result.evidence
        outcome = judge_gate(self.gate, entry.cell.model, tally(evidence.samples), questions, evidence.acceptance)
        if outcome.status != "fail":
            return None
        return Comparison("threshold", "regression", outcome.reason, ("threshold",))

    def _verdict(
        self, entry: Entry, result: Result, own: list[Comparison], floor: Floor, baseline: Evidence | None
    ) -> Verdict:
        """Adds the twins, vLLM's threshold and the tracer to a cell's `own` comparisons, and concludes."""
        tracer = self.tracer(entry, result)
        comparisons = []
        unmirrored: tuple[str, ...] = ()
        if entry.checks.evaluation:  # Otherwise a twin only says whether the cell ran before.
            lossy = is_lossy(entry.cell, baseline if entry.baseline_id else result.evidence)
            for name in entry.twins:
                comparisons.append(self._against_twin(name, entry, result, floor, is_verified(tracer), lossy))
            comparisons += [*own, self._failed_threshold(entry, result)]
            unmirrored = not_mirrored(tracer)
        verdict = _conclude_cell(entry, result, tracer, list(filter(None, comparisons)))
        if verdict.status == "pass" and (missing := self.missing_part(entry, result, baseline)):
            return Verdict("inconclusive", missing, comparisons=verdict.comparisons)
        if entry.canary and verdict.status in ("pass", "unsupported"):
            reason = f"the injected fault was not caught, so this run's passes prove little ({verdict.reason})"
            return Verdict("inconclusive", reason, comparisons=verdict.comparisons)
        return with_proofs(verdict, proofs_of(entry.cell, result, tracer), unmirrored)

    def _grown_floor(self, entry: Entry, baseline: Evidence, other: Evidence) -> tuple[Comparison, Floor] | None:
        """Returns a regression, and the earlier floor, if the noise floor has grown since a twin's run."""
        for name, twin in entry.twins.items():
            if not (twin.baseline_id and twin.floor_id and twin.same_hardware):
                continue
            old_floor = self._reference_floor(twin.baseline_id, twin.floor_id)
            if not old_floor.peaks or not same_arithmetic(self._reference(twin.floor_id).evidence, other):
                continue
            if growth := floor_growth(name, baseline, other, old_floor, self.rules):
                return growth, old_floor
        return None

    def _cross_check(self, name: str, other: Result, baseline: Result) -> Comparison:
        if other.state != "measured":
            reason = f"that could not be measured: {other.reason}"
            return Comparison(name, "inconclusive", reason, lacks="reference")
        authority = name == "transformers"
        return cross_check(name, other.evidence, baseline.evidence, self.rules, authority=authority)

    def baseline(self, entry: Entry, result: Result) -> JudgedBaseline:
        """Judges a baseline against transformers and its noise-floor engine, or a cell that has no baseline."""
        comparisons = []
        floor = measure_floor(result.evidence, None)
        if entry.transformers_id:
            comparisons.append(self._cross_check("transformers", self._reference(entry.transformers_id), result))
        if entry.floor_id:
            other = self._reference(entry.floor_id)
            comparisons.append(self._cross_check("noise floor", other, result))
            if other.state == "measured":
                floor = measure_floor(result.evidence, other.evidence)
                if grown := self._grown_floor(entry, result.evidence, other.evidence):
                    growth, floor = grown
                    comparisons.append(growth)
        verdict = self._verdict(entry, result, comparisons, floor, None)
        alarms = set(verdict.detectors) - HARMLESS_TO_ANSWERS
        tracer = self.tracer(entry, result)
        if tracer and _explanation(entry, [tracer]):
            alarms.discard("tracer")
        if result.state != "measured" or (verdict.status == "regression" and alarms):
            return JudgedBaseline(None, floor, verdict)
        return JudgedBaseline(result.evidence, floor, verdict, Thresholds(result.evidence, floor, self.rules))

    def cell(self, entry: Entry, result: Result, baseline: JudgedBaseline) -> Verdict:
        """Judges a cell against its baseline and its twins."""
        if baseline.evidence:
            comparison = compare(
                "baseline",
                baseline.evidence,
                result.evidence,
                baseline.floor,
                self.rules,
                thresholds=baseline.thresholds,
                verified=is_verified(self.tracer(entry, result)),
                lossy=is_lossy(entry.cell, baseline.evidence),
            )
        else:
            reason = f"the baseline is no reference ({baseline.verdict.status}: {baseline.verdict.reason})"
            comparison = Comparison("baseline", "inconclusive", reason, lacks="reference")
        return self._verdict(entry, result, [comparison], baseline.floor, baseline.evidence)


def _judged_cell(
    judge: Judge, manifest: Manifest, entry: Entry, result: Result, baseline: JudgedBaseline
) -> JudgedCell:
    verdict = judge.cell(entry, result, baseline) if entry.baseline_id else baseline.verdict
    tracer = judge.tracer(entry, result)
    return JudgedCell(
        id=entry.id,
        cell=entry.cell,
        baseline_id=entry.baseline_id,
        overrides=entry.overrides,
        directory=judge.run.cell(entry.id).path,
        question_set=judge.question_set(entry.exam_id),
        result=result,
        verdict=verdict,
        hardware=entry.hardware or manifest.hardware,
        tracer=tracer,
        known_failure=_explanation(entry, _failed_checks(result, tracer, verdict)),
        canary=entry.canary,
        floor=baseline.floor,
        reused=judge.is_reused(result),
        missing=judge.missing_part(entry, result, baseline.evidence),
        before=entry.before,
        gate=manifest.gate,
        command=manifest.command,
    )


def judge_run(
    run: RunFolder, manifest: Manifest | None = None, borrowed: Mapping[str, CellFolder] | None = None
) -> JudgedRun:
    """Judges one baseline's cells at a time. `manifest` takes the place of the stored index."""
    manifest = manifest or run.manifest()
    judge = Judge(run, manifest.rules, manifest.started_at, manifest.gate, borrowed)
    groups: dict[str, list[Entry]] = {}
    for entry in manifest.entries:
        if entry.baseline_id:
            groups.setdefault(entry.baseline_id, []).append(entry)
    cells = {}
    with collector_paused():
        for head in manifest.entries:
            if head.baseline_id:
                continue
            head_result = run.cell(head.id).load()
            baseline = judge.baseline(head, head_result)
            cells[head.id] = _judged_cell(judge, manifest, head, head_result, baseline)
            for entry in groups.get(head.id, ()):
                cell = _judged_cell(judge, manifest, entry, run.cell(entry.id).load(), baseline)
                cells[entry.id] = replace(cell, result=without_logprobs(cell.result))
    return JudgedRun(
        name=manifest.name,
        started_at=manifest.started_at,
        hardware=manifest.hardware,
        command=manifest.command,
        against=manifest.against,
        rules=manifest.rules,
        notes=manifest.notes,
        cells=tuple(cells[entry.id] for entry in manifest.entries),
        anchor=manifest.anchor,
        untested_changes=manifest.untested,
    )
