"""Holds two attention kernels over paged views, in plain torch.

A cache is [kernel blocks, KV heads, tokens, key and value]; queries are [tokens, heads, head size].
Both kernels compute in float32 and never let a slot outside a sequence reach its output.
A sink is one more score of each head, whose value is zero.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

TILE_TOKENS = 1024  # Over all sequences of a batch.
MASKED = -1e30  # Finite, so that a tile with nothing to attend to gets weight 0 and not NaN.


@dataclass(frozen=True)
class Span:
    """Locates one sequence's queries in a batch, and the pages that hold its `kv_tokens` keys."""

    query_start: int
    query_tokens: int
    pages: torch.Tensor
    kv_tokens: int


def write(cache: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor) -> None:
    """Negative slots belong to a batch's padding and are skipped."""
    rows = torch.cat((key, value), dim=-1)[: len(slots)]
    if len(slots) and slots.min() < 0:
        rows, slots = rows[slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = rows.to(cache.dtype)


def _first_visible(span: Span, window: int | None) -> int:
    return max(0, span.kv_tokens - span.query_tokens + 1 - window) if window else 0


def _in_sight(age: torch.Tensor, window: int | None) -> torch.Tensor:
    return (age >= 0) & (age < window) if window else age >= 0


@dataclass(frozen=True)
class Scoring:
    """Describes a layer's soft cap and its ALiBi, whose bias grows with a key's age or with its square root."""

    soft_cap: float | None = None
    slopes: Sequence[float] | None = None
    sqrt: bool = False

    def apply(self, scores: torch.Tensor, age: torch.Tensor) -> torch.Tensor:
        """Takes [KV head, sequence, head of its group, query, key], and ages as [sequence, query, key]."""
        if self.soft_cap:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        if self.slopes is not None:
            distance = age.abs().sqrt() if self.sqrt else age
            scores = scores - scores.new_tensor(self.slopes).view(len(scores), 1, -1, 1, 1) * distance[:, None]
        return scores


def _attend_step_by_step(
    query: torch.Tensor,
    kv: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scoring: Scoring | None,
) -> torch.Tensor:
    """Computes what torch's attention cannot. The queries are scaled, and belong to the last tokens of `kv`."""
    tokens, heads, size = query.shape
    _, kv_heads, keys, _ = kv.shape
    by_kv_head = kv.transpose(0, 1)[:, :, None]
    scores = query.transpose(0, 1).reshape(kv_heads, 1, -1, tokens, size) @ by_kv_head[..., :size].mT
    if scoring:
        positions = torch.arange(keys, device=query.device)
        scores = scoring.apply(scores, positions[None, -tokens:, None] - positions)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    outputs = scores.softmax(-1) @ by_kv_head[..., size:]
    if sinks is not None:
        outputs *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.float().view(kv_heads, 1, -1, 1, 1))
    return outputs.reshape(heads, tokens, -1).transpose(0, 1)


class GatherPlan:
    """`sdpa` copies each sequence's pages together and calls torch's attention. It takes any strides."""

    def __init__(self, spans: Sequence[Span], block_tokens: int, window: int | None) -> None:
        self.reads = []
        for span in spans:
            first = _first_visible(span, window)
            skipped = first // block_tokens
            keys = slice(first - skipped * block_tokens, span.kv_tokens - skipped * block_tokens)
            mask = None
            if span.query_tokens > 1:
                positions = torch.arange(first, span.kv_tokens, device=span.pages.device)
                mask = _in_sight(positions[-span.query_tokens :, None] - positions, window)
            queries = slice(span.query_start, span.query_start + span.query_tokens)
            self.reads.append((queries, span.pages[skipped:], keys, mask))

    def attend(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        scale: float,
        output: torch.Tensor,
        sinks: torch.Tensor | None = None,
        scoring: Scoring | None = None,
    ) -> None:
        _, heads, size = query.shape
        query = query.float()
        by_token = cache.transpose(1, 2)
        for queries, pages, keys, mask in self.reads:
            kv = by_token.index_select(0, pages).flatten(0, 1)[keys].transpose(0, 1)[None].float()
            key, value = kv[..., :size], kv[..., size:]
            if sinks is not None or scoring:
                output[queries] = _attend_step_by_step(query[queries] * scale, kv, mask, sinks, scoring)
            elif mask is None:  # One token: the heads that share a KV head stand in for query positions.
                grouped = query[queries].view(1, cache.shape[1], -1, size)
                output[queries] = scaled_dot_product_attention(grouped, key, value, scale=scale).reshape(heads, -1)
            else:
                output[queries] = scaled_dot_product_attention(
                    query[queries].transpose(0, 1)[None], key, value, mask, scale=scale, enable_gqa=True
                )[0].transpose(0, 1)


@dataclass(frozen=True)
class _Tile:
    pages: torch.Tensor  # [sequences, pages]; one row if all sequences share them
    age: torch.Tensor  # [sequences, queries, keys]
    bias: torch.Tensor | None  # Shaped alike
    unused_slots: torch.Tensor | None


