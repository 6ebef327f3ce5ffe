"""Questions that a cell and its baseline answered differently, and where the answers part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from harness.analysis.totals import KINDS as KINDS
from harness.analysis.totals import Differences, differing
from harness.core.evidence import Completion, Question, Sample
from harness.report.entry import CellView
from harness.util.text import clip, clip_start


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


def flips_of(entry: CellView, baseline: CellView | None) -> list[tuple[str, Sample, Sample]]:
    """Kind, the baseline's sample and the cell's; lost answers first."""
    return differing(baseline.evidence.samples, entry.evidence.samples) if baseline else []


def differences_of(entry: CellView, baseline: CellView | None) -> Differences:
    comparable = baseline and baseline is not entry and baseline.scored and entry.scored
    return entry.judged.differences(baseline.evidence) if baseline and comparable else Differences()


def side_by_side(kind: str, reference: Sample, sample: Sample, question: Question, chars: int) -> Flip:
    completions = (reference.completion, sample.completion)
    unit, pieces = "token", [_tokens(completion) for completion in completions]
    position = _first_difference(pieces)
    # Only an answer's first tokens are stored. Past them, the rest of its text is one piece.
    beyond = position is not None and any(
        len(c.steps) <= position < len(found) for c, found in zip(completions, pieces, strict=True)
    )
    if beyond or not all(pieces):
        unit, pieces = "word", [re.findall(r"\s*\S+|\s+", completion.text) for completion in completions]
        position = _first_difference(pieces)
    left, right = _side(reference, pieces[0], position, chars), _side(sample, pieces[1], position, chars)
    return Flip(kind, question, unit, position, left, right)


def _first_difference(pieces: Sequence[Sequence[str]]) -> int | None:
    return next((at for at, (left, right) in enumerate(zip_longest(*pieces)) if left != right), None)


def _tokens(completion: Completion) -> list[str]:
    """Empty unless the stored tokens spell the text or its start. They may run past it, into a stop string."""
    tokens = [step.token for step in completion.steps]
    spelt = "".join(tokens)
    if spelt.startswith(completion.text):
        return tokens
    return [*tokens, completion.text[len(spelt) :]] if tokens and completion.text.startswith(spelt) else []


def _side(sample: Sample, pieces: Sequence[str], position: int | None, chars: int) -> Side:
    at = len(pieces) if position is None else position
    before, marked, after = "".join(pieces[:at]), "".join(pieces[at : at + 1]), "".join(pieces[at + 1 :])
    return Side(sample, clip_start(before, chars // 2), clip(marked, chars // 4), clip(after, chars))
