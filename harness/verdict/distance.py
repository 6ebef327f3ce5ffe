"""Measures how far apart two greedy decodings of one prompt are, in nats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from harness.core.evidence import Completion, Evidence, ProbeBatchResult, Sample, Step
from harness.util.files import digest
from harness.verdict.labels import CONTROL_TOKEN, comparable

_prompt_hash = lru_cache(maxsize=1024)(digest)  # Filling the pool asks one prompt thousands of times.


@dataclass(frozen=True)
class Reply:
    """Holds the answer to a question or a probe, under the label that messages give it."""

    label: str
    prompt_hash: str
    completion: Completion
    probe: bool
    max_tokens: int | None = None  # A probe's own limit.
    prompt: str = ""  # A probe's.


def answers_in(item: Sample | ProbeBatchResult) -> Iterator[Reply]:
    if isinstance(item, Sample):
        yield Reply(f"question {item.id}", item.prompt_hash, item.completion, probe=False)
        return
    for index, (probe, completion) in enumerate(zip(item.wave.probes, item.completions, strict=False)):
        label = f"probe {item.wave.title}/{index}"
        yield Reply(label, _prompt_hash(probe.prompt), completion, True, probe.max_tokens, probe.prompt)


def all_answers(evidence: Evidence) -> Iterator[Reply]:
    """Yields the answers in the order asked, but for those that only filled the pool."""
    for sample in evidence.samples:
        yield from answers_in(sample)
    for result in evidence.waves:
        for probe, answer in zip(result.wave.probes, answers_in(result), strict=False):
            if probe.scored:
                yield answer


def answers(evidence: Evidence) -> list[Reply]:
    """Lists the answers that have logprobs."""
    return [answer for answer in all_answers(evidence) if answer.completion.steps]


def first_answers(found: Iterable[Reply]) -> dict[str, Completion]:
    """Maps the hash of each prompt to the first answer that it got."""
    first: dict[str, Completion] = {}
    for answer in found:
        first.setdefault(answer.prompt_hash, answer.completion)
    return first


def is_whole(token: str) -> bool:
    """Tells a whole token from a piece of a character, whose label other pieces share."""
    return bool(token) and "\ufffd" not in token


def _mean_shift(expected: Step, actual: Step) -> float:
    cutoff = min(actual.top.values())  # A token that left the list is at most this likely.
    hides_control_tokens = "" in actual.top  # llama.cpp gives them no label.
    shifts = []
    for token, logprob in expected.top.items():
        if not is_whole(token):
            continue
        if token in actual.top:
            shifts.append(abs(logprob - actual.top[token]))
        elif not (hides_control_tokens and CONTROL_TOKEN.fullmatch(token)):
            shifts.append(max(logprob - cutoff, 0))
    return sum(shifts) / max(len(shifts), 1)


def _step_nats(expected: Step, actual: Step) -> float:
    if not expected.top:
        return 0.0
    shift = 0.0
    if actual.top:
        shift = _mean_shift(expected, actual)
        if expected.token == actual.token or not (is_whole(expected.token) and is_whole(actual.token)):
            return shift
    # To swap two tokens, one must have moved by half their gap. This needs no logprobs from `actual`.
    cutoff = min(expected.top.values())
    gap = expected.top.get(expected.token, cutoff) - expected.top.get(actual.token, cutoff)
    return max(shift, gap / 2)


def common_steps(one: Completion, other: Completion) -> int:
    """Counts the steps for which both chose the same token: by its id, where both servers gave ids."""
    ours: Sequence[object] = one.token_ids
    theirs: Sequence[object] = other.token_ids
    if not (ours and theirs):
        ours = [step.token for step in one.steps]
        theirs = [step.token for step in other.steps]
    limit = min(len(one.steps), len(other.steps), len(ours), len(theirs))
    for position in range(limit):
        if ours[position] != theirs[position]:
            return position
    return limit


def distances(expected: Completion, actual: Completion) -> list[float]:
    """Gives each token's mean change of the reference's top logprobs, as far as where the two part."""
    pair = comparable(expected, actual)
    if pair is None:
        return []
    expected, actual = pair
    if not any(is_whole(token) for step in expected.steps for token in step.top):
        return []  # No label can be matched, which is not a distance of zero.
    compared = actual.steps[: common_steps(expected, actual) + 1]
    return list(map(_step_nats, expected.steps, compared))
