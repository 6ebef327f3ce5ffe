"""Tests the text that logprobs do not cover: early ends, and answers past or without logprobs.

Two healthy engines part now and then, at a near tie. Where logprobs cover the place, the divergence
test judges it. Elsewhere only the rate is known, so this test asks whether answers part there far
more often, per token.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from scipy import stats

from harness.core.evidence import Completion
from harness.verdict.distance import Reply, common_steps
from harness.verdict.labels import comparable, shared_text
from harness.verdict.records import Rules, TextAgreement, alpha
from harness.verdict.soundness import is_special

ALLOWED_RATE_RATIO = 4.0
CHARS_PER_TOKEN = 3
MAX_PROBE_TOKENS = 200  # Probes copy with confidence and rarely part, so they may not set the rate.
DOUBT_P_VALUE = 0.01


def _squeezed(completion: Completion) -> str:
    return "".join(completion.generated.split())


def _same_text(one: Completion, other: Completion) -> bool:
    """Compares two texts apart from white space."""
    return one.generated == other.generated or _squeezed(one) == _squeezed(other)


def _ends_differ_by_design(expected: Completion, answer: Reply) -> bool:
    """Tells whether two answers, whose tokens agree as far as both go, may end differently."""
    actual = answer.completion
    if answer.max_tokens is None:  # A question. Some servers keep the stop string in the text.
        same_tokens = len(actual.steps) == len(expected.steps) >= max(actual.output_tokens, 1)
        return same_tokens and _squeezed(actual).startswith(_squeezed(expected))
    # A probe. It has a limit of its own, and only vLLM goes on past an end token.
    length = len(actual.steps)
    if length >= min(answer.max_tokens, len(expected.steps)):
        return True
    return any(is_special(step.token) for step in expected.steps[max(length - 1, 0) : length + 1])


def unanswered_probes(expected: Mapping[str, Completion], answers: Iterable[Reply]) -> list[str]:
    """Lists the labels of probes that have logprobs in the reference and none here."""
    labels = []
    for answer in answers:
        reference = expected.get(answer.prompt_hash)
        lacking = answer.probe and reference and not answer.completion.steps and not answer.completion.error
        if reference and lacking and not _ends_differ_by_design(reference, answer):
            labels.append(answer.label)
    return labels


def _ends_against_the_odds(reference: Completion, actual: Completion, agreed: int, bound_nats: float) -> bool:
    """Tells whether it ends where, in the reference, no end token is within the noise of winning."""
    if agreed >= len(reference.steps) or not reference.generated.startswith(actual.generated):
        return False
    top = reference.steps[agreed].top
    endings = [logprob for token, logprob in top.items() if is_special(token)]
    return not endings or max(top.values()) - max(endings) > 2 * bound_nats


@dataclass
class _Stretch:
    """Counts tokens of one kind, and lists the answers that parted among them."""

    tokens: float = 0.0
    partings: list[str] = field(default_factory=list)


def _p_value(uncovered: _Stretch, covered: _Stretch) -> float:
    if not uncovered.partings:
        return 1.0
    weight = ALLOWED_RATE_RATIO * uncovered.tokens
    expected_share = weight / (weight + covered.tokens)
    partings = len(uncovered.partings) + len(covered.partings)
    return float(stats.binomtest(len(uncovered.partings), partings, expected_share, alternative="greater").pvalue)


def compare_text(
    expected: Mapping[str, Completion], answers: Iterable[Reply], bound_nats: float, rules: Rules
) -> TextAgreement | None:
    """Holds answers against those `expected` by prompt hash. Returns None if none parts unexplained."""
    covered = _Stretch()
    past_logprobs = _Stretch()
    without_logprobs = _Stretch()
    probe_tokens = 0
    unlikely_end = False
    for answer in answers:
        reference = expected.get(answer.prompt_hash)
        actual = answer.completion
        if reference is None or reference.finish_reason is None or actual.finish_reason is None:
            continue
        pair = comparable(reference, actual)
        if pair is None:
            continue
        reference, actual = pair
        agreed = common_steps(reference, actual)
        if answer.probe:
            probe_tokens += agreed
        else:
            covered.tokens += agreed
        if agreed < min(len(reference.steps), len(actual.steps)):
            if not answer.probe:
                covered.partings.append(answer.label)
            continue
        uncovered = past_logprobs if reference.steps and (actual.steps or not actual.generated) else without_logprobs
        if agreed < min(reference.output_tokens, actual.output_tokens) or not agreed:
            common_chars = len(shared_text(reference, actual))
            uncovered.tokens += max(common_chars / CHARS_PER_TOKEN - agreed, 0)
        if not (_ends_differ_by_design(reference, answer) or _same_text(reference, actual)):
            uncovered.partings.append(answer.label)
            uncovered.tokens += 1
            unlikely_end |= _ends_against_the_odds(reference, actual, agreed, bound_nats)
    covered.tokens += min(probe_tokens, MAX_PROBE_TOKENS)

    worst = min(past_logprobs, without_logprobs, key=lambda stretch: (_p_value(stretch, covered), not stretch.partings))
    if not worst.partings or not covered.tokens:
        return None
    p_value = min(2 * _p_value(worst, covered), 1.0)
    return TextAgreement(
        unexplained=len(worst.partings),
        first=worst.partings[0],
        p_value=p_value,
        doubtful=unlikely_end or p_value < DOUBT_P_VALUE,
        alarm=p_value <= alpha(rules, "text"),
    )
