"""Describes a tracer. Its weights follow from this description, so only that is stored and passed around."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from harness.kinds.base import Layer, ModelLayers, added
from harness.kinds.registry import LAYER_CLASSES
from harness.kinds.rope import frozen

VERSION = 1  # Of the recipe that turns a spec into weights.
SPEC_FILE = "tracer.json"
GGUF_FILE = "tracer.gguf"


@dataclass(frozen=True)
class TracerSpec(ModelLayers):
    """`model` is the one that it mirrors, and `shrunk` says in what it is smaller."""

    model: str = ""
    shrunk: tuple[str, ...] = ()
    version: int = VERSION
    tp: int = added(1)  # The vocabulary and the MLP are padded so that they divide among this many workers.
    draft: str | None = added(None)  # The method of speculation for which it has a draft model.
    float16_sums: bool = added(False)  # Its server is allowed to add up attention's values in float16.

    @property
    def tag(self) -> str:
        """Starts the name of every token, so that a server's answers show which weights it serves."""
        weights = repr((self.version, self.layers, self.dtype))
        for index, layer in enumerate(self.layers):
            for name, value in _added_fields(layer).items():
                weights += repr((index, name, value))
        if self.scaled:
            weights += self.kv_cache_dtype
        if self.extreme_scores:
            weights += "extreme scores"
        return hashlib.sha256(weights.encode()).hexdigest()[:4]

    @property
    def window(self) -> int | None:
        """Returns the smallest window."""
        windows = [getattr(layer, "window", None) for layer in self.layers]
        return min(filter(None, windows), default=None)

    def to_json(self) -> str:
        layers = [{"kind": type(layer).__name__, **asdict(layer)} for layer in self.layers]
        return json.dumps(asdict(self) | {"layers": layers}, indent=1)


def _added_fields(layer: Layer) -> dict[str, Any]:
    """Returns the fields that `repr` leaves out, where they are not at their default."""
    values = {}
    for field in fields(layer):
        if not field.repr and getattr(layer, field.name) != field.default:
            values[field.name] = getattr(layer, field.name)
    return values


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: frozen(value) for name, value in values.items()}


def spec_from_json(text: str) -> TracerSpec:
    values = json.loads(text)
    layers = []
    for layer in values["layers"]:
        layer_class = LAYER_CLASSES[layer.pop("kind")]
        layers.append(layer_class(**_with_tuples(layer)))
    return TracerSpec(**_with_tuples(values | {"layers": layers}))
