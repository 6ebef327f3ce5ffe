"""From evidence to a status."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.evidence import Evidence
from harness.verdict import sentences
from harness.verdict.distance import all_answers
from harness.verdict.divergence import Thresholds, diverge
from harness.verdict.floor import HALF_CEILING_NATS, MIN_REQUESTS, MIN_TOKENS, Floor, unmeasured_floor
from harness.verdict.mismatch import other_prompts, unmatched_labels
from harness.verdict.paired import paired_score
from harness.verdict.records import (
    Comparison,
    Detector,
    Divergence,
    Lack,
    PairedScore,
    Rules,
    Status,
    TextAgreement,
    Verdict,
    worst,
)
from harness.verdict.soundness import first_misspelt, flaws
from harness.verdict.speed import compare_speed
from harness.verdict.text import compare_text, unanswered_probes

LIKELY_DROP_P_VALUE = 0.05


def paired_scores(reference: Evidence, cell: Evidence, rules: Rules) -> tuple[tuple[PairedScore, ...], int]:
    """Paired scores per filter, and how many of the cell's questions lack a partner under any of them."""
    before = {(sample.id, sample.prompt_hash): sample.correct for sample in reference.samples}
    filters = list(dict.fromkeys(name for sample in (*cell.samples, *reference.samples) for name in sample.correct))
    pairs: dict[str, list[tuple[bool, bool]]] = {name: [] for name in filters}
    unpaired = 0
    for sample in cell.samples:
        old_marks = before.pop((sample.id, sample.prompt_hash), {})
        shared = [name for name in filters if name in old_marks and name in sample.correct]
        for name in shared:
            pairs[name].append((old_marks[name], sample.correct[name]))
        unpaired += not shared or shared != filters
    scored = [name for name in filters if pairs[name]]
    return tuple(paired_score(name, pairs[name], len(scored), rules) for name in scored), unpaired


def _by_margin(score: PairedScore, rules: Rules) -> PairedScore:
    """Keeps an alarm only where the whole interval of the drop lies beyond the margin."""
    if score.drop_interval[0] * 100 > rules.margin_points:
        return score
    return replace(score, alarm=False, called_after=None)


def _doubt(scores: Sequence[PairedScore], text: TextAgreement | None, cell: Evidence) -> tuple[str, Lack] | None:
    """What speaks against a pass on logprobs alone, although it raises no alarm."""
    if cell.samples and not scores:
        return "no question was answered from the same prompt on both sides", "reference"
    for score in scores:
        if score.p_value <= LIKELY_DROP_P_VALUE or score.drop_interval[0] > 0:
            return sentences.likely_drop(score), "questions"
    if text and text.doubtful:
        return sentences.text_alarm(text), "text"
    return None


def _lack_of(divergence: Divergence | None) -> Lack:
    """For logprobs that gave neither an alarm nor a pass."""
    if divergence is None or divergence.requests < MIN_REQUESTS or divergence.tokens < MIN_TOKENS:
        return "logprobs"
    return "floor" if divergence.ratio_to_floor is None else "logprobs"


