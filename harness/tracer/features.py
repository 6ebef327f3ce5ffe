"""The features of an engine that bring conditions of their own. With none of them on, nothing here is drawn."""

from dataclasses import dataclass
from typing import Self

from harness.core.evidence import Geometry
from harness.tracer import conditions as c
from harness.tracer.model.adapter import adaptable_layers
from harness.tracer.model.oracle import Tracer

LOOKUP_TOKENS = 8  # For a method that does not say how long a match it needs.


@dataclass(frozen=True)
class Features:
    draft_tokens: int = 0
    lookup_tokens: int = LOOKUP_TOKENS
    adapters_in_a_batch: int = 0
    connector: bool = False
    cascade: bool = False

    @classmethod
    def of(cls, geometry: Geometry | None, tracer: Tracer) -> Self:
        """From what the engine really uses, whichever key or flag asked for it."""
        used = geometry or Geometry()
        return cls(
            draft_tokens=used.draft_tokens or 0,
            lookup_tokens=used.lookup_tokens or LOOKUP_TOKENS,
            adapters_in_a_batch=(used.max_loras or 0) if adaptable_layers(tracer) else 0,
            connector=used.kv_connector not in (None, "off"),
            cascade=bool(used.cascade_attention),
        )

    @property
    def conditions(self) -> list[str]:
        conditions: list[str] = []
        if self.draft_tokens:
            conditions += c.OF_SPECULATION
        if self.adapters_in_a_batch:
            conditions += c.OF_ADAPTERS
        if self.connector:
            conditions += c.OF_A_CONNECTOR
        return conditions
