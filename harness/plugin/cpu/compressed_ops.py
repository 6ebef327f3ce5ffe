"""Stand-ins for the compiled ops of DeepSeek-V4: its window's writer and gather, its hyper-connections and experts."""

from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

from harness.plugin.cpu.sparse_ops import EXPONENT_BIAS, FP8, ROPE_SIZE, ROW_SCALE_GROUP, read_rows, row_parts

SMALLEST_PEAK = 1e-4


def _normed(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    return functional.rms_norm(values.float(), values.shape[-1:], eps=epsilon)


def _rotated(heads: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
    """Turns the pairs of neighbours at the end of [tokens, heads, size]."""
    heads = heads.to(torch.float32, copy=True)
    pairs = torch.view_as_complex(heads[..., -ROPE_SIZE:].unflatten(-1, (-1, 2)))
    pairs *= torch.complex(*cos_sin.chunk(2, dim=-1))[:, None]
    return heads.bfloat16()


def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
    queries: torch.Tensor,
    rows: torch.Tensor,
    pages: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    padded_heads: int,
    epsilon: float,
    block_tokens: int,
) -> torch.Tensor:
    """Writes the rows to the window's cache, and returns the queries. Negative slots belong to a batch's padding."""
    rows = _rotated(rows[:, None], cos_sin[positions])[: len(slots), 0][slots >= 0]
    slots = slots[slots >= 0]
    groups = rows[:, :-ROPE_SIZE].float().unflatten(-1, (-1, ROW_SCALE_GROUP))
    exponents = (groups.abs().amax(dim=-1).clamp(min=SMALLEST_PEAK) / torch.finfo(FP8).max).log2().ceil()
    quantised = (groups / exponents.exp2()[..., None]).to(FP8).flatten(1)
    values, scales = row_parts(pages, block_tokens)
    places = (slots // block_tokens, slots % block_tokens)
    values[places] = torch.cat((quantised.view(torch.uint8), rows[:, -ROPE_SIZE:].view(torch.uint8)), dim=1)
    scales[places] = functional.pad(exponents + EXPONENT_BIAS, (0, 1)).to(torch.uint8)

    queries = _rotated(_normed(queries, epsilon), cos_sin[positions])
    return functional.pad(queries, (0, 0, 0, padded_heads - queries.shape[1]))


def dequantize_and_gather_k_cache(
    out: torch.Tensor,
    cache: torch.Tensor,
    seq_lens: torch.Tensor,
    gather_lens: torch.Tensor | None,
    block_table: torch.Tensor,
    block_size: int,
    offset: int,
) -> None:
    """Copies the last rows of each sequence, or all of them, to its part of `out` from `offset` on."""
    counts = seq_lens if gather_lens is None else gather_lens
    for request, (length, count) in enumerate(zip(seq_lens.tolist(), counts.tolist(), strict=True)):
        positions = torch.arange(length - count, length)
        blocks = block_table[request, positions // block_size]
        out[request, offset : offset + count] = read_rows(cache, blocks, positions % block_size, block_size)


def mhc_pre_tilelang(streams: torch.Tensor, *mixing: Any, norm_weight: torch.Tensor, norm_eps: float, **_: Any) -> Any:
    """Returns the weights for the mixing after a layer, and the layer's normed input."""
    of_output, of_streams, mixed = mhc_pre_torch(streams, *mixing)
    return of_output, of_streams, (_normed(mixed, norm_eps) * norm_weight).bfloat16()


def mhc_pre_broadcast_tilelang(embedded: torch.Tensor, weights: torch.Tensor, *mixing: Any, **norm: Any) -> Any:
    streams = embedded[:, None].repeat(1, weights.shape[1] // embedded.shape[1], 1)
    return streams, *mhc_pre_tilelang(streams, weights, *mixing, **norm)


def mhc_post_tilelang(*output_streams_and_weights: torch.Tensor) -> torch.Tensor:
    return mhc_post_torch(*output_streams_and_weights)


def mhc_fused_post_pre_tilelang(*arguments: Any, **norm: Any) -> Any:
    streams = mhc_post_torch(*arguments[:4])
    return streams, *mhc_pre_tilelang(streams, *arguments[4:], **norm)


def hc_head_fused_kernel_tilelang(
    streams: torch.Tensor, weights: torch.Tensor, scale: torch.Tensor, base: torch.Tensor, epsilon: float, floor: float
) -> torch.Tensor:
    shares = torch.sigmoid(_normed(streams.flatten(1), epsilon) @ weights.T * scale + base) + floor
    return (shares[..., None] * streams).sum(dim=1).bfloat16()


def topk_hash_softplus_sqrt(
    weights: torch.Tensor,
    experts: torch.Tensor,
    unused: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    gain: float,
    bias: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """Chooses experts by their scores. A tracer has no layer that chooses by a hash of the token."""
    scores = functional.softplus(logits).sqrt()
    experts[:] = (scores + bias).topk(experts.shape[1]).indices
    weights[:] = scores.gather(1, experts.long())
    if renormalize:
        weights /= weights.sum(dim=1, keepdim=True)
    weights *= gain


def fused_experts(layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any) -> Any:
    output = torch.zeros(x.shape, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        gate, up = (x.float() @ layer.w13_weight[expert].float().T).chunk(2, dim=1)
        inner = functional.silu(gate.clamp(max=layer.swiglu_limit)) * up.clamp(-layer.swiglu_limit, layer.swiglu_limit)
        shares = (topk_weights * (topk_ids == expert)).sum(dim=1, keepdim=True)
        output += shares * (inner @ layer.w2_weight[expert].float().T)
    return output.to(x.dtype)


def mm(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    """torch has this form of the product only for CUDA."""
    return left.to(out_dtype) @ right.to(out_dtype)
