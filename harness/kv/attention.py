"""Two attention kernels over paged views, in plain torch.

A cache is [kernel blocks, KV heads, tokens, key and value]; queries are [tokens, heads, head size].
Both kernels compute in float32 and never let a slot outside a sequence reach its output.
A sink is one more score of each head, whose value is zero.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

TILE_TOKENS = 1024  # Over all sequences of a batch.
MASKED = -1e30  # Finite, so that a tile with nothing to attend to gets weight 0 and not NaN.


@dataclass(frozen=True)
class Span:
    """One sequence of a batch: its queries, and the pages that hold its `kv_tokens` keys."""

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


def _visible(span: Span, key_positions: torch.Tensor, window: int | None) -> torch.Tensor:
    positions = torch.arange(span.kv_tokens - span.query_tokens, span.kv_tokens, device=key_positions.device)
    return _in_sight(positions[:, None] - key_positions, window)


def _in_sight(age: torch.Tensor, window: int | None) -> torch.Tensor:
    return (age >= 0) & (age < window) if window else age >= 0


def _attend_with_sinks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor | None,
    scale: float,
    sinks: torch.Tensor,
) -> torch.Tensor:
    """torch's attention has none. Each head gets one more key and value of zero, with its sink as their bias."""
    tokens, heads, _ = query.shape
    bias = query.new_zeros(heads, tokens, key.shape[2] + 1)
    if visible is not None:
        bias[..., :-1].masked_fill_(~visible, -math.inf)
    bias[..., -1] = sinks[:, None]
    key = pad(key, (0, 0, 0, 1))
    value = pad(value, (0, 0, 0, 1))
    by_head = query.transpose(0, 1)[None]
    return scaled_dot_product_attention(by_head, key, value, bias[None], scale=scale, enable_gqa=True)[0].transpose(
        0, 1
    )


class GatherPlan:
    """`sdpa`: copy each sequence's pages together and call torch's attention. Any block size, any strides."""

    def __init__(self, spans: Sequence[Span], block_tokens: int, window: int | None) -> None:
        self.reads = []
        for span in spans:
            first = _first_visible(span, window)
            skipped = first // block_tokens
            keys = slice(first - skipped * block_tokens, span.kv_tokens - skipped * block_tokens)
            mask = None
            if span.query_tokens > 1:
                mask = _visible(span, torch.arange(first, span.kv_tokens, device=span.pages.device), window)
            queries = slice(span.query_start, span.query_start + span.query_tokens)
            self.reads.append((queries, span.pages[skipped:], keys, mask))

    def attend(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        scale: float,
        output: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        _, heads, size = query.shape
        query = query.float()
        by_token = cache.transpose(1, 2)
        for queries, pages, keys, mask in self.reads:
            kv = by_token.index_select(0, pages).flatten(0, 1)[keys].transpose(0, 1)[None].float()
            key, value = kv[..., :size], kv[..., size:]
            if sinks is not None:
                output[queries] = _attend_with_sinks(query[queries], key, value, mask, scale, sinks)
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
    bias: torch.Tensor | None  # [sequences, queries, keys]
    unused_slots: torch.Tensor | None


class PageListPlan:
    """`paged`: walk page lists tile by tile with an online softmax, reading shared pages once.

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
    ) -> None:
        kv_heads = cache.shape[1]
        size = query.shape[-1]
        for rows, sequences, tiles in self.batches:
            # [KV head, sequence, head of its group, query, size]
            grouped = query[rows].float().view(sequences, -1, kv_heads, query.shape[1] // kv_heads, size)
            grouped = (grouped * scale).permute(2, 0, 3, 1, 4).contiguous()
            total, log_mass = _attend_tile(grouped, cache, tiles[0])
            for tile in tiles[1:]:
                part, part_log_mass = _attend_tile(grouped, cache, tile)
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
    tiles = [_Tile(table[:1, :shared], None, None)] if shared else []
    tile_pages = max(1, TILE_TOKENS // (block_tokens * len(batch)))
    # Each query's position, counted from its sequence's first listed page: [sequences, queries, 1].
    ends = torch.tensor([span.kv_tokens - skip * block_tokens for span, skip in zip(batch, skips, strict=True)])
    positions = (ends[:, None, None] + torch.arange(-batch[0].query_tokens, 0)[:, None]).to(table.device)
    for start in range(shared, table.shape[1], tile_pages):
        pages = table[:, start : start + tile_pages]
        offsets = torch.arange(pages.shape[1] * block_tokens, device=pages.device) + start * block_tokens
        visible = _in_sight(positions - offsets, window)
        unused = (~visible.any(1)).flatten().nonzero()[:, 0]
        tiles.append(_Tile(pages, torch.where(visible, 0.0, MASKED).float(), unused))
    return tiles


def _read(cache: torch.Tensor, pages: torch.Tensor) -> torch.Tensor:
    """These pages as [KV heads, tokens, key and value], addressed by the block stride alone."""
    blocks, kv_heads, tokens, width = cache.shape
    run, stride = tokens * width, cache.stride(0)
    # Every head's run starts at a multiple of `unit`. torch gathers along a first axis without copying the rest.
    unit = math.gcd(run, stride)
    runs = cache.as_strided((((blocks - 1) * stride + (kv_heads - 1) * run) // unit + 1, run), (unit, 1))
    starts = pages * (stride // unit) + torch.arange(kv_heads, device=pages.device)[:, None] * (run // unit)
    return runs.index_select(0, starts.flatten()).view(kv_heads, -1, width).float()


def _attend_tile(grouped: torch.Tensor, cache: torch.Tensor, tile: _Tile) -> tuple[torch.Tensor, torch.Tensor]:
    kv_heads, size, width = grouped.shape[0], grouped.shape[-1], cache.shape[-1]
    kv = _read(cache, tile.pages.flatten())
    if tile.unused_slots is not None:
        kv.index_fill_(1, tile.unused_slots, 0)
    kv = kv.view(kv_heads * len(tile.pages), -1, width)
    scores = torch.bmm(grouped.view(len(kv), -1, size), kv[..., :size].mT)
    if tile.bias is not None:
        scores.view(*grouped.shape[:-1], -1).add_(tile.bias[:, None])
    peak = scores.amax(-1, keepdim=True)
    # The clamp keeps exp() off its slow path for underflow; e^-60 is nothing in float32.
    weights = scores.sub_(peak).clamp_(min=-60).exp_()
    mass = weights.sum(-1, keepdim=True)
    part = torch.bmm(weights, kv[..., size:]) / mass
    return part.view(grouped.shape), (peak + mass.log()).view(*grouped.shape[:-1], 1)
