"""One override in Hydra's grammar, which here also takes paths as people type them."""

import json
import os
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from harness.config.keys import ARGS, CELL_KEYS, LAUNCHER_KEYS, checked, is_cell_key, is_text, spelled, without_overlay
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, unknown

MAX_CELLS = 2000
MAX_OVERRIDE_CHARS = 16_000
MAX_OVERRIDE_DEPTH = 10
QUOTING = "A value with = , ( or { needs inner quotes: \"engine.args='--flag a=b,c'\""
LIST_KEYS = ("devices", ARGS)
SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|str|int|float|bool)\(")
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""


def escaped(value: Any) -> Any:
    """Text, or lists and mappings of it, in which OmegaConf finds no interpolation."""
    if isinstance(value, Mapping):
        return {key: escaped(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(key: str, value: object) -> str:
    """An override that sets `key` to exactly this text."""
    return f"{key}={_quoted(escaped(str(value)))}"


def _word(text: str) -> str:
    plain = re.fullmatch(r"[A-Za-z/][\w/.-]*", text, re.ASCII) and text.lower() not in ("true", "false", "inf", "nan")
    return text if plain else _quoted(text)


def _as_text(key: str, text: str) -> str:
    """Hydra refuses `/données`, splits `/a,b` and reads `1.10` as 1.1. Its own notations are left alone."""
    if "/" in text and os.access(os.path.expanduser(text), os.F_OK):  # noqa: PTH111
        return _word(escaped(text))
    if re.search(r"""^\s*['"\[{]|,\s*['"]|\\[ ,=:()\[\]{}]""", text) or SWEEP_FUNCTION.match(text):
        return text
    pieces = re.split(r",(?![^{]*\})", text) if is_cell_key(key) else [text]
    return ",".join(_word(piece.strip()) for piece in pieces) if any(map(str.strip, pieces)) else text


def _split_commas(text: str) -> list[str]:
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


def _as_item(text: str) -> str:
    is_escaped = "\\" in text and "{" not in text
    return text if not text or text[0] in "'\"" or is_escaped else _quoted(text)


def _as_args(text: str) -> str:
    """Hydra refuses bare JSON, and in a list it would turn `true` into `True` and `1.10` into 1.1."""
    values = []
    for value in _split_commas(text):
        if value.startswith("[") and value.endswith("]"):
            value = f"[{','.join(map(_as_item, _split_commas(value[1:-1])))}]"
        elif value.startswith("-") and re.search(r"""(?<!\\)[{\['"]""", value):
            value = _quoted(value)
        elif re.fullmatch(r"""(['"])-.*\{.*\1""", value) and not re.fullmatch(QUOTED, value):
            value = _quoted(value[1:-1])  # The same quotes around the whole and within it.
        values.append(value)
    return ",".join(values)


def args_line(key: str, value: Any) -> str:
    """The override that gives this list or string. Its interpolations stay alive."""
    if isinstance(value, list):
        words = [json.dumps(item) if isinstance(item, dict | list) else str(item) for item in value]
        return f"{key}=[{','.join(map(_quoted, words))}]"
    return f"{key}={'null' if value is None else _quoted(str(value))}"


def _depth(line: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[\[\](){}]", line):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest


def parse_override(line: str) -> Override:
    """`input_line` of the result is the override as Hydra has to be given it."""
    head, equals, text = line.partition("=")
    name = head.strip().lstrip("+~")
    if len(line) > MAX_OVERRIDE_CHARS or _depth(line) > MAX_OVERRIDE_DEPTH:
        limits = f"{MAX_OVERRIDE_CHARS:,} characters or {MAX_OVERRIDE_DEPTH} levels of brackets"
        raise UsageError(f"{name[:40]}: over an override's limit of {limits}")
    # A launcher's settings are not stored, so they may name a secret. The command line is, so it may not hold one.
    passed_on = name.lower().startswith(LAUNCHER_KEYS)
    refuse_secrets(name, "an override")
    refuse_secrets({name: re.sub(r"\$\{oc\.env:\w+\}", "", text).strip("'\"") if passed_on else text})
    unreadable = UsageError(f"cannot read the override {line!r}; the form is key=value or key=a,b. {QUOTING}")
    if not (equals or head.startswith("~")) or re.search("[\0\ud800-\udfff]", line):
        raise unreadable
    key = spelled(name)
    if is_text(key):
        text = _as_text(key, text)
    elif without_overlay(key) == ARGS:
        text = _as_args(text)
    line = head.strip().removesuffix(name) + key + equals + text
    try:
        override = OverridesParser.create().parse_overrides([line])[0]
    except (HydraException, ValueError) as error:
        raise unreadable from error
    if not override.is_sweep_override():
        refuse_secrets({} if passed_on else {key: override.value()})
    elif not (is_cell_key(key) and override.is_discrete_sweep()) or isinstance(override.value(), Glob):
        raise UsageError(f"{line}: only lists and ranges of these keys can be swept: {', '.join(CELL_KEYS)}. {QUOTING}")
    return override


def single_overrides(line: str) -> list[Override]:
    """`engine.env={A: 1, B: 2}` as one override for each key, so that a later mapping adds to it."""
    override = parse_override(line)
    key = override.key_or_group
    is_mapping = not override.is_delete() and isinstance(override.value(), dict) and override.value()
    if not is_mapping or key.startswith(LAUNCHER_KEYS) or key == "cluster":
        return [override]
    overrides = []
    for entry in _split_commas(str(override.input_line).partition("=")[2].strip()[1:-1]):
        name, _, value = entry.partition(":")
        overrides += single_overrides(f"{key}.{name.strip()}={value.strip()}")
    return overrides


def parse_axis(key: object, value: object, where: str) -> Override:
    """An entry of a preset's axes. A YAML list gives one value each, unless the key itself takes a list."""
    if isinstance(value, list) and str(key).lower() not in LIST_KEYS:
        value = ",".join(_word(str("null" if each is None else each)) for each in value)
    is_args_list = isinstance(value, list) and str(key).lower() == ARGS
    axis = parse_override(args_line(ARGS, value) if is_args_list else f"{key}={value}")
    if not is_cell_key(axis.key_or_group):
        raise unknown(f"key under {where}", axis.key_or_group, CELL_KEYS)
    return axis


def axis_lines(override: Override) -> list[str]:
    """An override for each value of an axis."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    key, sweep = override.key_or_group, override.value()
    too_many = UsageError(f"{key} has more values than the limit of {MAX_CELLS} cells")
    if isinstance(sweep, RangeSweep):  # Hydra would build all of a shuffled one.
        span = abs((sweep.stop or 0) - (sweep.start or 0))
        if not sweep.step or not span <= MAX_CELLS * abs(sweep.step):
            raise too_many
    lines = [f"{key}={text}" for text in islice(override.sweep_string_iterator(), MAX_CELLS + 1)]
    if len(lines) > MAX_CELLS:
        raise too_many
    return lines


def value_of(line: str) -> Any:
    override = parse_override(line)
    if "${" not in line:
        checked(override.key_or_group, override.value())
    return override.value()
