"""KV memory used and wasted by the requests that a cell answered."""

from dataclasses import dataclass

import numpy as np

from harness.core.evidence import Evidence


@dataclass(frozen=True)
class Memory:
    """Bytes in the blocks of the mean request, over all layers."""

    used_bytes: float
    tail_bytes: float
    padding_bytes: float

    @property
    def held_bytes(self) -> float:
        return self.used_bytes + self.tail_bytes + self.padding_bytes

    @property
    def wasted_share(self) -> float:
        return (self.tail_bytes + self.padding_bytes) / self.held_bytes


def request_memory(evidence: Evidence) -> Memory | None:
    completions = (sample.completion for sample in evidence.samples)
    tokens = np.array([c.prompt_tokens + c.output_tokens for c in completions if not c.error])
    if not evidence.geometry or not evidence.geometry.groups or not tokens.any():
        return None
    used_bytes = tail_bytes = padding_bytes = 0.0
    groups = evidence.geometry.groups
    # Every block is as large as the widest group's pages, whichever group holds it.
    block_bytes = max(group.layers * (group.padded_page_bytes or group.page_bytes or 0) for group in groups)
    for group in groups:
        if not group.page_bytes or not group.block_tokens:
            return None
        filled = np.ones(1) if group.kind == "MambaSpec" else tokens / group.block_tokens
        filled_pages = group.layers * float(filled.mean())
        held_pages = group.layers * float(np.ceil(filled).mean())
        used_bytes += filled_pages * group.page_bytes
        tail_bytes += (held_pages - filled_pages) * group.page_bytes
        padding_bytes += held_pages * (block_bytes / group.layers - group.page_bytes)
    return Memory(used_bytes, tail_bytes, padding_bytes)
