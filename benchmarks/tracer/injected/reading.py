"""Reported mistakes in what a kernel reads, masks or adds up."""

import math
from dataclasses import replace

import torch

from benchmarks.tracer.injected.base import MODELS, WINDOW, Fault, Step, context_tokens, positions


class MergeInBaseTwo(Fault):
    """A chunk's attention to its context and to itself are merged by log-sum-exps of base 2, taken as natural."""

    report = "https://github.com/vllm-project/vllm/pull/52796"

    def after_read(self, step: Step) -> None:
        for span in step.chunks:
            if context := context_tokens(span):
                self.fire()
                kv = step.gather(span)
                old, new = step.scores(span, kv, step.visible(span)).split([context, span.query_tokens], -1)
                old_share = torch.sigmoid((old.logsumexp(-1, True) - new.logsumexp(-1, True)) / math.log(2))
                step.mix(span, kv, torch.cat([old.softmax(-1) * old_share, new.softmax(-1) * (1 - old_share)], -1))


class HalfPrecisionAccumulator(Fault):
    """A decode adds up its weighted values in bfloat16, token by token, so a long context's small terms vanish."""

    report = "https://github.com/Xilinx/mlir-air/pull/1606"

    def after_read(self, step: Step) -> None:
        heads, size = step.query.shape[1:]
        for span in step.decodes:
            self.fire()
            kv = step.gather(span)
            weights = step.scores(span, kv, step.visible(span)).softmax(-1)
            values = kv[..., size:].repeat_interleave(heads // len(kv), 0)
            total = torch.zeros(heads, size, dtype=torch.bfloat16)
            for term in (weights.mT * values).bfloat16().unbind(1):
                total += term
            step.output[span.query_start] = total


class HeadTileCrossesGroups(Fault):
    """A decode takes query heads 16 at a time with one KV head, so groups of 20 heads get their neighbour's keys."""

    report = "https://github.com/FlashML-org/FreeToken/pull/177"
    overrides = (f"model={MODELS / 'gqa-20'}",)
    TILE_HEADS = 16

    def after_read(self, step: Step) -> None:
        heads = step.query.shape[1]
        group_heads = heads // step.cache.shape[1]
        if group_heads <= self.TILE_HEADS or group_heads % self.TILE_HEADS == 0:
            return
        kv_heads = torch.arange(heads) // self.TILE_HEADS // math.ceil(group_heads / self.TILE_HEADS)
        for span in step.decodes:
            self.fire()
            step.attend(span, step.gather(span)[kv_heads])


class GraphKeepsSplitCount(Fault):
    """Batched decodes replay a graph chosen by width alone, with as many 1,024-token splits as it first needed."""

    report = "https://github.com/paiml/aprender/pull/2030"
    SPLIT_TOKENS = 1024

    def __init__(self) -> None:
        self.reach_by_width: dict[int, int] = {}

    def after_read(self, step: Step) -> None:
        if step.chunks or len(step.spans) == 1:
            return
        splits = math.ceil(max(span.kv_tokens for span in step.spans) / self.SPLIT_TOKENS)
        reach = self.reach_by_width.setdefault(len(step.spans), splits * self.SPLIT_TOKENS)
        for span in step.spans:
            if span.kv_tokens > reach:
                self.fire()
                step.attend(replace(span, kv_tokens=reach))


class DecodeWindowOneShort(Fault):
    """The decode kernel alone counts the current token into `window_left`, and sees one key too few."""

    report = "https://github.com/lightseekorg/tokenspeed/pull/578"
    overrides = WINDOW

    def after_read(self, step: Step) -> None:
        for span in step.decodes:
            if step.window and span.kv_tokens >= step.window:
                self.fire()
                replace(step, window=step.window - 1).attend(span)


class ChunkOverrunsRing(Fault):
    """A window's ring holds two windows. A chunk longer than one overwrites keys that its first queries need."""

    report = "https://github.com/pytorch/executorch/pull/20346"
    overrides = WINDOW

    def after_read(self, step: Step) -> None:
        for span in step.chunks:
            if step.window and span.query_tokens > step.window + 1 and span.kv_tokens > 2 * step.window:
                self.fire()
                in_ring = torch.arange(span.kv_tokens) >= span.kv_tokens - 2 * step.window
                step.attend(span, visible=step.visible(span) & in_ring)


class LaterChunkSeesAhead(Fault):
    """After 64 cached tokens, a chunk's rows see the later tokens of their 64-key tile. Its last row stays right."""

    report = "https://github.com/tenstorrent/tt-metal/issues/48899"
    TILE_TOKENS = 64

    def after_read(self, step: Step) -> None:
        for span in step.chunks:
            if context_tokens(span) >= self.TILE_TOKENS:
                self.fire()
                key_tiles = torch.arange(span.kv_tokens) // self.TILE_TOKENS
                step.attend(span, visible=key_tiles <= positions(span)[:, None] // self.TILE_TOKENS)


class MaskEndsAt512(Fault):
    """A decode's mask is ignored past 512 keys. Here that shows only the unused slots of the last page."""

    report = "https://github.com/vllm-project/vllm-ascend/issues/15503"

    def after_read(self, step: Step) -> None:
        for span in step.decodes:
            if span.kv_tokens > 512 and span.kv_tokens % step.block_tokens:
                self.fire()
                step.attend(replace(span, kv_tokens=len(span.pages) * step.block_tokens))


class CascadeSumsTransposed(Fault):
    """In cascade attention the prefix's log-sum-exps come back with sequences and heads transposed.

    vLLM cascades when 8 or more sequences all share 256 tokens. The bug needs a batch of decodes alone.
    """

    report = "https://github.com/vllm-project/flash-attention/pull/87"

    def after_read(self, step: Step) -> None:
        if step.chunks or len(step.spans) < 8:
            return
        full_pages = min(context_tokens(span) for span in step.spans) // step.block_tokens
        table = torch.stack([span.pages[:full_pages] for span in step.spans])
        shared = int((table == table[0]).all(0).cumprod(0).sum()) * step.block_tokens
        if shared < 256:
            return
        self.fire()
        kvs = [step.gather(span) for span in step.spans]
        scores = [step.scores(span, kv, step.visible(span)) for span, kv in zip(step.spans, kvs, strict=True)]
        prefix_sums = torch.stack([each[:, 0, :shared].logsumexp(-1) for each in scores])
        shifts = prefix_sums.T.reshape(prefix_sums.shape) - prefix_sums
        for span, kv, each, shift in zip(step.spans, kvs, scores, shifts, strict=True):
            each[..., :shared] += shift[:, None, None]
            step.mix(span, kv, each.softmax(-1))


class HitReadBeforeItIsWritten(Fault):
    """A prefix hit on blocks that another request fills in the same step reads what they held before."""

    report = "https://github.com/vllm-project/vllm/pull/38715"

    def after_read(self, step: Step) -> None:
        for span in step.spans:
            slots = (span.pages[:, None] * step.block_tokens + torch.arange(step.block_tokens)).flatten()
            context_slots = slots[: context_tokens(span)]
            if torch.isin(context_slots, step.slots).any():
                self.fire()
                tokens, rows = (context_slots[:, None] == step.slots).nonzero().T
                kv = step.gather(span)
                kv[:, tokens] = step.replaced[rows].transpose(0, 1).float()
                step.attend(span, kv)
