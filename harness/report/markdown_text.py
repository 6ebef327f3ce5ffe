"""Escapes foreign text so that it stays text in GitHub's Markdown."""

import re
from collections.abc import Sequence

from harness.util.text import one_line, printable


def as_text(text: str, chars: int = 300) -> str:
    # An underscore inside a word, as in exact_match, is never emphasis.
    special = r"[\\`*\[\]<>|&~$#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    escaped = re.sub(special, r"\\\g<0>", one_line(text, chars))
    escaped = re.sub(r"^(\d*)([-+.)])(?=[- ]|$)", r"\1\\\2", escaped)
    # GitHub makes mentions, references and links out of these even when they are escaped.
    return re.sub(r"@|#|:(?=//)|www(?=\.)", "\\g<0>\N{ZERO WIDTH SPACE}", escaped)


def table_row(fields: Sequence[str], chars: int = 300) -> str:
    return f"| {' | '.join(as_text(field, chars) for field in fields)} |"


def grid(columns: Sequence[str], rows: Sequence[str]) -> str:
    """Joins rows that come from `table_row` into a table."""
    return "\n".join([table_row(columns), "|---" * len(columns) + "|", *rows])


def bullets(sentences: Sequence[str], chars: int = 500) -> str:
    return "\n".join(f"- {as_text(sentence, chars)}" for sentence in sentences if sentence)


def shell_block(commands: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", commands))])
    return f"{fence}sh\n{printable(commands)}\n{fence}"
