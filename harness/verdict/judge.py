"""Turns a cell's evidence and a reference's into a status."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.evidence import Evidence
from harness.verdict import sentences
from harness.verdict.distance import all_answers
from harness.verdict.divergence import Thresholds, diverge
from harness.verdict.floor import HALF_CEILING_NATS, MIN_REQUESTS, MIN_TOKENS, Floor, unmeasured_floor
from harness.verdict.paired import paired_scores
from harness.verdict.records import (
    Comparison,
    Detector,
    Divergence,
    Lack,
    PairedScore,
    Rules,
    TextAgreement,
    Verdict,
    worst,
)
from harness.verdict.soundness import first_misspelt, flaws, other_prompts, unmatched_labels
from harness.verdict.speed import compare_speed
from harness.verdict.text import compare_text, unanswered_probes

LIKELY_DROP_P_VALUE = 0.05


def _by_margin(score: PairedScore, rules: Rules) -> PairedScore:
    """Keeps an alarm only where the whole interval of the drop lies beyond the margin."""
    if score.drop_interval[0] * 100 > rules.margin_points:
        return score
    return replace(score, alarm=False, called_after=None)


class _Findings:
    """Runs the detectors that look at answers, and says what they amount to."""

    def __init__(self, thresholds: Thresholds, cell: Evidence, floor: Floor, rules: Rules, lossy: bool) -> None:
        self.thresholds = thresholds
        self.cell = cell
        self.rules = rules
        self.lossy = lossy
        self.answers = list(all_answers(cell))
        self.scores, self.unpaired = paired_scores(thresholds.reference, cell, rules)
        self.divergence: Divergence | None = None
        self.text: TextAgreement | None = None
        self.unmatched = None
        if lossy:
            self.scores = tuple(_by_margin(score, rules) for score in self.scores)
            self.logprob_gap = sentences.LOSSY
        else:
            self.unmatched = unmatched_labels(thresholds.texts, self.answers)
            if not self.unmatched:
                self.divergence = diverge(thresholds, cell, floor, rules)
            self.text = compare_text(thresholds.texts, self.answers, thresholds.bound_nats, rules)
            self.logprob_gap = sentences.divergence_gap(self.divergence)
        self.accuracy_gap = sentences.accuracy_gap(self.scores, self.unpaired, rules)
        has_power = any(score.has_power for score in self.scores)
        is_inside = all(score.drop_bound * 100 < rules.margin_points for score in self.scores)
        self.accuracy_holds = has_power and is_inside and not self.unpaired

    def alarms(self) -> dict[Detector, str]:
        alarms: dict[Detector, str] = {}
        if fallen := [score for score in self.scores if score.alarm]:
            alarms["accuracy"] = sentences.accuracy_alarm(max(fallen, key=lambda score: score.drop))
        if self.divergence and self.divergence.alarm:
            outlier = self.divergence.outlier
            detector: Detector = "probes" if outlier and outlier.prompt_end else "divergence"
            alarms[detector] = sentences.divergence_alarm(self.divergence)
        if self.thresholds.flaw or self.unmatched:
            return alarms
        if misspelt := first_misspelt(self.answers):
            alarms["text"] = sentences.misspelt(misspelt)
        elif self.text and self.text.alarm:
            alarms["text"] = sentences.text_alarm(self.text)
        return alarms

    def failures(self) -> list[str]:
        failures = flaws(self.cell)
        for label in unanswered_probes(self.thresholds.expected, self.answers):
            failures.append(f"{label} came back without logprobs")
        return failures

    def support(self, verified: bool) -> dict[Detector, str]:
        """Collects the positive evidence, without which there is no pass."""
        support: dict[Detector, str] = {}
        if self.accuracy_holds:
            support["accuracy"] = sentences.accuracy_pass(self.scores)
        if self.divergence and self.divergence.within_bound:
            support["divergence"] = sentences.divergence_pass(self.divergence)
        elif verified and (self.divergence or self.lossy) and not self.accuracy_holds:
            support["tracer"] = f"no alarm; the pass rests on the tracer, since {self.logprob_gap}"
        return support

    def _lack_of_support(self) -> Lack:
        if self.lossy:
            return "questions"
        found = self.divergence
        has_enough = found and found.requests >= MIN_REQUESTS and found.tokens >= MIN_TOKENS
        if found and has_enough and found.ratio_to_floor is None:
            return "floor"
        return "logprobs"

    def obstacle(self, has_support: bool) -> tuple[str, Lack | None] | None:
        """Says what rules out a pass although it raises no alarm, and what would remove it."""
        if self.unmatched:
            return self.unmatched, "reference"
        if self.thresholds.flaw:
            return f"the reference has failed requests: {self.thresholds.flaw}", "reference"
        if self.cell.stopped_early:
            return "the cell was stopped before it had answered everything", None
        if self.accuracy_holds:
            return None
        if reworded := other_prompts(self.thresholds.texts, self.cell):
            return f"{reworded}: {self.accuracy_gap}", "questions"
        if not has_support:
            return f"{self.accuracy_gap}, and {self.logprob_gap}", self._lack_of_support()
        if self.rules.require_accuracy:
            return f"{self.accuracy_gap}, and accuracy is required", "reference" if self.unpaired else "questions"
        if self.cell.samples and not self.scores:
            return "no question was answered from the same prompt on both sides", "reference"
        for score in self.scores:
            if score.p_value <= LIKELY_DROP_P_VALUE or score.drop_interval[0] > 0:
                return sentences.likely_drop(score), "questions"
        if self.text and self.text.doubtful:
            return sentences.text_alarm(self.text), "text"
        return None


def compare(
    name: str,
    reference: Evidence,
    cell: Evidence,
    floor: Floor,
    rules: Rules,
    *,
    gate_speed: bool = False,
    timed_as: str | None = None,
    thresholds: Thresholds | None = None,
    verified: bool = False,
    lossy: bool = False,
) -> Comparison:
    """Compares a cell with a reference. A caller with many cells can build `thresholds` once.

    A `verified` cell has passed its tracer, which is evidence enough where nothing here speaks against it.
    A `lossy` one has a cache that is meant to change its answers, so only a drop beyond the margin counts.
    `timed_as` is the reference's name among the cell's timings, if that is not `name`.
    """
    found = _Findings(thresholds or Thresholds(reference, floor, rules), cell, floor, rules, lossy)
    speed = compare_speed(timed_as or name, reference, cell, rules, gate_speed)
    alarms = found.alarms()
    if slower := [change for change in speed if change.alarm]:
        alarms["speed"] = sentences.speed_alarm(max(slower, key=lambda change: change.slowdown))
    support = found.support(verified)

    if alarms:
        outcome = Comparison(name, "regression", "; ".join(alarms.values()), tuple(alarms))
    elif failures := found.failures():
        outcome = Comparison(name, "error", f"failed requests: {len(failures)}; the first: {failures[0]}")
    elif obstacle := found.obstacle(bool(support)):
        outcome = Comparison(name, "inconclusive", obstacle[0], lacks=obstacle[1])
    else:
        outcome = Comparison(name, "pass", "; ".join(support.values()), tuple(support), found.accuracy_holds)

    clauses = [outcome.reason]
    if outcome.status == "pass" and not found.accuracy_holds:
        clauses.append(f"accuracy untested: {found.accuracy_gap}")
    has_sensitivity = any(score.detectable_drop for score in found.scores)
    if outcome.status != "error" and (has_sensitivity or "accuracy" not in alarms):
        clauses.append(sentences.sensitivity(found.scores))
    divergence = found.divergence
    if outcome.status == "pass" and divergence and divergence.peak_bound_nats >= HALF_CEILING_NATS:
        clauses.append(sentences.weak_bound(verified))
    if cell.retries:
        clauses.append(f"{cell.retries} retries after HTTP 429 or 503")
    reason = "; ".join(clauses)
    return replace(outcome, reason=reason, scores=found.scores, divergence=divergence, speed=speed, text=found.text)


def cross_check(name: str, other: Evidence, baseline: Evidence, rules: Rules, *, authority: bool) -> Comparison:
    """Holds a baseline against another computation. Unless that is an authority, either may be broken."""
    floor = unmeasured_floor(baseline)
    thresholds = Thresholds(other, floor, rules)
    divergence = diverge(thresholds, baseline, floor, rules)
    if divergence and divergence.alarm:
        reason = sentences.divergence_alarm(divergence)
        if authority:
            return Comparison(name, "regression", reason, ("divergence",), divergence=divergence)
        reason += ", so one of the two is broken"
        return Comparison(name, "inconclusive", reason, divergence=divergence, lacks="tiebreak")
    if flaw := Thresholds(baseline, floor, rules).flaw:
        return Comparison(name, "error", f"the baseline's answers are unusable: {flaw}")
    if thresholds.flaw:
        reason = f"its answers are unusable: {thresholds.flaw}"
        return Comparison(name, "inconclusive", reason, lacks="reference")
    if divergence is None:
        return Comparison(name, "inconclusive", sentences.divergence_gap(None), lacks="logprobs")
    text = compare_text(thresholds.texts, all_answers(baseline), thresholds.bound_nats, rules)
    if text and text.alarm:
        reason = f"{sentences.text_alarm(text)}, so one of the two is broken"
        return Comparison(name, "inconclusive", reason, text=text, lacks="tiebreak")
    reason = sentences.divergence_pass(divergence)
    return Comparison(name, "pass", reason, ("divergence",), divergence=divergence)


def floor_growth(name: str, baseline: Evidence, other: Evidence, old_floor: Floor, rules: Rules) -> Comparison | None:
    """Returns a regression if a baseline and its noise-floor engine lie further apart than in run `name`."""
    divergence = diverge(Thresholds(baseline, old_floor, rules), other, old_floor, rules)
    if divergence is None or not divergence.alarm:
        return None
    reason = (
        "the noise floor has grown, so the baseline's or the floor's kernel changed: "
        f"between the two, {sentences.divergence_alarm(divergence)}"
    )
    return Comparison(name, "regression", reason, ("noise floor",), divergence=divergence)


def conclude(comparisons: Sequence[Comparison]) -> Verdict:
    """Gives a cell the status of its worst comparison."""
    status = worst(comparison.status for comparison in comparisons)
    deciding = [comparison for comparison in comparisons if comparison.status == status]
    detectors: list[Detector] = []
    for comparison in deciding:
        detectors += comparison.detectors
    return Verdict(
        status=status,
        reason=sentences.compared_with(deciding[0].reference, deciding[0].reason),
        detectors=tuple(dict.fromkeys(detectors)),
        accuracy_tested=status == "pass" and any(each.accuracy_tested for each in deciding),
        comparisons=tuple(comparisons),
    )
