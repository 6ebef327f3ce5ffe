"""Spells the keys of schema.py, and checks the values that each of them takes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from harness.config.schema import CellConfig, SweepConfig
from harness.core.cell import AUTO, FEATURES, FLAG_PREFIX, NONE, OFF, ON
from harness.core.faults import FAULTS
from harness.core.settings import MAX_TRACER_LAYERS, MAX_TRACER_MINUTES
from harness.kv.geometry import LAYOUTS, PADDINGS
from harness.util.errors import UsageError, choose, unknown_key

GROUPS = ("platform", "experiment", "accuracy", "timing", "launcher")
LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.")
# The schema lists no keys under these.
OPEN_SECTIONS = ("baseline", "floor", "prefill", "engine.env", "flags")
REQUEST_SECTIONS = ("accuracy.gen_kwargs", "accuracy.chat_template_args")
ENV = "engine.env."
ARGS = "engine.args"
OVERLAY = re.compile(r"((baseline|floor)\.)?(prefill\.)?")


def _types(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in fields(schema):
        yield prefix + field.name, field.type
        if is_dataclass(field.type):
            yield from _types(field.type, f"{prefix}{field.name}.")


TYPES = dict(_types(SweepConfig))
CELL_KEYS = tuple(dict(_types(CellConfig)))
ALL_KEYS = tuple(dict.fromkeys([*TYPES, *GROUPS]))

SWITCH = (AUTO, ON, OFF)
GRAPH_MODES = ("piecewise", "full", "full_decode_only", "full_and_piecewise")
CHOICES = {
    "device_kind": ("cpu", "gpu"),
    "dtype": (AUTO, "float32", "bfloat16", "float16"),
    "padding": PADDINGS,
    "layout": (AUTO, *LAYOUTS),
    "fault": (NONE, *FAULTS),
    "canary": (NONE, *FAULTS),
    "window_layers": ("all", "alternate"),
    "runner": (AUTO, "v1", "v2"),
    "cuda_graphs": (*SWITCH, *GRAPH_MODES),
    "require": ("any", "accuracy"),
    **dict.fromkeys(("prefix_caching", "async_scheduling", "cascade_attention", "lora"), SWITCH),
}
SWITCH_SPELLINGS = {AUTO: AUTO, ON: ON, "true": ON, "yes": ON, OFF: OFF, "false": OFF, "no": OFF}

# A number lies above 0, and up to MAX_COUNT unless it is listed here.
MAX_COUNT = 2**24
LARGEST = {
    "margin": 100,
    "false_alarm_rate": 0.5,
    "speed_margin": 1000,
    "tracer.effort": 1000,
    "tracer.layers": MAX_TRACER_LAYERS,
    "tracer.minutes": MAX_TRACER_MINUTES,
    "start_timeout_s": 86_400,
    "request_timeout_s": 86_400,
}
MAY_BE_ZERO = (
    *("accuracy.shots", "accuracy.seed", "accuracy.min_tokens"),
    *("probes.max_tour_tokens", "tracer.seed", "tracer.minutes"),
)

# The flag or variable of vLLM that a key sets.
KEY_OF = {
    "--dtype": "dtype",
    "--kv-cache-dtype": "kv_cache_dtype",
    "--attention-backend": "backend",
    "--block-size": "block_size",
    "--tensor-parallel-size": "tp",
    "--pipeline-parallel-size": "pp",
    "--decode-context-parallel-size": "dcp",
    "--max-model-len": "engine.max_model_len",
    "--max-num-batched-tokens": "engine.chunk_tokens",
    "--enforce-eager": "cuda_graphs",
    "--enable-prefix-caching": "prefix_caching",
    "--async-scheduling": "async_scheduling",
    "--enable-lora": "lora",
    "--kv-transfer-config": "kv_connector",
    **dict.fromkeys(("--speculative-config", "--spec-method", "--spec-tokens", "--spec-model"), "speculation"),
    "CUDA_VISIBLE_DEVICES": "devices",
    "VLLM_KV_CACHE_LAYOUT": "layout",
    "VLLM_USE_V2_MODEL_RUNNER": "runner",
}


def without_overlay(key: str) -> str:
    """Returns `tp` for `baseline.tp`, `floor.tp` and `prefill.tp`."""
    return OVERLAY.sub("", key, count=1)


def is_cell_key(key: str) -> bool:
    key = key.removeprefix("prefill.")
    return key in CELL_KEYS or key.startswith((ENV, FLAG_PREFIX))


def is_text(key: str) -> bool:
    """Says whether `007` or `true` under this key is text."""
    key = without_overlay(key)
    return TYPES.get(key) in (str, str | None) or key.startswith((ENV, FLAG_PREFIX))


def is_section(key: str) -> bool:
    key = without_overlay(key.lower())
    return key in OPEN_SECTIONS + REQUEST_SECTIONS or is_dataclass(TYPES.get(key))


def dotted(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each innermost value of nested mappings, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def spelled(typed: str) -> str:
    """Returns a known key in lower case. A name that is passed on, such as a variable's, keeps its case."""
    key = typed.lower()
    cell_key = without_overlay(key)
    if cell_key.startswith(FLAG_PREFIX):
        start = key.index(FLAG_PREFIX) + len(FLAG_PREFIX)
        flag = re.fullmatch(r"(?:--)?([A-Za-z][\w-]*)((?:\.[A-Za-z_]\w*)*)", typed[start:], re.ASCII)
        if not flag:
            raise UsageError(f"{typed}: not the name of a flag")
        return key[:start] + flag[1].lower().replace("_", "-") + flag[2]
    for section in (ENV, *(f"{name}." for name in REQUEST_SECTIONS)):
        if cell_key.startswith(section):
            start = key.index(section) + len(section)
            if not re.fullmatch(r"[A-Za-z_][\w-]*", typed[start:], re.ASCII):
                raise UsageError(f"{typed}: a name under {section[:-1]} has only letters, digits and _")
            return key[:start] + typed[start:]
    if key.startswith(LAUNCHER_KEYS):
        start = len("hydra.launcher")
        return key[:start] + typed[start:]
    if cell_key in CELL_KEYS or key in ALL_KEYS:
        return key
    if cell_key != key:
        raise unknown_key(cell_key, CELL_KEYS, f"key under {key.partition('.')[0]}")
    raise unknown_key(key, ALL_KEYS)


