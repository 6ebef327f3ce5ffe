"""Questions that a cell and its baseline answered differently, and where the answers part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from harness.evidence import Completion, Question, Sample
from harness.report.entry import Entry
from harness.report.text import clip, clip_start

KINDS = ("lost", "gained", "reworded")


@dataclass(frozen=True)
class Side:
    """`marked` is empty where this answer ends and the other goes on."""

    sample: Sample
    before: str
    marked: str
    after: str


@dataclass(frozen=True)
class Flip:
    kind: str
    question: Question
    unit: str
    position: int | None
    reference: Side
    actual: Side


def flips_of(entry: Entry, baseline: Entry | None) -> list[tuple[str, Sample, Sample]]:
    """Kind, the baseline's sample and the cell's; lost answers first."""
    references = {sample.id: sample for sample in baseline.evidence.samples} if baseline else {}
    found = []
    for sample in entry.evidence.samples:
        reference = references.get(sample.id)
        if reference and (kind := _kind(reference, sample)):
            found.append((kind, reference, sample))
    return sorted(found, key=lambda flip: KINDS.index(flip[0]))


def _kind(reference: Sample, sample: Sample) -> str | None:
    if reference.prompt_hash != sample.prompt_hash or reference.completion.error or sample.completion.error:
        return None
    if reference.correct != sample.correct:
        lost = any(right and not sample.correct.get(name, True) for name, right in reference.correct.items())
        return "lost" if lost else "gained"
    return "reworded" if reference.completion.text != sample.completion.text else None


def side_by_side(kind: str, reference: Sample, sample: Sample, question: Question, chars: int) -> Flip:
    completions = (reference.completion, sample.completion)
    unit, pieces = "token", [_tokens(completion) for completion in completions]
    if not all(pieces):
        unit, pieces = "word", [re.findall(r"\s*\S+|\s+", completion.text) for completion in completions]
    position = next((at for at, (left, right) in enumerate(zip_longest(*pieces)) if left != right), None)
    left, right = _side(reference, pieces[0], position, chars), _side(sample, pieces[1], position, chars)
    return Flip(kind, question, unit, position, left, right)


def _tokens(completion: Completion) -> list[str]:
    """Empty unless the stored tokens spell the text. They may run past it, into a stop string."""
    tokens = [step.token for step in completion.steps]
    return tokens if "".join(tokens).startswith(completion.text) else []


def _side(sample: Sample, pieces: Sequence[str], position: int | None, chars: int) -> Side:
    at = len(pieces) if position is None else position
    before, marked, after = "".join(pieces[:at]), "".join(pieces[at : at + 1]), "".join(pieces[at + 1 :])
    return Side(sample, clip_start(before, chars // 2), clip(marked, chars // 4), clip(after, chars))
