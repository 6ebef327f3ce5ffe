"""Describes a failure that is known, so that it is excused while any other failure of its cell is not."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from harness.core.trace import Trace

if TYPE_CHECKING:
    from harness.core.cell import Result

LayerKind = Literal["full", "windowed", "recurrent", "delta_net", "shared", "draft"]


def _layer_kinds(layer: dict[str, object]) -> set[LayerKind]:
    if layer.get("reads") is not None:
        return {"shared"}
    if "key_heads" in layer:
        return {"recurrent", "delta_net"}
    if "conv_size" in layer:
        return {"recurrent"}
    return {"windowed" if layer.get("window") else "full"}


@dataclass(frozen=True)
class Signature:
    """Says how a failure shows: as a crash with `log` in its log, or as wrong steps that fit the other fields."""

    log: str | None = None
    phase: Literal["prefill", "decode"] | None = None
    layers: LayerKind | None = None  # The kind of every wrong layer.
    first_context: int | None = None  # The shortest context that is wrong, in tokens.
    nan: bool | None = None
    conditions: tuple[str, ...] = ()  # These held at every wrong step.

    def fits(self, result: "Result") -> bool:
        trace = result.trace
        if trace and trace.stopped_early:  # Another failure may have been still to come.
            return False
        if trace and (trace.wrong_steps or trace.false_hits):
            return self._fits_wrong_steps(trace)
        if trace and trace.drafts and trace.drafts.wrong:
            return self.layers == "draft" and set(self.conditions) <= set(trace.drafts.conditions)
        if not (result.crashes and self.log):
            return False
        return self.log in result.log_tail or self.log in result.reason

    def _fits_layers(self, spec: str, wrong_layers: Sequence[int]) -> bool:
        is_of_kind = [self.layers in _layer_kinds(layer) for layer in json.loads(spec)["layers"]]
        if not wrong_layers:  # A stale state can be so large that it moves every layer's logits.
            return self.layers in ("recurrent", "delta_net") and any(is_of_kind)
        return all(is_of_kind[index] for index in wrong_layers)

    def _fits_wrong_steps(self, trace: Trace) -> bool:
        fault = trace.fault
        if fault is None or trace.false_hits or self == Signature(log=self.log):
            return False
        if self.layers and not self._fits_layers(trace.spec, fault.layers):
            return False
        return (
            self.phase in (None, fault.phase)
            and self.first_context in (None, fault.contexts[0])
            and self.nan in (None, fault.nan)
            and set(self.conditions) <= set(fault.conditions)
        )


@dataclass(frozen=True)
class KnownFailure:
    reason: str
    link: str
    signature: Signature | None = None

    def explains(self, result: "Result") -> bool:
        """Says whether this is what went wrong in one check of a cell. Without a signature, anything is."""
        return self.signature is None or self.signature.fits(result)
