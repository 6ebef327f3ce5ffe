"""The keys of a config, which come from schema.py, and the values that each of them takes."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from harness.config.features import FEATURE_CHOICES, on_or_off
from harness.config.schema import CellConfig, SweepConfig
from harness.core.cell import AUTO, FEATURES, FLAG_PREFIX, NONE, OFF
from harness.core.faults import FAULTS
from harness.kv.geometry import LAYOUTS, PADDINGS
from harness.util.errors import UsageError, choose, unknown_key

GROUPS = ("platform", "experiment", "accuracy", "timing", "launcher")
LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.")
CELL_OVERLAYS = ("baseline.", "floor.", "prefill.")
REQUEST_SECTIONS = ("accuracy.gen_kwargs", "accuracy.chat_template_args")  # Their keys are passed on to the server.
# The schema lists no keys under these.
OPEN_SECTIONS = ("baseline", "floor", "prefill", "engine.env", "flags", "hydra", "hydra.sweeper", *REQUEST_SECTIONS)
ENV = "engine.env."
ARGS = "engine.args"
DTYPES = (AUTO, "float32", "bfloat16", "float16")
MAX_COUNT = 2**24


def _types(schema: Any) -> Iterator[tuple[str, Any]]:
    """Each dotted key and its type."""
    for field in fields(schema):
        yield field.name, field.type
        if is_dataclass(field.type):
            yield from ((f"{field.name}.{key}", kind) for key, kind in _types(field.type))


TYPES = dict(_types(SweepConfig))
CELL_KEYS = tuple(dict(_types(CellConfig)))
ALL_KEYS = tuple(dict.fromkeys([*TYPES, *GROUPS]))

# Beyond its type, a value is one of CHOICES, or lies above 0 and up to TOPS. A whole number is a count, from 1.
CHOICES = {
    "device_kind": ("cpu", "gpu"),
    "dtype": DTYPES,
    "padding": PADDINGS,
    "layout": (AUTO, *LAYOUTS),
    "fault": (NONE, *FAULTS),
    "canary": (NONE, *FAULTS),
    "window_layers": ("all", "alternate"),
    **FEATURE_CHOICES,
    "require": ("any", "accuracy"),
}
TOPS = {
    "margin": 100,
    "false_alarm_rate": 0.5,
    "speed_margin": 1000,
    "tracer.effort": 1000,
    "start_timeout_s": 86_400,
    "request_timeout_s": 86_400,
}
MAY_BE_ZERO = ("accuracy.shots", "accuracy.seed", "accuracy.min_tokens", "probes.max_tour_tokens", "tracer.seed")


def is_cell_key(key: str) -> bool:
    key = key.removeprefix("prefill.")
    return key in CELL_KEYS or key.startswith((ENV, FLAG_PREFIX))


def without_overlay(key: str) -> str:
    """`baseline.tp` and `floor.tp` are `tp`."""
    return key.partition(".")[2] if key.startswith(CELL_OVERLAYS) else key


def is_text(key: str) -> bool:
    """Whether `007` or `true` under this key is text."""
    key = without_overlay(key)
    return TYPES.get(key) in (str, str | None) or key.startswith((ENV, FLAG_PREFIX))


def is_section(key: str) -> bool:
    key = without_overlay(key.lower())
    return key in OPEN_SECTIONS or is_dataclass(TYPES.get(key))


def _spelled_flag(section: str, name: str) -> str:
    """With dashes, as in `flags.max-num-seqs`. The keys of a flag's JSON stay as they are."""
    parts = re.fullmatch(r"(?:--)?([A-Za-z][\w-]*)((?:\.[A-Za-z_]\w*)*)", name, re.ASCII)
    if not parts:
        raise UsageError(f"{section}{name}: not the name of a flag")
    return section + parts[1].lower().replace("_", "-") + parts[2]


def spelled(key: str) -> str:
    """A known key in lower case. The name of a variable, and what is passed on to a launcher, keep their case."""
    if section := re.match(r"(baseline\.|floor\.|prefill\.)?flags\.", key, re.IGNORECASE):
        return _spelled_flag(section[0].lower(), key[section.end() :])
    section_name, _, name = key.rpartition(".")
    if section_name.lower() in REQUEST_SECTIONS and name.isidentifier():
        return f"{section_name.lower()}.{name}"
    prefix = re.match(r"((baseline\.|floor\.|prefill\.)?engine\.env|hydra\.launcher)\.", key, re.IGNORECASE)
    key = prefix[0].lower() + key[prefix.end() :] if prefix else key.lower()
    cell_key = without_overlay(key)
    if cell_key.startswith(ENV) and not re.fullmatch(r"[A-Za-z_][\w-]*", cell_key.removeprefix(ENV), re.ASCII):
        raise UsageError(f"{key}: not the name of an environment variable")
    if is_cell_key(cell_key) or key in ALL_KEYS or key.startswith(LAUNCHER_KEYS):
        return key
    if cell_key != key:
        raise unknown_key(cell_key, CELL_KEYS, f"key under {key.partition('.')[0]}")
    raise unknown_key(key, ALL_KEYS)


@cache
def _number_rule(key: str) -> tuple[TypeAdapter[Any], str]:
    """A validator, and what it expects in words."""
    if key in TOPS:
        return TypeAdapter(Annotated[float, Field(gt=0, le=TOPS[key])]), f"a number above 0, at most {TOPS[key]}"
    least = 0 if key in MAY_BE_ZERO else 1
    return TypeAdapter(Annotated[int, Field(ge=least, le=MAX_COUNT)]), f"a whole number from {least} to {MAX_COUNT}"


def _number(key: str, value: Any) -> Any:
    validator, expected = _number_rule(key)
    try:
        return validator.validate_json(str(value), strict=True)  # Takes "16", but not `true` or 16.0.
    except ValidationError as error:
        raise UsageError(f"{key}={value}: expected {expected}") from error


def checked(key: str, value: Any) -> Any:
    """The value in its valid spelling. One that depends on the engine or on other keys is returned as it is."""
    key = without_overlay(key)
    if value is None or (key == "block_size" and str(value).lower() == AUTO):
        return value
    if key in ("fault", "canary") and value == "":
        return NONE
    if key in FEATURES:
        value = OFF if (key, str(value).lower()) == ("cuda_graphs", "eager") else on_or_off(value)
    if key == "chunk_size" and value not in (AUTO, OFF):
        return str(_number(key, value))
    if key in CHOICES:
        return choose(key, str(value), CHOICES[key])
    if key in TOPS or key == "block_size" or TYPES.get(key) in (int, int | None):
        return _number(key, value)
    if TYPES.get(key) == list[int] and isinstance(value, list):
        return [_number(key, item) for item in value]
    return value
