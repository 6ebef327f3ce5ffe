"""What a cell asked for beside what the engine really used."""

from dataclasses import dataclass

from harness.core.cell import AUTO, NONE
from harness.report.entry import CellView


@dataclass(frozen=True)
class Setting:
    name: str
    requested: str | None
    real: str | None


def settings_of(entry: CellView) -> list[Setting]:
    geometry, attention = entry.geometry, entry.attention
    pool_tokens = geometry.blocks and attention.block_tokens and geometry.blocks * attention.block_tokens
    real = {
        "backend": attention.backend,
        "decode kernel": attention.decode_kernel,
        "block_size": attention.block_tokens,
        "kernel block size": attention.kernel_block_tokens,
        "block size in the kernel's metadata": attention.metadata_block_tokens,
        "block_policy": geometry.block_policy,
        "padding": geometry.padding,
        "layout": geometry.layout,
        "allocator": geometry.allocator,
        "dtype": geometry.dtype,
        "kv_cache_dtype": geometry.kv_cache_dtype,
        "tp": geometry.tp,
        "window": geometry.window_tokens,
        "max_model_len": geometry.max_model_tokens,
        "chunk_tokens": geometry.chunk_tokens,
        **geometry.features,
        "pool_tokens": pool_tokens if len(geometry.groups) == 1 else None,
        "blocks": geometry.blocks,
        "vLLM": geometry.vllm_version,
        "torch": geometry.torch_version,
        "model revision": geometry.model_revision,
    }
    known = {name: str(value) for name, value in real.items() if value is not None}
    for proof in entry.judged.proofs:
        known[proof.name] = f"{known[proof.name]}: {proof.detail}" if proof.name in known else proof.detail
    chosen = [name for name, value in entry.axes.items() if value not in (AUTO, NONE)]
    unused = "chunk_size" if entry.axes["chunk_size"] == AUTO else "chunk_tokens"
    names = [name for name in dict.fromkeys([*known, *chosen]) if name != unused]
    return [Setting(name, entry.axes.get(name), known.get(name)) for name in names]
