"""One override in Hydra's grammar, which here also takes paths as people type them."""

import json
import re
from itertools import accumulate, islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from harness.config.keys import ARGS, LAUNCHER_KEYS, checked, is_cell_key, is_text, spelled, without_overlay
from harness.config.quoting import escaped, quote_args, quote_text, quoted, quoted_if_needed, split_commas
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError
from harness.util.text import is_c_string

MAX_CELLS = 2000
MAX_OVERRIDE_CHARS = 16_000
MAX_OVERRIDE_DEPTH = 10
QUOTING = "A value with = , ( or { needs inner quotes: \"engine.args='--flag a=b,c'\""
LIST_KEYS = ("devices", ARGS)


def literal(key: str, value: object) -> str:
    """An override that sets `key` to exactly this text."""
    return f"{key}={quoted(escaped(str(value)))}"


def args_line(key: str, value: Any) -> str:
    """The override that gives this list or string. Its interpolations stay alive."""
    if isinstance(value, list):
        words = [json.dumps(item) if isinstance(item, dict | list) else str(item) for item in value]
        return f"{key}=[{','.join(map(quoted, words))}]"
    return f"{key}={'null' if value is None else quoted(str(value))}"


def _depth(line: str) -> int:
    steps = [1 if bracket in "[({" else -1 for bracket in re.findall(r"[\[\](){}]", line)]
    return max(accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0))


def parse_override(line: str) -> Override:
    """`input_line` of the result is the override as Hydra has to be given it."""
    head, equals, text = line.partition("=")
    typed_key = head.strip().lstrip("+~")
    sign = head.strip().removesuffix(typed_key)
    if len(line) > MAX_OVERRIDE_CHARS or _depth(line) > MAX_OVERRIDE_DEPTH:
        limits = f"{MAX_OVERRIDE_CHARS:,} characters or {MAX_OVERRIDE_DEPTH} levels of brackets"
        raise UsageError(f"{typed_key[:40]}: over an override's limit of {limits}")

    # A launcher's settings are not stored, so they may name a secret. The command line is, so it may not hold one.
    for_launcher = typed_key.lower().startswith(LAUNCHER_KEYS)
    stored_text = re.sub(r"\$\{oc\.env:\w+\}", "", text).strip("'\"") if for_launcher else text
    refuse_secrets(typed_key, "an override")
    refuse_secrets({typed_key: stored_text})

    unreadable = UsageError(f"cannot read the override {line!r}; the form is key=value or key=a,b. {QUOTING}")
    if not (equals or head.startswith("~")) or not is_c_string(line):
        raise unreadable
    key = spelled(typed_key)
    if is_text(key):
        text = quote_text(text, can_be_swept=is_cell_key(key))
    elif without_overlay(key) == ARGS:
        text = quote_args(text)
    line = sign + key + equals + text
    try:
        (override,) = OverridesParser.create().parse_overrides([line])
    except (HydraException, ValueError) as error:
        raise unreadable from error

    if override.is_sweep_override():
        if not is_cell_key(key) or not override.is_discrete_sweep() or isinstance(override.value(), Glob):
            raise UsageError(f"{line}: only lists and ranges under a key of a cell can be swept. {QUOTING}")
    elif not for_launcher:
        refuse_secrets({key: override.value()})
    return override


def single_overrides(line: str) -> list[Override]:
    """`engine.env={A: 1, B: 2}` as one override for each key, so that a later mapping adds to it."""
    override = parse_override(line)
    key = override.key_or_group
    is_mapping = not override.is_delete() and isinstance(override.value(), dict) and override.value()
    if not is_mapping or key.startswith(LAUNCHER_KEYS) or key == "cluster":
        return [override]
    # Hydra's own parse of the mapping has already turned `1.10` into 1.1, so its text is read again.
    in_braces = str(override.input_line).partition("=")[2].strip()
    overrides = []
    for entry in split_commas(in_braces[1:-1]):
        name, _, value = entry.partition(":")
        overrides += single_overrides(f"{key}.{name.strip()}={value.strip()}")
    return overrides


def parse_axis(key: object, value: object, where: str) -> Override:
    """An entry of a preset's axes. A YAML list gives one value each, unless the key itself takes a list."""
    line = f"{key}={value}"
    if isinstance(value, list) and str(key).lower() == ARGS:
        line = args_line(ARGS, value)
    elif isinstance(value, list) and str(key).lower() not in LIST_KEYS:
        words = ["null" if item is None else str(item) for item in value]
        line = f"{key}={','.join(map(quoted_if_needed, words))}"
    axis = parse_override(line)
    if not is_cell_key(axis.key_or_group):
        raise UsageError(f"{axis.key_or_group} is no key of a cell, so it cannot stand under {where}")
    return axis


def axis_lines(override: Override) -> list[str]:
    """An override for each value of an axis."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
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
    return lines


def value_of(line: str) -> Any:
    """The value of one override, refused if it is bad on its own."""
    override = parse_override(line)
    if "${" not in line:
        checked(override.key_or_group, override.value())
    return override.value()
