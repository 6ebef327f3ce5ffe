"""What a fault sees of a step, and the plain attention from which it builds its wrong one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from harness.kv.attention import Span

FIRED = "The injected fault's trigger held"
MODELS = Path(__file__).parents[1] / "models"
WINDOW = ("window=128", "window_layers=alternate")

Patch = Callable[[Any, str, Any], None]


@dataclass(frozen=True)
class Step:
    """One layer's share of a batch. `replaced` is what the batch's slots held before it was written."""

    layer: int
    spans: list[Span]
    in_prompt: list[bool]
    query: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor
    replaced: torch.Tensor
    scale: float
    window: int | None
    output: torch.Tensor

    @property
    def block_tokens(self) -> int:
        return self.cache.shape[2]

    @property
    def decodes(self) -> list[Span]:
        return [span for span in self.spans if span.query_tokens == 1]

    @property
    def chunks(self) -> list[Span]:
        return [span for span in self.spans if span.query_tokens > 1]

    def store(self, rows: Any, contents: torch.Tensor | float) -> None:
        slots = self.slots[rows]
        self.cache[slots // self.block_tokens, :, slots % self.block_tokens] = contents

    def unwrite(self, rows: Any) -> None:
        self.store(rows, self.replaced[rows])

    def gather(self, span: Span) -> torch.Tensor:
        """A copy of the sequence's keys and values: [KV heads, tokens, key and value]."""
        return self.cache[span.pages].transpose(0, 1).flatten(1, 2)[:, : span.kv_tokens].float()

    def visible(self, span: Span) -> torch.Tensor:
        """[queries, keys]"""
        age = positions(span)[:, None] - torch.arange(span.kv_tokens)
        return (age >= 0) & (age < (self.window or span.kv_tokens))

    def scores(self, span: Span, kv: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        """[heads, queries, keys]"""
        query = self.query[rows_of(span)].float().transpose(0, 1)
        heads, _, size = query.shape
        scores = query.reshape(len(kv), -1, size) @ kv[..., :size].mT * self.scale
        return scores.view(heads, span.query_tokens, -1).masked_fill(~visible, -torch.inf)

    def mix(self, span: Span, kv: torch.Tensor, weights: torch.Tensor) -> None:
        """Replaces the sequence's output with its values under these weights."""
        heads, size = self.query.shape[1:]
        mixed = weights.reshape(len(kv), -1, kv.shape[1]) @ kv[..., size:]
        self.output[rows_of(span)] = mixed.view(heads, -1, size).transpose(0, 1).to(self.output.dtype)

    def attend(self, span: Span, kv: torch.Tensor | None = None, visible: torch.Tensor | None = None) -> None:
        """Replaces the sequence's output with attention over other keys, or under another mask."""
        if kv is None:
            kv = self.gather(span)
        if visible is None:
            visible = self.visible(span)
        self.mix(span, kv, self.scores(span, kv, visible).softmax(-1).nan_to_num())


def rows_of(span: Span) -> slice:
    return slice(span.query_start, span.query_start + span.query_tokens)


def context_tokens(span: Span) -> int:
    return span.kv_tokens - span.query_tokens


def positions(span: Span) -> torch.Tensor:
    return torch.arange(context_tokens(span), span.kv_tokens)


class Fault:
    """One instance serves an engine. `overrides` is the configuration without which the reported bug cannot occur."""

    report: ClassVar[str] = ""
    overrides: ClassVar[tuple[str, ...]] = ()
    firings = 0

    def fire(self) -> None:
        """Tells the server's log, so that a miss can be told from a trigger that never held."""
        self.firings += 1
        if self.firings.bit_count() == 1:
            print(f"{FIRED} {self.firings} times", flush=True)

    def install(self, patch: Patch) -> None:
        """Changes vLLM's scheduler, which shares the worker's process."""

    def after_write(self, step: Step) -> None:
        pass

    def after_read(self, step: Step) -> None:
        pass