class PageListPlan:
    """`paged` walks page lists tile by tile with an online softmax, and reads shared pages once.

    Like a GPU kernel it takes only the block stride from the view, and assumes that a kernel block
    holds head after head. Its backend must declare a layout in which that is so.
    """

    def __init__(self, spans: Sequence[Span], block_tokens: int, window: int | None) -> None:
        decodes_by_length = defaultdict(list)  # A batch is padded to its longest sequence.
        for span in spans:
            if span.query_tokens == 1:
                visible_tokens = span.kv_tokens - _first_visible(span, window)
                decodes_by_length[(visible_tokens // 32).bit_length()].append(span)
        batches = [[span] for span in spans if span.query_tokens > 1] + list(decodes_by_length.values())
        self.batches = []
        for batch in batches:
            rows = [span.query_start + offset for span in batch for offset in range(span.query_tokens)]
            tiles = _tiles(batch, block_tokens, window)
            self.batches.append((torch.tensor(rows, device=batch[0].pages.device), len(batch), tiles))

    def attend(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        scale: float,
        output: torch.Tensor,
        sinks: torch.Tensor | None = None,
        scoring: Scoring | None = None,
    ) -> None:
        kv_heads = cache.shape[1]
        size = query.shape[-1]
        for rows, sequences, tiles in self.batches:
            # [KV head, sequence, head of its group, query, size]
            grouped = query[rows].float().view(sequences, -1, kv_heads, query.shape[1] // kv_heads, size)
            grouped = (grouped * scale).permute(2, 0, 3, 1, 4).contiguous()
            total, log_mass = _attend_tile(grouped, cache, tiles[0], scoring)
            for tile in tiles[1:]:
                part, part_log_mass = _attend_tile(grouped, cache, tile, scoring)
                total = torch.lerp(total, part, torch.sigmoid(part_log_mass - log_mass))
                log_mass = torch.logaddexp(log_mass, part_log_mass)
            if sinks is not None:
                total = total * torch.sigmoid(log_mass - sinks.float().view(kv_heads, 1, -1, 1, 1))
            output[rows] = total.permute(1, 3, 0, 2, 4).reshape(len(rows), -1, size).to(output.dtype)


def _tiles(batch: Sequence[Span], block_tokens: int, window: int | None) -> list[_Tile]:
    skips = [_first_visible(span, window) // block_tokens for span in batch]
    lists = [span.pages[skip:] for span, skip in zip(batch, skips, strict=True)]
    table = torch.nn.utils.rnn.pad_sequence(lists, batch_first=True)
    shared = 0
    if len(batch) > 1 and not window:
        full = min(len(pages) for pages in lists) - 1
        shared = int((table[:, :full] == table[:1, :full]).all(0).cumprod(0).sum())
    tile_pages = max(1, TILE_TOKENS // (block_tokens * len(batch)))
    # Each query's position, counted from its sequence's first listed page: [sequences, queries, 1].
    ends = torch.tensor([span.kv_tokens - skip * block_tokens for span, skip in zip(batch, skips, strict=True)])
    positions = (ends[:, None, None] + torch.arange(-batch[0].query_tokens, 0)[:, None]).to(table.device)
    tiles = []
    if shared:
        age = positions - torch.arange(shared * block_tokens, device=table.device)
        tiles.append(_Tile(table[:1, :shared], age, None, None))
    for start in range(shared, table.shape[1], tile_pages):
        pages = table[:, start : start + tile_pages]
        offsets = torch.arange(pages.shape[1] * block_tokens, device=pages.device) + start * block_tokens
        age = positions - offsets
        visible = _in_sight(age, window)
        unused = (~visible.any(1)).flatten().nonzero()[:, 0]
        tiles.append(_Tile(pages, age, torch.where(visible, 0.0, MASKED).float(), unused))
    return tiles


def _read(cache: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    """Returns these pages as [KV heads, tokens, key and value], addressed by the block stride alone."""
    blocks, kv_heads, tokens, width = cache.shape
    run, stride = tokens * width, cache.stride(0)
    # Every head's run starts at a multiple of `unit`. torch gathers along a first axis without copying the rest.
    unit = math.gcd(run, stride)
    runs = cache.as_strided((((blocks - 1) * stride + (kv_heads - 1) * run) // unit + 1, run), (unit, 1))
    starts = pages * (stride // unit) + torch.arange(kv_heads, device=pages.device)[:, None] * (run // unit)
    return runs.index_select(0, starts.flatten()).view(kv_heads, -1, width).float()


def _attend_tile(
    grouped: torch.Tensor, cache: torch.Tensor, tile: _Tile, scoring: Scoring | None
) -> tuple[torch.Tensor, torch.Tensor]:
    kv_heads, size, width = grouped.shape[0], grouped.shape[-1], cache.shape[-1]
    kv = _read(cache, tile.pages.flatten())
    if tile.unused_slots is not None:
        kv.index_fill_(1, tile.unused_slots, 0)
    kv = kv.view(kv_heads * len(tile.pages), -1, width)
    scores = torch.bmm(grouped.view(len(kv), -1, size), kv[..., :size].mT)
    if scoring:
        scores = scoring.apply(scores.view(*grouped.shape[:-1], -1), tile.age).view(scores.shape)
    if tile.bias is not None:
        scores.view(*grouped.shape[:-1], -1).add_(tile.bias[:, None])
    peak = scores.amax(-1, keepdim=True)
    # The clamp keeps exp() off its slow path for underflow; e^-60 is nothing in float32.
    weights = scores.sub_(peak).clamp_(min=-60).exp_()
    mass = weights.sum(-1, keepdim=True)
    part = torch.bmm(weights, kv[..., size:]) / mass
    return part.view(grouped.shape), (peak + mass.log()).view(*grouped.shape[:-1], 1)
