"""Formats numbers for people, and makes foreign text safe to show."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

TAIL_LINES = 40
MISSING = "\N{EN DASH}"
GLYPHS = {
    "regression": "✖",
    "error": "!",
    "inconclusive": "?",
    "expected": "◇",
    "unsupported": "∅",
    "pass": "✓",
    "baseline": "◆",
}

# Control characters, what XML or UTF-8 cannot hold, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_c_string(text: str) -> bool:
    """Says whether it can be a path or a command's argument: it holds no NUL and no lone surrogate."""
    return not re.search("[\0\ud800-\udfff]", text)


def clip(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[: chars - 1] + "…"


def clip_start(text: str, chars: int) -> str:
    return text if len(text) <= chars else "…" + text[len(text) - chars + 1 :]


def visible(token: str) -> str:
    """Shows a token that is all white space with a sign for each character."""
    return token if token.strip() else token.translate({ord(" "): "␣", ord("\t"): "→", ord("\n"): "↵"})


def one_line(text: str, chars: int = 2000) -> str:
    return clip(printable(" ".join(text.split())), chars)


def last_lines(text: str) -> str:
    return "\n".join(line[:400] for line in text.splitlines()[-TAIL_LINES:])


def log_end(log: str, chars: int) -> str:
    return clip_start(_COLOUR_CODE.sub("", log).replace("\r\n", "\n").rstrip(), chars)


def shell(words: Iterable[str]) -> str:
    """Joins words for a shell. One that cannot be shown as it is gets `$'...'` escapes."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.1%}"


def points(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.1f}"


def change(drop: float | None) -> str:
    """Shows a drop in score as a signed change in points."""
    if drop is None:
        return MISSING
    return f"{-100 * drop:+.1f}" if round(100 * drop, 1) else "0.0"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return MISSING
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 2**shift:
            return f"{number(size_bytes / 2**shift)} {unit}"
    return f"{size_bytes:.0f} B"
