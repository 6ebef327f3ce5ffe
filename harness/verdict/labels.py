"""Matches the labels that different servers give to one token.

A label may be the token's text, that text without its leading space, the tokenizer's own piece, or
an id.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from os.path import commonprefix
from typing import Literal

from harness.core.evidence import Completion, Step, letters

Style = Literal["text", "no spaces", "byte pieces", "sentence pieces", "ids"]

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
BYTE_LEVEL_NEWLINE = "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"
CONTROL_TOKEN = re.compile(r"<.+>|\[.+\]")


def _style(completion: Completion) -> Style:
    style: Style = "no spaces"
    for step in completion.steps:
        if step.token.startswith("token_id:"):
            return "ids"
        for label in step.top or (step.token,):
            if label.startswith(" ") and label.strip():
                return "text"
            if label.startswith((BYTE_LEVEL_SPACE, BYTE_LEVEL_NEWLINE)):
                style = "byte pieces"
            elif label.startswith(SENTENCEPIECE_SPACE):
                style = "sentence pieces"
    return style


@cache
def _byte_of_character() -> dict[str, int]:
    """Inverts byte-level BPE, which writes unprintable bytes as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


def _byte_piece_text(piece: str) -> str:
    table = _byte_of_character()
    if not all(character in table for character in piece):
        return piece.replace(BYTE_LEVEL_SPACE, " ")
    return bytes(table[character] for character in piece).decode(errors="replace")


def _sentence_piece_text(piece: str) -> str:
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1]).decode(errors="replace")
    return piece if CONTROL_TOKEN.fullmatch(piece) else piece.replace(SENTENCEPIECE_SPACE, " ")


def _relabelled(completion: Completion, rename: Callable[[str], str]) -> Completion:
    """Renames every label. Of labels that become one, the likeliest stays."""
    steps = []
    for step in completion.steps:
        least_likely_first = sorted(step.top.items(), key=lambda pair: pair[1])
        steps.append(Step(rename(step.token), {rename(label): logprob for label, logprob in least_likely_first}))
    return replace(completion, steps=tuple(steps))


def _as_text(completion: Completion, style: Style) -> Completion:
    if style == "byte pieces":
        return _relabelled(completion, _byte_piece_text)
    if style == "sentence pieces":
        return _relabelled(completion, _sentence_piece_text)
    return completion


def shared_text(one: Completion, other: Completion) -> str:
    if one.generated == other.generated:  # The usual case. `commonprefix` takes a Python step for each character.
        return one.generated
    return commonprefix([one.generated, other.generated])  # noqa: RUF071


def _bare(label: str) -> str:
    return label.lstrip(" ")


def _unspaced_steps(spaced: Completion, bare: Completion) -> Iterator[Step]:
    """Yields the steps of `bare`. Where two tokens share a label, either's logprob may be the one kept."""
    width = max(len(step.top) for step in bare.steps)
    for known, step in zip(spaced.steps, bare.steps, strict=False):
        labels = list(map(_bare, known.top))
        shared = {label for label in labels if labels.count(label) > 1}
        top = {_bare(label): logprob for label, logprob in step.top.items()}
        if len(top) < width - (len(labels) - len(set(labels))):  # Two share a label here that `spaced` lists once.
            shared = set(top)
        for label in shared & set(top) & set(labels):
            top[label] = max(logprob for name, logprob in known.top.items() if _bare(name) == label)
        yield Step(_bare(step.token), top)


def _without_spaces(spaced: Completion, bare: Completion) -> tuple[Completion, Completion]:
    """Strips leading spaces. Such labels can agree where the texts have parted, so `bare` ends there."""
    steps = list(_unspaced_steps(spaced, bare))
    if spaced.generated != bare.generated:
        characters_left = len("".join(shared_text(spaced, bare).split()))
        for position, step in enumerate(steps):
            characters_left -= len("".join(step.token.split()))
            if characters_left < 0:
                del steps[position + 1 :]
                break
    return _relabelled(spaced, _bare), replace(bare, steps=tuple(steps))


def same_prompt(one: Completion, other: Completion) -> bool:
    """Returns False if the servers are known to have made different prompts of one chat."""
    if not (one.chat and other.chat):
        return True
    if one.prompt_digest and other.prompt_digest:
        return one.prompt_digest == other.prompt_digest
    return one.prompt_tokens == other.prompt_tokens or not (one.prompt_tokens and other.prompt_tokens)


def comparable(one: Completion, other: Completion) -> tuple[Completion, Completion] | None:
    """Returns both with labels of one style, or None if their tokens cannot be compared."""
    if one.sampled or other.sampled or not same_prompt(one, other):
        return None
    one_style = _style(one)
    other_style = _style(other)
    if one_style == other_style or not (one.steps and other.steps):
        return one, other
    if "ids" in (one_style, other_style):
        return None
    one = _as_text(one, one_style)
    other = _as_text(other, other_style)
    if other_style == "no spaces":
        return _without_spaces(one, other)
    if one_style == "no spaces":
        other, one = _without_spaces(other, one)
    return one, other


def _is_control(label: str, completion: Completion) -> bool:
    """Recognises a control token, unless every label of this server looks like one."""
    if not label or "\ufffd" in label:
        return True
    return bool(CONTROL_TOKEN.fullmatch(label)) and not all(CONTROL_TOKEN.fullmatch(s.token) for s in completion.steps)


def clashing_labels(one: Completion, other: Completion) -> tuple[str, str] | None:
    """Finds two labels that the servers gave to the same text, in styles that cannot be matched."""
    if not (one.steps and other.steps and same_prompt(one, other)):
        return None
    pair = comparable(one, other)
    if pair is None:
        return one.steps[0].token, other.steps[0].token
    for position, (ours, theirs) in enumerate(zip(pair[0].steps, pair[1].steps, strict=False)):
        if ours.token == theirs.token:
            continue
        shorter, longer = sorted((ours.token, theirs.token), key=len)
        if longer.startswith(shorter) or _is_control(ours.token, one) or _is_control(theirs.token, other):
            return None
        agreed_text = "".join(step.token for step in pair[0].steps[:position])
        letters_left = len(letters(shared_text(one, other))) - len(letters(agreed_text))
        letters_needed = max(min(len(letters(shorter)), len(letters(longer))), 1)
        same_text_here = letters_left > letters_needed or (letters_left > 0 and one.generated == other.generated)
        return (one.steps[position].token, other.steps[position].token) if same_text_here else None
    return None
