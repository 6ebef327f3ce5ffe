"""All that determines a tracer. Its weights follow from this, so only this is stored and passed around."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

from harness.models.layers import AttentionLayer, DeltaNetLayer, Mamba2Layer, MlaLayer

VERSION = 1  # Of the recipe that turns a spec into weights.
SPEC_FILE = "tracer.json"

TracerLayer = AttentionLayer | MlaLayer | Mamba2Layer | DeltaNetLayer
LAYER_KINDS = {kind.__name__: kind for kind in (AttentionLayer, MlaLayer, Mamba2Layer, DeltaNetLayer)}


@dataclass(frozen=True)
class TracerSpec:
    """`model` is the one that it mirrors, and `shrunk` says in what it differs from that."""

    layers: tuple[TracerLayer, ...]
    dtype: str = "bfloat16"
    kv_cache_dtype: str = "auto"
    state_dtype: str = "auto"
    max_tokens: int = 8192
    model: str = ""
    shrunk: tuple[str, ...] = ()
    version: int = VERSION
    not_mirrored: tuple[str, ...] = ()

    @property
    def tag(self) -> str:
        """Starts the name of every token, so that a server's answers show which weights it serves."""
        weights = repr((self.version, self.layers, self.dtype))
        return hashlib.sha256(weights.encode()).hexdigest()[:4]

    @property
    def window(self) -> int | None:
        windows = [layer.window for layer in self.layers if isinstance(layer, AttentionLayer) and layer.window]
        return min(windows, default=None)

    def to_json(self) -> str:
        layers = [{"kind": type(layer).__name__, **asdict(layer)} for layer in self.layers]
        return json.dumps(asdict(self) | {"layers": layers}, indent=1)


def spec_from_json(text: str) -> TracerSpec:
    values: dict[str, Any] = json.loads(text)
    layers = []
    for layer in values["layers"]:
        kind = LAYER_KINDS[layer.pop("kind")]
        layers.append(kind(**layer))
    values.update(layers=tuple(layers), shrunk=tuple(values["shrunk"]))
    values["not_mirrored"] = tuple(values.get("not_mirrored", ()))
    return TracerSpec(**values)
