"""The keys that switch vLLM's features, and `flags.NAME` for any other of its flags."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from harness.core.cell import AUTO, OFF, ON, Speculation
from harness.engine.build import Build
from harness.engine.vllm_names import connector_names, flag_names, speculation_methods
from harness.util.errors import UsageError, choose, unknown_key

SWITCH = (AUTO, ON, OFF)
GRAPH_MODES = ("piecewise", "full", "full_decode_only", "full_and_piecewise")
FEATURE_CHOICES = {
    "runner": (AUTO, "v1", "v2"),
    "prefix_caching": SWITCH,
    "cuda_graphs": (*SWITCH, *GRAPH_MODES),
    "async_scheduling": SWITCH,
    "cascade_attention": SWITCH,
    "lora": SWITCH,
}
OTHER_SPELLINGS = dict.fromkeys(("true", "yes"), ON) | dict.fromkeys(("false", "no", "none"), OFF)
MAX_DRAFT_TOKENS = 128  # vLLM's limit.


def on_or_off(value: object) -> str:
    """`True` is `on`, and `none` is `off`. Any other text keeps its case."""
    text = str(value).strip()
    word = OTHER_SPELLINGS.get(text.lower(), text.lower())
    return word if word in SWITCH else text


def speculation(value: str, build: Build) -> str:
    if value in (AUTO, OFF):
        return value
    asked = Speculation.parse(value)
    if asked is None or not 1 <= asked.tokens <= MAX_DRAFT_TOKENS:
        raise UsageError(
            f"speculation={value}: expected METHOD[-TOKENS][:DRAFT_MODEL] with 1 to {MAX_DRAFT_TOKENS} tokens, "
            "such as ngram or mtp-2"
        )
    methods = speculation_methods(build) or [asked.method]
    return choose("method of speculation", asked.method, methods) + value.removeprefix(asked.method)


def kv_connector(value: str, build: Build) -> str:
    is_class_path = re.fullmatch(r"\w+(\.\w+)+", value)
    if value in (AUTO, OFF) or is_class_path:
        return value
    return choose("kv_connector", value, connector_names(build) or [value])


def _dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def flags(values: Mapping[str, Any], build: Build) -> tuple[tuple[str, str], ...]:
    """In the order of their names. One that is `auto` is left out, as it is from the command."""
    known = flag_names(build)
    given = []
    for name, value in _dotted(values):
        flag = name.partition(".")[0]
        if known and flag not in known:
            raise unknown_key(flag, known, "flag of vLLM")
        if value == "":
            raise UsageError(f"flags.{name} has no value; a switch takes on or off")
        text = json.dumps(value) if isinstance(value, list) else str(value)
        if text.lower() != "none":  # Several flags take that word.
            text = on_or_off(text)
        if value is not None and text != AUTO:
            given.append((name, text))
    return tuple(sorted(given))
