"""How far apart two greedy decodings of one prompt are, in nats."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from harness.evidence import Completion, Evidence, Sample, Step, WaveResult
from harness.files import digest


@dataclass(frozen=True)
class Answer:
    label: str
    prompt_hash: str
    completion: Completion
    probe: bool


def answers_in(item: Sample | WaveResult) -> Iterator[Answer]:
    if isinstance(item, Sample):
        yield Answer(f"question {item.id}", item.prompt_hash, item.completion, probe=False)
        return
    for index, (probe, completion) in enumerate(zip(item.wave.probes, item.completions, strict=True)):
        yield Answer(f"probe {item.wave.name}/{index}", digest(probe.prompt), completion, probe=True)


def answers(evidence: Evidence) -> list[Answer]:
    """Every answer that has logprobs, in the order asked."""
    items: list[Sample | WaveResult] = [*evidence.samples, *evidence.waves]
    return [answer for item in items for answer in answers_in(item) if answer.completion.steps]


def first_answers(found: Iterable[Answer]) -> dict[str, Completion]:
    return {answer.prompt_hash: answer.completion for answer in reversed(list(found))}


def _is_whole(token: str) -> bool:
    """Pieces of a character share their labels, so they cannot be told apart."""
    return bool(token) and "\ufffd" not in token


def _step_nats(expected: Step, actual: Step) -> float:
    if not expected.top:
        return 0.0
    shift = 0.0
    if actual.top:
        cutoff = min(actual.top.values())  # A token that left the list is at most this likely.
        shifts = [
            abs(v - actual.top.get(token, min(v, cutoff))) for token, v in expected.top.items() if _is_whole(token)
        ]
        shift = sum(shifts) / max(len(shifts), 1)
        if not (_is_whole(expected.token) and _is_whole(actual.token)):
            return shift
    # To swap two tokens, one of them must have moved by half their gap. This needs no logprobs from `actual`.
    cutoff = min(expected.top.values())
    gap = expected.top.get(expected.token, cutoff) - expected.top.get(actual.token, cutoff)
    return max(shift, gap / 2)


def distances(expected: Completion, actual: Completion) -> list[float]:
    """Per token, the mean change of the reference's top logprobs, up to and including where the two part ways."""
    by_id = expected.token_ids and actual.token_ids
    ours, theirs = (side.token_ids if by_id else [step.token for step in side.steps] for side in (expected, actual))
    nats = []
    for reference_step, step, wanted, chosen in zip(expected.steps, actual.steps, ours, theirs, strict=False):
        nats.append(_step_nats(reference_step, step))
        if wanted != chosen:
            break
    return nats
