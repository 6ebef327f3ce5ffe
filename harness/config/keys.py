"""The keys of a config, in any letter case, and the values that can be judged on their own."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from harness.config.schema import CellConfig, SweepConfig
from harness.core.cell import AUTO, NONE
from harness.core.faults import FAULTS
from harness.kv.geometry import LAYOUTS, PADDINGS
from harness.util.errors import UsageError, choose, unknown

GROUPS = ("platform", "experiment", "accuracy", "timing", "launcher")
LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.")
CELL_OVERLAYS = ("baseline.", "floor.")
ENV = "engine.env."
ARGS = "engine.args"
DTYPES = (AUTO, "float32", "bfloat16", "float16")
MAX_COUNT = 2**24


def _types(schema: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(schema):
        yield field.name, field.type
        if is_dataclass(field.type):
            yield from ((f"{field.name}.{key}", kind) for key, kind in _types(field.type))


TYPES = dict(_types(SweepConfig))
CELL_KEYS, ALL_KEYS = tuple(dict(_types(CellConfig))), tuple(dict.fromkeys([*TYPES, *GROUPS]))
CHOICES = {
    "device_kind": ("cpu", "gpu"),
    "dtype": DTYPES,
    "padding": PADDINGS,
    "layout": (AUTO, *LAYOUTS),
    "fault": (NONE, *FAULTS),
    "canary": (NONE, *FAULTS),
    "window_layers": ("all", "alternate"),
    "require": ("any", "accuracy"),
}
TOPS = {"margin": 100, "false_alarm_rate": 0.5, "speed_margin": 1000}
TOPS |= {"start_timeout_s": 86_400, "request_timeout_s": 86_400}
MAY_BE_ZERO = ("accuracy.shots", "accuracy.seed", "accuracy.min_tokens", "probes.max_tour_tokens")


def is_cell_key(key: str) -> bool:
    return key in CELL_KEYS or key.startswith(ENV)


def without_overlay(key: str) -> str:
    return key.partition(".")[2] if key.startswith(CELL_OVERLAYS) else key


def is_text(key: str) -> bool:
    """Whether `007` or `true` under this key is text."""
    return TYPES.get(inner := without_overlay(key)) in (str, str | None) or inner.startswith(ENV)


def spelled(key: str) -> str:
    """A known key in lower case. The name of a variable, and what is passed on to a launcher, keep their case."""
    kept = re.match(r"(?:(?:baseline\.|floor\.)?engine\.env|hydra\.launcher)\.(.*)", key, re.IGNORECASE | re.DOTALL)
    key = key[: kept.start(1)].lower() + kept[1] if kept else key.lower()
    inner = without_overlay(key)
    if inner.startswith(ENV) and not re.fullmatch(r"[A-Za-z_][\w-]*", inner.removeprefix(ENV), re.ASCII):
        raise UsageError(f"{key}: not the name of an environment variable")
    if inner != key and not is_cell_key(inner):
        raise unknown(f"key under {key.partition('.')[0]}", inner, CELL_KEYS)
    if key not in ALL_KEYS and not is_cell_key(inner) and not key.startswith(LAUNCHER_KEYS):
        raise unknown("key", key, ALL_KEYS)
    return key


def _count(key: str, value: Any) -> int:
    least = 0 if key in MAY_BE_ZERO else 1
    number = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value.strip()) else value
    if not (type(number) is int and least <= number <= MAX_COUNT):
        raise UsageError(f"{key}={value}: expected a whole number from {least} to {MAX_COUNT}")
    return number


def is_judged_alone(key: str) -> bool:
    """Whether `checked` says all that there is to say of a cell's value under this key."""
    return key in CHOICES or key == "block_size" or TYPES.get(key) in (int, int | None)


def checked(key: str, value: Any) -> Any:
    """The value in its valid spelling. One that depends on the engine or on other keys is returned as it is."""
    key = without_overlay(key)
    if value is None:
        return value
    if key in CHOICES:
        return choose(key, str(value) or (NONE if key in ("fault", "canary") else ""), CHOICES[key])
    if key in TOPS and isinstance(value, int | float) and not 0 < value <= TOPS[key]:
        raise UsageError(f"{key}={value}: expected a number above 0, at most {TOPS[key]}")
    if TYPES.get(key) in (int, int | None) or (key == "block_size" and str(value).lower() != AUTO):
        return _count(key, value)
    if TYPES.get(key) == list[int] and isinstance(value, list):
        return [_count(key, each) for each in value]
    return value
