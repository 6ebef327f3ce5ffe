"""Finds the place at which a cell's answer parts from its baseline's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from harness.core.evidence import Completion
from harness.util.text import clip, clip_start

WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class Excerpt:
    before: str
    marked: str  # Empty where this answer ends and the other goes on.
    after: str


@dataclass(frozen=True)
class Parting:
    unit: str
    position: int | None
    reference: Excerpt
    actual: Excerpt


def parting(reference: Completion, actual: Completion, chars: int) -> Parting:
    """Marks the first different token, or the first different word where no token is stored."""
    unit = "token"
    expected = _tokens(reference)
    found = _tokens(actual)
    position = _first_difference(expected, found)
    if _lacks_token(reference, expected, position) or _lacks_token(actual, found, position):
        unit = "word"
        expected = WORD.findall(reference.text)
        found = WORD.findall(actual.text)
        position = _first_difference(expected, found)
    return Parting(unit, position, _excerpt(expected, position, chars), _excerpt(found, position, chars))


def _lacks_token(completion: Completion, tokens: Sequence[str], position: int | None) -> bool:
    """Says whether the position lies past the stored tokens, where the text is one piece."""
    return not tokens or (position is not None and len(completion.steps) <= position < len(tokens))


def _first_difference(expected: Sequence[str], actual: Sequence[str]) -> int | None:
    for position, (left, right) in enumerate(zip_longest(expected, actual)):
        if left != right:
            return position
    return None


def _tokens(completion: Completion) -> list[str]:
    """Returns the stored tokens if they spell the text, its start, or it and a stop string."""
    tokens = [step.token for step in completion.steps]
    spelt = "".join(tokens)
    if spelt.startswith(completion.text):
        return tokens
    if tokens and completion.text.startswith(spelt):
        return [*tokens, completion.text[len(spelt) :]]
    return []


def _excerpt(pieces: Sequence[str], position: int | None, chars: int) -> Excerpt:
    at = len(pieces) if position is None else position
    before = "".join(pieces[:at])
    marked = "".join(pieces[at : at + 1])
    after = "".join(pieces[at + 1 :])
    return Excerpt(clip_start(before, chars // 2), clip(marked, chars // 4), clip(after, chars))
