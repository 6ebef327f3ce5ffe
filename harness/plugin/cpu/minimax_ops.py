"""Stand-ins for the compiled ops of MiniMax-M3: FlashInfer's norms, and the fused writer of its two caches."""

from typing import Any

import torch

HEAD_SIZE = 128
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def gemma_rmsnorm(values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.rms_norm(values.float(), weight.shape, 1 + weight.float(), epsilon).to(values.dtype)


def gemma_fused_add_rmsnorm(values: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float) -> None:
    total = values.float() + residual
    residual.copy_(total)
    values.copy_(gemma_rmsnorm(total, weight, epsilon))


def _norm_and_rotate(heads: torch.Tensor, weight: torch.Tensor, epsilon: float, rotations: torch.Tensor) -> None:
    """Changes [tokens, heads, size] in place. Each token's rotations are its cosines, and then its sines."""
    cosines, sines = rotations.float()[:, None].chunk(2, dim=-1)
    pairs = cosines.shape[-1]
    first, second, still = gemma_rmsnorm(heads.float(), weight, epsilon).tensor_split([pairs, 2 * pairs], dim=-1)
    heads.copy_(torch.cat((first * cosines - second * sines, second * cosines + first * sines, still), dim=-1))


def _write(rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, block_tokens: int) -> None:
    """The cache has blocks first and tokens second. Negative slots belong to a batch's padding."""
    (tokens,) = torch.where(slots >= 0)
    cache[slots[tokens] // block_tokens, slots[tokens] % block_tokens] = rows[tokens].to(cache.dtype)


def fused_minimax_m3_qknorm_rope_kv_insert(
    projected: torch.Tensor,
    query_weight: torch.Tensor,
    key_weight: torch.Tensor,
    rotations: torch.Tensor,
    positions: torch.Tensor,
    heads: int,
    kv_heads: int,
    rope_size: int,
    epsilon: float,
    index_query_weight: torch.Tensor,
    index_key_weight: torch.Tensor,
    index_heads: int,
    slots: torch.Tensor,
    index_slots: torch.Tensor,
    cache: torch.Tensor | None,
    index_cache: torch.Tensor,
    block_tokens: int,
    queries_out: torch.Tensor | None,
    index_queries_out: torch.Tensor,
    kv_cache_dtype: str,
    *_: Any,
) -> None:
    """A token has its queries, keys and values, and in a sparse layer then its index queries and one index key.

    The cache is [blocks, KV heads, tokens, key and value], and the index cache [blocks, tokens, key].
    """
    counts = [heads, kv_heads, kv_heads, index_heads, min(index_heads, 1)]
    queries, keys, values, index_queries, index_keys = projected.unflatten(1, (-1, HEAD_SIZE)).split(counts, dim=1)
    rotations = rotations[positions]
    _norm_and_rotate(queries, query_weight, epsilon, rotations)
    _norm_and_rotate(keys, key_weight, epsilon, rotations)
    if queries_out is not None:
        queries_out.copy_(queries.flatten(1))
    if cache is not None:
        rows = torch.cat((keys, values), dim=-1)
        if fp8 := FP8_DTYPES.get(kv_cache_dtype):
            rows, cache = rows.to(fp8).view(torch.uint8), cache.view(torch.uint8)
        _write(rows, cache.transpose(1, 2), slots, block_tokens)
    if index_heads:
        _norm_and_rotate(index_queries, index_query_weight, epsilon, rotations)
        _norm_and_rotate(index_keys, index_key_weight, epsilon, rotations)
        index_queries_out.copy_(index_queries.flatten(1))
        _write(index_keys[:, 0], index_cache, index_slots, block_tokens)
