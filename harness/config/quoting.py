"""Values as people type them, put into the quotes that Hydra's override grammar needs."""

import os
import re
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|str|int|float|bool)\(")
# A leading quote or bracket, a quote after a comma, or a backslash escape: the user writes Hydra's grammar already.
HYDRA_NOTATION = re.compile(r"""^\s*['"\[{]|,\s*['"]|\\[ ,=:()\[\]{}]""")
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""


def escaped(value: Any) -> Any:
    """Text, or lists and mappings of it, in which OmegaConf finds no interpolation."""
    if isinstance(value, Mapping):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quoted_if_needed(text: str) -> str:
    is_word = re.fullmatch(r"[A-Za-z/][\w/.-]*", text, re.ASCII)
    if is_word and text.lower() not in ("true", "false", "inf", "nan"):
        return text
    return quoted(text)


def quote_text(text: str, can_be_swept: bool) -> str:
    """Unquoted, Hydra refuses `/données`, splits the path `/a,b` and reads `1.10` as 1.1."""
    if "/" in text and os.access(os.path.expanduser(text), os.F_OK):  # noqa: PTH111
        return quoted_if_needed(escaped(text))
    if HYDRA_NOTATION.search(text) or SWEEP_FUNCTION.match(text):
        return text
    values = re.split(r",(?![^{]*\})", text) if can_be_swept else [text]  # Not at a comma inside `${...}`.
    values = [value.strip() for value in values]
    return ",".join(map(quoted_if_needed, values)) if any(values) else text


def split_commas(text: str) -> list[str]:
    """At the commas that stand outside quotes and brackets."""
    pieces = []
    start = depth = 0
    for match in re.finditer(rf"{QUOTED}|\\.|[\[\](){{}},]", text):
        if match[0] in ("[", "(", "{"):
            depth += 1
        elif match[0] in ("]", ")", "}"):
            depth -= 1
        elif match[0] == "," and not depth:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def _quote_item(text: str) -> str:
    is_escaped = "\\" in text and "{" not in text
    return text if not text or text[0] in "'\"" or is_escaped else quoted(text)


def quote_args(text: str) -> str:
    """For `engine.args`. Hydra refuses bare JSON, and in a list it turns `true` into `True` and `1.10` into 1.1."""
    values = []
    for value in split_commas(text):
        if value.startswith("[") and value.endswith("]"):
            value = f"[{','.join(map(_quote_item, split_commas(value[1:-1])))}]"
        elif value.startswith("-") and re.search(r"""(?<!\\)[{\['"]""", value):
            value = quoted(value)
        elif re.fullmatch(r"""(['"])-.*\{.*\1""", value) and not re.fullmatch(QUOTED, value):
            value = quoted(value[1:-1])  # The same quotes around the whole and within it.
        values.append(value)
    return ",".join(values)
