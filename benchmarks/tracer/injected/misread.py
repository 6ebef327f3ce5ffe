"""A fault whose place is drawn: a run of each sequence's tokens that attention reads wrongly."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.tracer.injected.base import Fault, Step, positions, rows_of
from harness.kv.attention import Span

# Names a file, since engines share vLLM's imports only while their variables are the same.
PLACE_FILE = "BENCH_TRACER_PLACE"
KINDS = ("lost", "foreign", "zeroed", "read twice")


@dataclass(frozen=True)
class Place:
    """None stands for all layers or all KV heads. Contexts shorter than `from_context` are read rightly."""

    kind: str
    first_token: int
    tokens: int
    layer: int | None = None
    kv_head: int | None = None
    from_context: int = 0


class Misread(Fault):
    """A foreign page is a copy of the first one that the engine filled."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = place or Place(**json.loads(Path(os.environ[PLACE_FILE]).read_text()))
        self.foreign_page: torch.Tensor | None = None

    def after_read(self, step: Step) -> None:
        if self.place.layer not in (None, step.layer):
            return
        for span in step.spans:
            if self.foreign_page is None and span.kv_tokens >= step.block_tokens:
                self.foreign_page = step.cache[span.pages[0]].float().clone()
            if span.kv_tokens > self.place.first_token and span.kv_tokens >= self.place.from_context:
                self._misread(step, span)

    def _misread(self, step: Step, span: Span) -> None:
        place = self.place
        kv_heads = slice(None) if place.kv_head is None else slice(place.kv_head, place.kv_head + 1)
        tokens = slice(place.first_token, place.first_token + place.tokens)
        kv = step.gather(span)
        page = kv[kv_heads, tokens]
        if place.kind == "foreign":
            if self.foreign_page is None:
                return
            page.copy_(self.foreign_page[kv_heads, : page.shape[1]])
        elif place.kind == "zeroed":
            page.zero_()
        self.fire()
        scores = step.scores(span, kv, step.visible(span))
        log_weight = {"lost": -math.inf, "read twice": math.log(2)}.get(place.kind, 0)
        scores.unflatten(0, (len(kv), -1))[kv_heads, ..., tokens] += log_weight

        spared = positions(span) + 1 < place.from_context
        right_rows = step.output[rows_of(span)][spared]
        step.mix(span, kv, scores.softmax(-1).nan_to_num())
        step.output[rows_of(span)][spared] = right_rows
