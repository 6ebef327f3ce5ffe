"""Turns Python keywords into Hydra overrides, which are then read like those of the command line."""

import os
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Real
from typing import Any

from harness.config.keys import dotted
from harness.config.override_line import MAX_CELLS, literal_text
from harness.util.errors import UsageError

# These keys take a list as their one value. A list of lists sweeps them.
LIST_KEYS = ("engine.args", "devices", "timing.concurrency", "parts")
NEEDS_NO_QUOTES = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z][\w.-]*", re.IGNORECASE | re.ASCII)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _items(key: str, values: Iterable[Any]) -> list[Any]:
    items = list(islice(values, MAX_CELLS + 1))
    if len(items) > MAX_CELLS:
        raise UsageError(f"{key} has more values than the limit of {MAX_CELLS}")
    return items


def _value_text(key: str, value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Real):
        return str(value)
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        return text if NEEDS_NO_QUOTES.fullmatch(text) else literal_text(text)
    if _is_list(value):
        return "[" + ",".join(_value_text(key, item) for item in _items(key, value)) + "]"
    if isinstance(value, Mapping) and key.lower() == "parts":
        return "{" + ",".join(f"{name}:{_value_text(name, inner)}" for name, inner in dotted(value)) + "}"
    raise UsageError(f"{key}: expected text, a path, a number or a list of those, not this {type(value).__name__}")


def _axis_values(key: str, value: Any) -> list[Any]:
    if not _is_list(value):
        return [value]
    items = _items(key, value)
    if key.lower().endswith(LIST_KEYS) and not any(map(_is_list, items)):
        return [items]
    if not items:
        raise UsageError(f"{key}: an empty list leaves no cell to run")
    return items


def override_lines(keys: Mapping[str, Any]) -> list[str]:
    """Writes an override for each key. A list sweeps its key, a dict sets nested keys, and text stays as it is."""
    lines = []
    for key, value in dotted(keys):
        if not re.fullmatch(r"[\w./-]+", key):
            raise UsageError("a key holds only letters, digits and _ . - /")
        texts = [_value_text(key, each) for each in _axis_values(key, value)]
        lines.append(f"{key}={','.join(texts)}")
    return lines
