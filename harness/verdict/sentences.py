"""Puts the evidence for a status into words."""

from collections.abc import Sequence

from harness.verdict.floor import HALF_CEILING_NATS, MIN_REQUESTS, MIN_TOKENS
from harness.verdict.records import Divergence, PairedScore, Rules, SpeedChange, TextAgreement

REFERENCES = {
    "baseline": "the baseline",
    "against": "the 'against' reference",
    "anchor": "the anchor run",
    "noise floor": "the noise-floor engine",
    "threshold": "vLLM's threshold",
    "tracer": "the tracer's exact answer",
}
LOSSY = "a lossy cache moves logprobs by more than rounding"


def reference_name(reference: str) -> str:
    return REFERENCES.get(reference, reference)


def compared_with(reference: str, finding: str) -> str:
    return f"compared with {reference_name(reference)}: {finding}"


def accuracy_alarm(score: PairedScore) -> str:
    return (
        f"{score.filter} fell from {score.reference_score:.1%} to {score.score:.1%} on {score.n} questions "
        f"({score.lost} lost, {score.gained} gained, p={score.p_value:.1g})"
    )


def accuracy_pass(scores: Sequence[PairedScore]) -> str:
    worst = max(scores, key=lambda score: score.drop_bound)
    return f"any drop in score is under {max(worst.drop_bound, 0) * 100:.1f} points (95%, {worst.n} questions)"


def accuracy_gap(scores: Sequence[PairedScore], unpaired: int, rules: Rules) -> str:
    if unpaired:
        return f"{unpaired} questions lack an answer to the same prompt on both sides"
    if not scores:
        return "no question was answered on both sides"
    best = max(scores, key=lambda score: score.reference_score)
    if not any(score.has_power for score in scores):
        return f"the reference scores only {best.reference_score:.1%} on {best.n} questions"
    bound = max(score.drop_bound for score in scores) * 100
    return f"{best.n} questions leave room for a drop of {bound:.1f} points, over the margin of {rules.margin_points:g}"


def sensitivity(scores: Sequence[PairedScore]) -> str:
    drops = [score.detectable_drop for score in scores if score.detectable_drop is not None]
    if not drops:
        return "too few right answers for any drop in score to be detectable"
    return f"smallest detectable drop {min(drops) * 100:.1f} points"


def divergence_alarm(found: Divergence) -> str:
    if outlier := found.outlier:
        return (
            f"logprobs moved by {outlier.nats:.2g} nats at output token {outlier.step + 1} of {outlier.request} "
            f"(allowed: {found.peak_bound_nats:.2g})"
        )
    return (
        f"logprobs lie {found.ratio_to_floor:.1f} times as far off as the noise floor, over {found.requests} requests"
    )


def divergence_pass(found: Divergence) -> str:
    allowed = found.peak_bound_nats
    return f"logprobs of {found.tokens} tokens agree within {found.peak_nats:.2g} nats (allowed: {allowed:.2g})"


def weak_bound(verified: bool) -> str:
    others = "only the tracer has looked for it" if verified else "`kvharness verify` would see it"
    return (
        f"the bound on a single request is at its ceiling of {HALF_CEILING_NATS:g} nats, "
        f"so a fault in few requests can hide below it: {others}"
    )


def divergence_gap(found: Divergence | None) -> str:
    if found is None:
        return "there are no logprobs to compare"
    if found.requests < MIN_REQUESTS:
        return f"a pass on logprobs needs {MIN_REQUESTS} prompts but has only {found.requests}"
    if found.tokens < MIN_TOKENS:
        return f"a pass on logprobs needs {MIN_TOKENS} output tokens but has only {found.tokens}"
    if found.ratio_bound is not None:
        return f"{found.tokens} tokens put divergence at up to {found.ratio_bound:.1f} times the noise floor"
    return f"without a noise floor, logprobs that differ by up to {found.peak_nats:.2g} nats may or may not be rounding"


def likely_drop(score: PairedScore) -> str:
    return (
        f"{score.filter} probably fell ({score.lost} lost, {score.gained} gained, p={score.p_value:.1g}), "
        "which more questions would settle"
    )


def misspelt(label: str) -> str:
    return f"the text of {label} is not what its own tokens spell"


def text_alarm(text: TextAgreement) -> str:
    return (
        f"{text.unexplained} answers end early or differ where no logprobs cover them, first {text.first} "
        f"(p={text.p_value:.1g})"
    )


def speed_alarm(change: SpeedChange) -> str:
    metric = "TTFT" if change.metric == "ttft" else change.metric
    sentence = f"{metric} at concurrency {change.concurrency} is {change.ratio:.2f} times the reference's"
    if change.ratio_interval:
        low, high = change.ratio_interval
        sentence += f" (95%: {low:.2f} to {high:.2f})"
    return sentence