def _number(key: str, value: Any, kind: type = int) -> Any:
    largest = LARGEST.get(key, MAX_COUNT)
    with suppress(ValueError):
        number = kind(str(value))
        if 0 < number <= largest or (number == 0 and key in MAY_BE_ZERO):
            return number
    expected = "a whole number" if kind is int else "a number"
    least = "from 0" if key in MAY_BE_ZERO else "above 0"
    raise UsageError(f"{key}={value}: expected {expected} {least}, at most {largest}")


def _text(key: str, text: str) -> str:
    word = text.strip().lower()
    if key in ("fault", "canary") and not word:
        return NONE
    if key in FEATURES and (word == NONE or (key, word) == ("cuda_graphs", "eager")):
        return OFF
    if key in FEATURES or key.startswith(FLAG_PREFIX):
        return SWITCH_SPELLINGS.get(word, text.strip())
    return text


def checked(key: str, value: Any) -> Any:
    """Returns the value in its valid type and spelling. What only an engine can judge is left as it is."""
    key = without_overlay(key)
    kind = str if key.startswith(ENV) else TYPES.get(key)
    if value is None and kind not in (str, int, float):
        return None
    if kind in (str, str | None) and isinstance(value, list | dict | None):
        raise UsageError(f"{key}: expected one value, not a list, a mapping or null")
    if is_text(key) and not isinstance(value, list | dict):
        value = _text(key, str(value))
    if key in CHOICES:
        return choose(key, value, CHOICES[key])
    if key == "chunk_size" and value not in (AUTO, OFF):
        return str(_number(key, value))
    if key == "block_size":
        return AUTO if str(value).lower() == AUTO else _number(key, value)
    if kind in (int, int | None):
        return _number(key, value)
    if kind in (float, float | None):
        return _number(key, value, float)
    if kind == list[int] and isinstance(value, list):
        return [_number(key, item) for item in value]
    return value