def compare(
    name: str,
    reference: Evidence,
    cell: Evidence,
    floor: Floor,
    rules: Rules,
    *,
    gate_speed: bool = False,
    thresholds: Thresholds | None = None,
    verified: bool = False,
    lossy: bool = False,
) -> Comparison:
    """A caller with many cells can pass `Thresholds(reference, floor, rules)` as `thresholds`, to build them once.

    A cell that is `verified` has passed its tracer, which is evidence enough where nothing here speaks against it.
    A `lossy` one has a cache that is meant to change its answers. Only a drop beyond the margin counts against it.
    """
    thresholds = thresholds or Thresholds(reference, floor, rules)
    answers = list(all_answers(cell))
    scores, unpaired = paired_scores(reference, cell, rules)
    divergence = text = unmatched = None
    if lossy:
        scores = tuple(_by_margin(score, rules) for score in scores)
    else:
        unmatched = unmatched_labels(thresholds.texts, answers)
        divergence = None if unmatched else diverge(reference, cell, floor, rules, thresholds)
        text = compare_text(thresholds.texts, answers, thresholds.bound_nats, rules)
    speed = compare_speed(reference.timings, cell.timings, rules, gate_speed)

    alarms: dict[Detector, str] = {}
    if fallen := [score for score in scores if score.alarm]:
        alarms["accuracy"] = sentences.accuracy_alarm(max(fallen, key=lambda score: score.drop))
    if divergence and divergence.alarm:
        by_probe = divergence.outlier and divergence.outlier.request.startswith("probe")
        alarms["probes" if by_probe else "divergence"] = sentences.divergence_alarm(divergence)
    if not (thresholds.flaw or unmatched):
        if misspelt := first_misspelt(answers):
            alarms["text"] = sentences.misspelt(misspelt)
        elif text and text.alarm:
            alarms["text"] = sentences.text_alarm(text)
    if slower := [change for change in speed if change.alarm]:
        alarms["speed"] = sentences.speed_alarm(max(slower, key=lambda change: change.slowdown))

    support: dict[Detector, str] = {}
    logprob_gap = sentences.LOSSY if lossy else sentences.divergence_gap(divergence)
    accuracy_tested = (
        not unpaired
        and any(score.has_power for score in scores)
        and all(score.drop_bound * 100 < rules.margin_points for score in scores)
    )
    if accuracy_tested:
        support["accuracy"] = sentences.accuracy_pass(scores)
    if divergence and divergence.within_bound:
        support["divergence"] = sentences.divergence_pass(divergence)
    elif verified and (divergence or lossy) and not accuracy_tested:
        support["tracer"] = f"no alarm; the pass rests on the tracer, since {logprob_gap}"

    failures = flaws(cell)
    failures += [f"{label} came back without logprobs" for label in unanswered_probes(thresholds.expected, answers)]
    gap = sentences.accuracy_gap(scores, unpaired, rules)
    status: Status = "inconclusive"
    detectors: tuple[Detector, ...] = ()
    lacks: Lack | None = None
    if alarms:
        status = "regression"
        detectors = tuple(alarms)
        reason = "; ".join(alarms.values())
    elif failures:
        status = "error"
        reason = f"failed requests: {len(failures)}; the first: {failures[0]}"
    elif unmatched:
        reason = unmatched
        lacks = "reference"
    elif thresholds.flaw:
        reason = f"the reference has failed requests: {thresholds.flaw}"
        lacks = "reference"
    elif cell.stopped_early:
        reason = "the cell was stopped before it had answered everything"
    elif accuracy_tested:
        status = "pass"
        detectors = tuple(support)
        reason = "; ".join(support.values())
    elif reworded := other_prompts(thresholds.texts, cell):
        reason = f"{reworded}: {gap}"
        lacks = "questions"
    elif not support:
        reason = f"{gap}, and {logprob_gap}"
        lacks = "questions" if lossy else _lack_of(divergence)
    elif rules.require_accuracy:
        reason = f"{gap}, and accuracy is required"
        lacks = "reference" if unpaired else "questions"
    elif doubt := _doubt(scores, text, cell):
        reason, lacks = doubt
    else:
        status = "pass"
        detectors = tuple(support)
        reason = f"{'; '.join(support.values())}; accuracy untested: {gap}"

    if status != "error" and ("accuracy" not in alarms or any(score.detectable_drop for score in scores)):
        reason += f"; {sentences.sensitivity(scores)}"
    if status == "pass" and divergence and divergence.peak_bound_nats >= HALF_CEILING_NATS:
        reason += f"; {sentences.weak_bound(verified)}"
    if cell.retries:
        reason += f"; {cell.retries} retries after HTTP 429 or 503"
    tested = accuracy_tested and status == "pass"
    return Comparison(name, status, reason, detectors, tested, scores, divergence, speed, text, lacks)


def cross_check(name: str, other: Evidence, baseline: Evidence, rules: Rules, *, authority: bool) -> Comparison:
    """A baseline against an independent computation. Unless that is an authority, either may be the broken one."""
    floor = unmeasured_floor(baseline)
    thresholds = Thresholds(other, floor, rules)
    divergence = diverge(other, baseline, floor, rules, thresholds)
    if divergence and divergence.alarm:
        reason = sentences.divergence_alarm(divergence)
        if authority:
            return Comparison(name, "regression", reason, ("divergence",), divergence=divergence)
        reason += ", so one of the two is broken"
        return Comparison(name, "inconclusive", reason, divergence=divergence, lacks="tiebreak")
    if flaw := Thresholds(baseline, floor, rules).flaw:
        return Comparison(name, "error", f"the baseline's answers are unusable: {flaw}")
    if thresholds.flaw:
        return Comparison(name, "inconclusive", f"its answers are unusable: {thresholds.flaw}", lacks="reference")
    if divergence is None:
        return Comparison(name, "inconclusive", sentences.divergence_gap(divergence), lacks="logprobs")
    text = compare_text(thresholds.texts, all_answers(baseline), thresholds.bound_nats, rules)
    if text and text.alarm:
        reason = f"{sentences.text_alarm(text)}, so one of the two is broken"
        return Comparison(name, "inconclusive", reason, text=text, lacks="tiebreak")
    return Comparison(name, "pass", sentences.divergence_pass(divergence), ("divergence",), divergence=divergence)


def floor_growth(name: str, baseline: Evidence, other: Evidence, old_floor: Floor, rules: Rules) -> Comparison | None:
    """A regression if a baseline and its noise-floor engine lie further apart than the same two did in run `name`."""
    divergence = diverge(baseline, other, old_floor, rules)
    if divergence is None or not divergence.alarm:
        return None
    reason = (
        "the noise floor has grown, so the baseline's or the floor's kernel changed: "
        f"between the two, {sentences.divergence_alarm(divergence)}"
    )
    return Comparison(name, "regression", reason, ("noise floor",), divergence=divergence)


def conclude(comparisons: Sequence[Comparison]) -> Verdict:
    """A cell is as good as its worst comparison."""
    status = worst([comparison.status for comparison in comparisons])
    deciding = [comparison for comparison in comparisons if comparison.status == status]
    return Verdict(
        status=status,
        reason=sentences.compared_with(deciding[0].reference, deciding[0].reason),
        detectors=tuple(dict.fromkeys(name for comparison in deciding for name in comparison.detectors)),
        accuracy_tested=status == "pass" and any(comparison.accuracy_tested for comparison in deciding),
        comparisons=tuple(comparisons),
    )
