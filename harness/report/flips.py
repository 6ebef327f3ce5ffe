"""Questions that a cell and its baseline answered differently, and where the answers part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from harness.analysis.totals import Differences
from harness.core.evidence import Completion, Question, Sample
from harness.report.entry import CellView
from harness.util.text import clip, clip_start

WORD = re.compile(r"\s*\S+|\s+")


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


def differences_of(entry: CellView, baseline: CellView | None) -> Differences:
    comparable = baseline and baseline is not entry and baseline.scored and entry.scored
    return entry.judged.differences(baseline.evidence) if baseline and comparable else Differences()


def side_by_side(kind: str, reference: Sample, sample: Sample, question: Question, chars: int) -> Flip:
    unit = "token"
    expected = _tokens(reference.completion)
    actual = _tokens(sample.completion)
    position = _first_difference(expected, actual)
    if _lacks_token(reference.completion, expected, position) or _lacks_token(sample.completion, actual, position):
        unit = "word"
        expected = WORD.findall(reference.completion.text)
        actual = WORD.findall(sample.completion.text)
        position = _first_difference(expected, actual)
    left = _side(reference, expected, position, chars)
    right = _side(sample, actual, position, chars)
    return Flip(kind, question, unit, position, left, right)


def _lacks_token(completion: Completion, tokens: Sequence[str], position: int | None) -> bool:
    """Only an answer's first tokens are stored. Past them, the rest of its text is one piece."""
    return not tokens or (position is not None and len(completion.steps) <= position < len(tokens))


def _first_difference(expected: Sequence[str], actual: Sequence[str]) -> int | None:
    return next((at for at, (left, right) in enumerate(zip_longest(expected, actual)) if left != right), None)


def _tokens(completion: Completion) -> list[str]:
    """Empty unless the stored tokens spell the text or its start. They may run past it, into a stop string."""
    tokens = [step.token for step in completion.steps]
    spelt = "".join(tokens)
    if spelt.startswith(completion.text):
        return tokens
    return [*tokens, completion.text[len(spelt) :]] if tokens and completion.text.startswith(spelt) else []


def _side(sample: Sample, pieces: Sequence[str], position: int | None, chars: int) -> Side:
    at = len(pieces) if position is None else position
    before = "".join(pieces[:at])
    marked = "".join(pieces[at : at + 1])
    after = "".join(pieces[at + 1 :])
    return Side(sample, clip_start(before, chars // 2), clip(marked, chars // 4), clip(after, chars))
