"""A large file of JSON objects, one at a time: a line each, or the items of one array."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from harness.util.errors import UsageError
from harness.util.files import MAX_LINE_CHARS, MAX_LINES, at_most, lower_keys, parse_json, parse_jsonl, read_lines

LINES_AT_ONCE = 32
BETWEEN_ITEMS = re.compile(r"\s*,?\s*")


def _array_items(text: str, lines: Iterator[tuple[int, str]]) -> Iterator[Any]:
    """`text` is what follows the opening bracket on its line. Raises ValueError."""
    decoder = json.JSONDecoder()
    position = 0
    while True:
        between = BETWEEN_ITEMS.match(text, position)
        start = between.end() if between else position
        if text.startswith("]", start):
            if text[start + 1 :] or next(lines, None):
                raise ValueError("more follows the end of the array")
            return
        try:
            _, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if error.pos < len(text):  # An item that is merely incomplete fails at the very end.
                raise ValueError(f"not JSON ({error.msg})") from error
            text = text[start:]
            more = [line for _, line in islice(lines, LINES_AT_ONCE + text.count("\n"))]
            if not more:
                raise ValueError("the array is cut off") from error
            if len(text) > MAX_LINE_CHARS:
                raise ValueError(f"longer than the limit of {MAX_LINE_CHARS:,} characters") from error
            text = "\n".join([text, *more])
            position = 0
        else:
            yield parse_json(text[start:position])


def _array_rows(path: Path, items: Iterator[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    number = 1
    try:
        for item in items:
            if not isinstance(item, dict):
                raise ValueError("expected a JSON object")
            if number > MAX_LINES:
                raise ValueError(f"more than the limit of {MAX_LINES:,} items")
            yield number, lower_keys(item)
            number += 1
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}, item {number}: {error}") from error


def stream_rows(path: Path) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """What the numbers count (`line` or `item`), and each number and object, with top-level keys in lower case."""
    lines = read_lines(path)
    first = list(islice(lines, 1))
    if first and first[0][1].startswith("["):
        return "item", _array_rows(path, _array_items(first[0][1][1:], lines))
    return "line", parse_jsonl(path, at_most(path, chain(first, lines), MAX_LINES))
