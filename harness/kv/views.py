"""Allocates the KV buffer, and the tensors through which kernels see it."""

from collections.abc import Mapping

import torch

from harness.kv.geometry import Pool


def allocate(pool: Pool, dtypes: Mapping[str, torch.dtype], device: torch.device) -> dict[str, torch.Tensor]:
    """Returns one zeroed buffer, viewed per layer as [kernel blocks, heads, slots, elements]."""
    buffer = torch.zeros(pool.total_bytes, dtype=torch.int8, device=device)
    return {
        layer: buffer.as_strided(view.shape, view.strides_bytes, view.offset_bytes).view(dtypes[layer])
        for layer, view in pool.views.items()
    }
