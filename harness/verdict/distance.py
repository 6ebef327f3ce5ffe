"""How far apart two greedy decodings of one prompt are, in nats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from harness.core.evidence import Completion, Evidence, ProbeBatchResult, Sample, Step
from harness.util.files import digest
from harness.verdict.labels import CONTROL_TOKEN, comparable

_prompt_hash = lru_cache(maxsize=1024)(digest)  # Cycling the pool asks one prompt thousands of times.


@dataclass(frozen=True)
class Answer:
    label: str
    prompt_hash: str
    completion: Completion
    probe: bool
    max_tokens: int | None = None  # A probe's own limit.
    prompt: str = ""  # A probe's.


def answers_in(item: Sample | ProbeBatchResult) -> Iterator[Answer]:
    if isinstance(item, Sample):
        yield Answer(f"question {item.id}", item.prompt_hash, item.completion, probe=False)
        return
    title = item.wave.title
    for index, (probe, completion) in enumerate(zip(item.wave.probes, item.completions, strict=False)):
        label = f"probe {title}/{index}"
        yield Answer(label, _prompt_hash(probe.prompt), completion, True, probe.max_tokens, probe.prompt)


def all_answers(evidence: Evidence) -> Iterator[Answer]:
    """In the order asked. Requests that only fill the pool are left out."""
    for sample in evidence.samples:
        yield from answers_in(sample)
    for result in evidence.waves:
        for probe, answer in zip(result.wave.probes, answers_in(result), strict=False):
            if probe.scored:
                yield answer


def answers(evidence: Evidence) -> list[Answer]:
    """Every answer that has logprobs, in the order asked."""
    return [answer for answer in all_answers(evidence) if answer.completion.steps]


def unlabelled_answers(evidence: Evidence) -> list[tuple[str, Completion]]:
    """The prompt hash and completion of each of `answers`, at a third of the cost."""
    pairs = [(sample.prompt_hash, sample.completion) for sample in evidence.samples if sample.completion.steps]
    for result in evidence.waves:
        for probe, completion in zip(result.wave.probes, result.completions, strict=False):
            if completion.steps:
                pairs.append((_prompt_hash(probe.prompt), completion))
    return pairs


def first_answers(found: Iterable[Answer]) -> dict[str, Completion]:
    return {answer.prompt_hash: answer.completion for answer in reversed(list(found))}


def is_whole(token: str) -> bool:
    """Pieces of a character share their labels, so they cannot be told apart."""
    return bool(token) and "\ufffd" not in token


def _step_nats(expected: Step, actual: Step) -> float:
    if not expected.top:
        return 0.0
    shift = 0.0
    if actual.top:
        cutoff = min(actual.top.values())  # A token that left the list is at most this likely.
        listed = [token for token in expected.top if is_whole(token)]
        if "" in actual.top:  # llama.cpp gives control tokens no label.
            listed = [token for token in listed if token in actual.top or not CONTROL_TOKEN.fullmatch(token)]
        shifts = [expected.top[token] - actual.top.get(token, min(expected.top[token], cutoff)) for token in listed]
        shift = sum(map(abs, shifts)) / max(len(shifts), 1)
        if not (is_whole(expected.token) and is_whole(actual.token)):
            return shift
    # To swap two tokens, one of them must have moved by half their gap. This needs no logprobs from `actual`.
    cutoff = min(expected.top.values())
    gap = expected.top.get(expected.token, cutoff) - expected.top.get(actual.token, cutoff)
    return max(shift, gap / 2)


def common_steps(one: Completion, other: Completion) -> int:
    """For how many steps the two chose the same tokens: by their ids, where both servers gave them."""
    ours: Sequence[object] = one.token_ids
    theirs: Sequence[object] = other.token_ids
    if not (ours and theirs):
        ours = [step.token for step in one.steps]
        theirs = [step.token for step in other.steps]
    limit = min(len(one.steps), len(other.steps), len(ours), len(theirs))
    if ours[:limit] == theirs[:limit]:
        return limit
    return next(at for at in range(limit) if ours[at] != theirs[at])


class Expected:
    """A reference's answer, prepared once for all the answers that are compared with it."""

    def __init__(self, completion: Completion) -> None:
        self.completion = completion
        self.steps = completion.steps
        self.token_ids = completion.token_ids
        self.tops = [[pair for pair in step.top.items() if is_whole(pair[0])] for step in self.steps]

    def distances(self, actual: Completion) -> list[float]:
        pair = comparable(self.completion, actual)
        if pair is None:
            return []
        expected = self if pair[0] is self.completion else Expected(pair[0])
        return expected._by_label(pair[1])

    def _by_label(self, actual: Completion) -> list[float]:
        if not any(self.tops):  # No label can be matched, which is not a distance of zero.
            return []
        compared = actual.steps[: common_steps(self.completion, actual) + 1]
        nats = []
        for expected, listed, step in zip(self.steps, self.tops, compared, strict=False):
            try:  # `_step_nats` in the usual case, where both list the same tokens and choose the same one.
                shift = 0.0
                top = step.top
                for token, logprob in listed:
                    shift += abs(logprob - top[token])
                nats.append(shift / len(listed) if step.token == expected.token else _step_nats(expected, step))
            except (KeyError, ZeroDivisionError):
                nats.append(_step_nats(expected, step))
        return nats


def distances(expected: Completion, actual: Completion) -> list[float]:
    """Per token, the mean change of the reference's top logprobs, up to and including where the two part ways."""
    return Expected(expected).distances(actual)
