"""Stand-ins for the compiled ops of sparse MLA, from DeepGEMM, FlashMLA and vLLM. Each keeps CUDA's layout."""

from itertools import product
from typing import Any

import torch

FP8 = torch.float8_e4m3fn
SCALE_BYTES = 4
LATENT_SIZE = 512
SCALE_GROUPS = 4
ROPE_SIZE = 64
# DeepSeek-V4's rows have the rotary part within their 512 values, and a power of two as the scale of each 64 others.
ROW_SCALE_GROUP = 64
ROW_VALUE_BYTES = LATENT_SIZE + ROPE_SIZE
ROW_SCALE_BYTES = 8
EXPONENT_BIAS = 127
UNWRITTEN = 1e30  # DeepGEMM leaves the logits outside a row's range as they were. A top-k that reads these takes them.

Quantised = tuple[torch.Tensor, Any]


def _index_keys(cache: torch.Tensor, blocks: torch.Tensor, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the bytes of a sequence's keys and scales. A page holds all of its keys, and then all of its scales."""
    block_tokens = cache.shape[1]
    key_size = cache.shape[-1] - SCALE_BYTES
    pages = cache[blocks[: -(-tokens // block_tokens)]].flatten(1)
    keys, scales = pages.split([block_tokens * key_size, block_tokens * SCALE_BYTES], dim=1)
    return keys.reshape(-1, key_size)[:tokens], scales.reshape(-1, SCALE_BYTES)[:tokens]


def cp_gather_indexer_k_quant_cache(
    cache: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor, block_table: torch.Tensor, starts: torch.Tensor
) -> None:
    for blocks, start, end in zip(block_table, starts.tolist(), starts[1:].tolist(), strict=False):
        keys.view(torch.uint8)[start:end], scales[start:end] = _index_keys(cache, blocks, end - start)


def _index_scores(queries: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor) -> Any:
    """Takes queries of [rows, heads, size], and returns [rows, keys]."""
    by_head = torch.relu(queries.float() @ keys.float().T)
    return (by_head * weights[..., None]).sum(dim=1) * scales


def fp8_fp4_mqa_logits(
    queries: Quantised,
    keys: Quantised,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    longest_row: int = 0,
    **_: Any,
) -> torch.Tensor:
    """With `longest_row`, which later vLLMs give, each row's logits are moved to its first columns."""
    logits = _index_scores(queries[0], weights, *keys)
    columns = torch.arange(logits.shape[1])
    if longest_row:
        columns = starts[:, None] + torch.arange(longest_row)
        logits = logits.gather(1, columns.clamp(max=logits.shape[1] - 1))
    return logits.masked_fill((columns < starts[:, None]) | (columns >= ends[:, None]), UNWRITTEN)


def fp8_fp4_paged_mqa_logits(
    queries: Quantised,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    schedule: torch.Tensor,
    max_model_len: int,
    **_: Any,
) -> torch.Tensor:
    """The queries are [requests, tokens of each, heads, size], and each has its own length."""
    per_request = queries[0].shape[1]
    rows = queries[0].flatten(0, 1)
    logits = torch.full((len(rows), max_model_len), UNWRITTEN, dtype=torch.float32)
    for row, length in enumerate(_row_lengths(lengths, per_request)):
        if length:
            keys, scales = _index_keys(cache, block_table[row // per_request], length)
            scales = scales.view(torch.float32).flatten()
            logits[row, :length] = _index_scores(rows[row, None], weights[row, None], keys.view(FP8), scales)
    return logits


def _row_lengths(lengths: torch.Tensor, per_request: int) -> list[int]:
    """If a request has only one length, it is that of its last query."""
    lengths = lengths.reshape(len(lengths), -1)
    if lengths.shape[1] < per_request:
        lengths = lengths - torch.arange(per_request).flip(0)
    return lengths.clamp(min=0).flatten().tolist()


def _write_top_k(logits: torch.Tensor, indices: torch.Tensor) -> None:
    best = logits.topk(min(len(logits), len(indices)), sorted=False).indices
    indices[: len(best)] = best
    indices[len(best) :] = -1


def top_k_per_row_prefill(
    logits: torch.Tensor, starts: torch.Tensor, ends: torch.Tensor, indices: torch.Tensor, *_: int
) -> None:
    """The indices count from each row's start."""
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        _write_top_k(logits[row, start:end], indices[row])


def top_k_per_row_decode(
    logits: torch.Tensor, per_request: int, lengths: torch.Tensor, indices: torch.Tensor, *_: int
) -> None:
    for row, length in enumerate(_row_lengths(lengths, per_request)):
        _write_top_k(logits[row, :length], indices[row])


def concat_mla_q(latent_part: torch.Tensor, rope_part: torch.Tensor, queries: torch.Tensor) -> None:
    """`queries` may have more heads, as padding."""
    queries[:, : latent_part.shape[1]] = torch.cat((latent_part, rope_part), dim=-1)


def _unpacked(rows: torch.Tensor) -> torch.Tensor:
    """Reads fp8_ds_mla, where a token has its latent in fp8, four float32 scales, and its rotary key in bfloat16."""
    latent, scales, rope_key = rows.tensor_split([LATENT_SIZE, LATENT_SIZE + SCALE_GROUPS * SCALE_BYTES], dim=-1)
    groups = latent.view(FP8).float().unflatten(-1, (SCALE_GROUPS, -1)) * scales.view(torch.float32)[..., None]
    return torch.cat((groups.flatten(-2).bfloat16(), rope_key.view(torch.bfloat16)), dim=-1)


def row_parts(cache: torch.Tensor, block_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns views of [blocks, tokens, bytes]. A page of DeepSeek-V4 holds all of its values, and then all scales."""
    values, scales = cache.flatten(1).split([block_tokens * ROW_VALUE_BYTES, block_tokens * ROW_SCALE_BYTES], dim=1)
    return values.unflatten(1, (block_tokens, -1)), scales.unflatten(1, (block_tokens, -1))


def read_rows(cache: torch.Tensor, blocks: torch.Tensor, offsets: torch.Tensor, block_tokens: int) -> torch.Tensor:
    values, scales = (part[blocks, offsets] for part in row_parts(cache, block_tokens))
    groups = values[:, : -2 * ROPE_SIZE].view(FP8).float().unflatten(1, (-1, ROW_SCALE_GROUP))
    groups *= (scales[:, :-1, None].float() - EXPONENT_BIAS).exp2()
    return torch.cat((groups.flatten(1).bfloat16(), values[:, -2 * ROPE_SIZE :].view(torch.bfloat16)), dim=1)


def cp_gather_and_upconvert_fp8_kv_cache(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    workspace_starts: torch.Tensor,
    batch_size: int,
    seq_starts: torch.Tensor | None = None,
) -> None:
    block_tokens = src_cache.shape[1]
    bounds = [*workspace_starts[:batch_size].tolist(), len(dst)]
    for row in range(batch_size):
        positions = torch.arange(bounds[row + 1] - bounds[row])
        if seq_starts is not None:
            positions += seq_starts[row]
        places = (block_table[row, positions // block_tokens], positions % block_tokens)
        dst[bounds[row] : bounds[row + 1]] = _unpacked(src_cache.view(torch.uint8)[places])


def _attend(query: torch.Tensor, rows: torch.Tensor, scale: float, sinks: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each head's output, and its log-sum-exp without the sink.

    As on a GPU, the weights are rounded to the queries' dtype.
    """
    rows = rows.float()
    scores = query.float() @ rows.T * scale
    log_sums = scores.logsumexp(dim=-1)
    output = scores.softmax(dim=-1).to(query.dtype).float() @ rows[:, :LATENT_SIZE]
    if sinks is not None and len(rows):
        output *= torch.sigmoid(log_sums - sinks)[:, None]
    return output, log_sums


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    attn_sink: Any = None,
    topk_length: Any = None,
    out: Any = None,
) -> tuple[torch.Tensor, None, torch.Tensor]:
    """`kv` is [slots, 1, size]. An index outside it is skipped."""
    output = q.new_empty((*q.shape[:2], LATENT_SIZE)) if out is None else out
    log_sums = torch.empty(q.shape[:2], dtype=torch.float32)
    for token, query in enumerate(q):
        slots = indices[token, 0, : None if topk_length is None else int(topk_length[token])]
        slots = slots[(slots >= 0) & (slots < len(kv))]
        output[token], log_sums[token] = _attend(query, kv[slots, 0], sm_scale, attn_sink)
    return output, None, log_sums


def _listed(cache: torch.Tensor, indices: torch.Tensor, lengths: Any, request: int, token: int) -> torch.Tensor:
    """Reads the rows that a query lists. An index is a block's id times its tokens, plus an offset."""
    block_tokens = cache.shape[1]
    slots = indices[request, token, : None if lengths is None else int(lengths[request])]
    slots = slots[(slots >= 0) & (slots < len(cache) * block_tokens)]
    if cache.shape[-1] == ROW_VALUE_BYTES + ROW_SCALE_BYTES:
        return read_rows(cache, slots // block_tokens, slots % block_tokens, block_tokens)
    return _unpacked(cache[slots // block_tokens, slots % block_tokens, 0])


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    topk_length: Any = None,
    attn_sink: Any = None,
    extra_k_cache: Any = None,
    extra_indices_in_kvcache: Any = None,
    extra_topk_length: Any = None,
    out: Any = None,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`q` is [requests, tokens of each, heads, size]. One softmax spans the listed rows of both caches."""
    output = q.new_empty((*q.shape[:3], LATENT_SIZE)) if out is None else out
    log_sums = torch.empty(q.shape[:3], dtype=torch.float32)
    for query in product(range(q.shape[0]), range(q.shape[1])):
        rows = _listed(k_cache, indices, topk_length, *query)
        if extra_k_cache is not None:
            rows = torch.cat((rows, _listed(extra_k_cache, extra_indices_in_kvcache, extra_topk_length, *query)))
        output[query], log_sums[query] = _attend(q[query], rows, softmax_scale, attn_sink)
    return output, log_sums.transpose(1, 2)


def get_mla_metadata() -> tuple[object, None]:
    """FlashMLA plans how to split its work among the GPU's units. Nothing is split here."""
    return object(), None
