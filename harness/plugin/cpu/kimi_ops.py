"""Stand-ins for the compiled ops with which Kimi's MLA writes a cache of 16 bits. Its keys do not rotate."""

import torch


def _write_latents(
    latents: torch.Tensor, shared_keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, block_tokens: int
) -> None:
    """The cache is [blocks, tokens, latent and shared key]. Negative slots belong to a batch's padding."""
    rows = torch.cat((latents, shared_keys), dim=-1)[slots >= 0]
    slots = slots[slots >= 0]
    cache[slots // block_tokens, slots % block_tokens] = rows


def fused_kimi_k3_mla_kv_concat(own_keys: torch.Tensor, shared_keys: torch.Tensor, keys: torch.Tensor) -> None:
    """Fills `keys` with each head's own part, and then the part that all heads share."""
    own_size = own_keys.shape[-1]
    keys[..., :own_size] = own_keys
    keys[..., own_size:] = shared_keys[:, None]


def fused_kimi_k3_mla_key_concat_kv_cache_insert(
    queries: torch.Tensor,
    own_keys: torch.Tensor,
    shared_keys: torch.Tensor,
    latents: torch.Tensor,
    keys: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    block_tokens: int,
    positions: None,
    rotations: None,
) -> None:
    assert rotations is None
    fused_kimi_k3_mla_kv_concat(own_keys, shared_keys, keys)
    _write_latents(latents, shared_keys, cache, slots, block_tokens)


def fused_kimi_k3_mla_decode_q_concat_kv_cache_insert(
    latent_queries: torch.Tensor,
    shared_queries: torch.Tensor,
    latents: torch.Tensor,
    shared_keys: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    block_tokens: int,
    positions: None,
    rotations: None,
) -> None:
    assert rotations is None
    queries.copy_(torch.cat((latent_queries, shared_queries), dim=-1))
    _write_latents(latents, shared_keys, cache, slots, block_tokens)


OPS = (
    fused_kimi_k3_mla_kv_concat,
    fused_kimi_k3_mla_key_concat_kv_cache_insert,
    fused_kimi_k3_mla_decode_q_concat_kv_cache_insert,
)
