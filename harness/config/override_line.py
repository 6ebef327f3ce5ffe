"""Reads one override in Hydra's grammar, after putting paths, text and JSON into the quotes that it needs."""

import json
import os
import re
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from harness.config.keys import ARGS, LAUNCHER_KEYS, is_cell_key, is_text, spelled, without_overlay
from harness.core.serve_command import refuse_typography
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError
from harness.util.text import is_c_string

MAX_CELLS = 2000
MAX_OVERRIDE_CHARS = 16_000
MAX_OVERRIDE_DEPTH = 10
QUOTING = "A value with = , ( or { needs inner quotes: \"engine.args='--flag a=b,c'\""
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A sweep function, a leading quote or bracket, a quote after a comma, or a backslash escape.
HYDRA_NOTATION = re.compile(
    r"^(choice|range|interval|glob|sort|shuffle|tag|str|int|float|bool)\("
    r"""|^\s*['"\[{]|,\s*['"]|\\[ ,=:()\[\]{}]"""
)


def _escaped(text: str) -> str:
    """Escapes `${`, so that OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quoted(text: str) -> str:
    """Puts text into Hydra's quotes, unless Hydra reads it as text anyway. `null` stays null."""
    is_word = re.fullmatch(r"[A-Za-z/][\w/.-]*", text, re.ASCII)
    if is_word and text.lower() not in ("true", "false", "inf", "nan"):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def literal_text(value: object) -> str:
    return QuotedString(_escaped(str(value)), Quote.single).with_quotes()


def literal(key: str, value: object) -> str:
    """Returns the override that sets `key` to exactly this text."""
    return f"{key}={literal_text(value)}"


def _split_commas(text: str) -> list[str]:
    """Splits at the commas that stand outside quotes and brackets."""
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
        if depth > MAX_OVERRIDE_DEPTH:
            raise UsageError(f"an override is over the limit of {MAX_OVERRIDE_DEPTH} levels of brackets")
    return [*pieces, text[start:].strip()]


def _quote_text(text: str, can_be_swept: bool) -> str:
    """Keeps Hydra from refusing `/données`, splitting the path `/a,b` and reading `1.10` as 1.1."""
    if "/" in text and os.access(os.path.expanduser(text), os.F_OK):  # noqa: PTH111
        return quoted(_escaped(text))
    if HYDRA_NOTATION.search(text) or not text.strip(", "):
        return text
    values = re.split(r",(?![^{]*\})", text) if can_be_swept else [text]  # `${a,b}` is one value.
    return ",".join(quoted(value.strip()) for value in values)


def _quote_word(text: str) -> str:
    is_escaped = "\\" in text and "{" not in text
    if not text or text[0] in "'\"" or is_escaped:
        return text
    return quoted(text)


def _quote_args(value: str) -> str:
    """Keeps Hydra from refusing bare JSON in `engine.args`, and from changing the words of a list."""
    if value.startswith("[") and value.endswith("]"):
        return f"[{','.join(map(_quote_word, _split_commas(value[1:-1])))}]"
    if value.startswith("-") and re.search(r"""(?<!\\)[{\['"]""", value):
        return quoted(value)
    if re.fullmatch(r"""(['"])-.*\{.*\1""", value) and not re.fullmatch(QUOTED, value):
        return quoted(value[1:-1])  # The same quotes stand around the whole and within it.
    return value


def parse_override(line: str) -> Override:
    """Parses an override. `input_line` of the result is the override as Hydra has to be given it."""
    head, equals, text = line.partition("=")
    refuse_typography(head + equals + text[:1], "an override")
    if head.startswith("-"):
        raise UsageError(f"unrecognized arguments: {head}")
    typed_key = head.strip().lstrip("+~")
    sign = head.strip().removesuffix(typed_key)
    if len(line) > MAX_OVERRIDE_CHARS:
        raise UsageError(f"{typed_key[:40]}: over an override's limit of {MAX_OVERRIDE_CHARS:,} characters")
    values = _split_commas(text)

    # A launcher's settings are not stored, so they may name a secret. The command line may not hold one.
    for_launcher = typed_key.lower().startswith(LAUNCHER_KEYS)
    stored_text = re.sub(r"\$\{oc\.env:\w+\}", "", text).strip("'\"") if for_launcher else text
    refuse_secrets(typed_key, "an override")
    refuse_secrets({typed_key: stored_text})

    unreadable = UsageError(f"cannot read the override {line!r}; the form is key=value or key=a,b. {QUOTING}")
    if not (equals or sign == "~") or not is_c_string(line):
        raise unreadable
    key = spelled(typed_key)
    if is_text(key):
        text = _quote_text(text, can_be_swept=is_cell_key(key))
    elif without_overlay(key) == ARGS:
        refuse_typography(text, key)
        text = ",".join(map(_quote_args, values))
    line = sign + key + equals + text
    try:
        (override,) = OverridesParser.create().parse_overrides([line])
    except (HydraException, ValueError, RecursionError) as error:
        raise unreadable from error

    if override.is_sweep_override():
        if not is_cell_key(key) or not override.is_discrete_sweep() or isinstance(override.value(), Glob):
            raise UsageError(f"{line}: only lists and ranges under a key of a cell can be swept. {QUOTING}")
    elif not for_launcher:
        refuse_secrets({key: override.value()})
    return override


def single_overrides(line: str) -> list[Override]:
    """Splits `engine.env={A: 1, B: 2}` into an override for each key, so that a later mapping adds to it."""
    override = parse_override(line)
    key = override.key_or_group
    is_mapping = not override.is_delete() and isinstance(override.value(), dict) and override.value()
    if not is_mapping or key.startswith(LAUNCHER_KEYS) or key == "cluster":
        return [override]
    # Hydra's own parse of the mapping has turned `1.10` into 1.1, so its text is read again.
    in_braces = str(override.input_line).partition("=")[2].strip()
    overrides = []
    for entry in _split_commas(in_braces[1:-1]):
        name, _, value = entry.partition(":")
        overrides += single_overrides(f"{key}.{name.strip()}={value.strip()}")
    return overrides


def parse_axis(key: object, value: object, where: str) -> Override:
    """Parses an entry of a preset's axes. A list gives one value each, unless the key itself takes a list."""
    if isinstance(value, list):
        words = [item if isinstance(item, str) else json.dumps(item) for item in value]
        value = ",".join(map(quoted, words))
        if without_overlay(str(key).lower()) in ("devices", ARGS):
            value = f"[{value}]"
    axis = parse_override(f"{key}={value}")
    if not is_cell_key(axis.key_or_group):
        raise UsageError(f"{axis.key_or_group} is no key of a cell, so it cannot stand under {where}")
    return axis


def axis_values(override: Override) -> dict[str, Any]:
    """Returns each value of an axis, under the override that gives that value alone."""
    if not override.is_sweep_override():
        return {str(override.input_line): override.value()}
    key = override.key_or_group
    sweep = override.value()
    too_many = UsageError(f"{key} has more values than the limit of {MAX_CELLS} cells")
    if isinstance(sweep, RangeSweep):  # Hydra would build all of a shuffled one.
        span = abs((sweep.stop or 0) - (sweep.start or 0))
        if not sweep.step or not span <= MAX_CELLS * abs(sweep.step):
            raise too_many
    lines = [f"{key}={text}" for text in islice(override.sweep_string_iterator(), MAX_CELLS + 1)]
    if len(lines) > MAX_CELLS:
        raise too_many
    return {line: parse_override(line).value() for line in lines}
