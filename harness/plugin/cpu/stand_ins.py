"""Stand-ins for the compiled ops that vLLM's Triton backends call. A result names those that ran."""

import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.selector import get_attn_backend

from harness.kv.geometry import Unsupported
from harness.plugin import settings
from harness.plugin.cpu import kimi_ops, minimax_ops, sparse_ops
from harness.plugin.cpu.graphs import as_one_kernel

BACKENDS = "vllm.v1.attention.backends"
TRITON_WRITER = "vllm.v1.attention.ops.triton_reshape_and_cache_flash"
V4_BACKEND = "FLASHMLA_SPARSE_DSV4"
# DeepSeek-V4 launches some twenty programs of these for each token.
PER_TOKEN_KERNELS = ("vllm.models.deepseek_v4", "vllm.models.common.ops.fused_qk_rmsnorm", f"{BACKENDS}.mla.sparse_swa")

used: set[str] = set()


def named(description: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def note_and_call(*args: Any, **kwargs: Any) -> Any:
        used.add(description)
        return function(*args, **kwargs)

    return as_one_kernel(note_and_call)


def put_in(module: Any, *ops: Callable[..., Any]) -> None:
    """Puts each stand-in in the place of the module's op of the same name."""
    for op in ops:
        setattr(module, op.__name__, named(f"torch for {op.__name__}", op))


def skip_rows_without_adapter() -> None:
    """A GPU's LoRA kernels skip a row whose slot is -1. vLLM's torch ops would give it the last slot's adapter."""
    wrapper = import_module("vllm.lora.punica_wrapper.punica_cpu").PunicaWrapperCPU
    shrink = wrapper._apply_shrink
    add_to_logits = wrapper.add_lora_logits

    def shrink_and_mask(punica: Any, shrunk: torch.Tensor, *args: Any) -> None:
        used.add("a mask for the rows that a GPU's LoRA kernels skip")
        shrink(punica, shrunk, *args)
        slots = punica.token_lora_indices
        shrunk[: len(slots)].masked_fill_(slots[:, None] < 0, 0)

    def add_to_sampled_rows(punica: Any, logits: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """The torch ops would fail on a prompt's logits, which have more rows than the batch samples."""
        if len(logits) == len(punica.sampler_indices):
            add_to_logits(punica, logits, *args, **kwargs)
        else:
            used.add("no adapter on the output head for a prompt's logprobs")

    wrapper._apply_shrink = shrink_and_mask
    wrapper.add_lora_logits = add_to_sampled_rows


def _triton_writer(replaced: str) -> Callable[..., Any]:
    return named(
        f"vLLM's Triton cache writer for {replaced}", import_module(TRITON_WRITER).triton_reshape_and_cache_flash
    )


def _for_triton_attn(backend: ModuleType) -> None:
    """On CUDA it quantises the queries for an fp8 cache, and its kernel then takes another path."""
    construct = backend.TritonAttentionImpl.__init__

    @wraps(construct)
    def construct_as_on_cuda(impl: Any, *args: Any, **kwargs: Any) -> None:
        construct(impl, *args, **kwargs)
        impl.supports_quant_query_input = True

    backend.TritonAttentionImpl.__init__ = construct_as_on_cuda


def _no_amd_gpu(name: str) -> Callable[[], bool]:
    """Denies being any of AMD's GPUs, of which each release of vLLM asks for more."""
    if not name.startswith("on_"):
        raise AttributeError(name)
    return lambda: False


def _for_rocm_attn(backend: ModuleType) -> None:
    """The real platform module needs ROCm. Of it, the backend only asks which of its kernels suits the GPU."""
    platform = ModuleType("vllm.platforms.rocm")
    vars(platform)["use_rocm_custom_paged_attention"] = named(
        "the Triton decode kernel also where ROCm would take its HIP kernel", lambda *_, **__: False
    )
    vars(platform)["__getattr__"] = _no_amd_gpu
    sys.modules[platform.__name__] = platform
    backend.PagedAttention.write_to_paged_cache = staticmethod(_triton_writer("reshape_and_cache"))


def _for_flex_attention(backend: ModuleType) -> None:
    torch_flex = import_module("torch.nn.attention.flex_attention")
    vars(torch_flex)["_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"] = True

    def attend(query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, *args: Any, **kwargs: Any) -> Any:
        """Uncompiled, torch would ignore which blocks the mask lists, and so hide a wrong list."""
        counts = block_mask.kv_num_blocks[0, 0]
        query_block, key_block = block_mask.BLOCK_SIZE
        listed = torch.zeros(len(counts), -(-key.shape[2] // key_block), dtype=torch.bool)
        for row, count in enumerate(counts.tolist()):
            listed[row, block_mask.kv_indices[0, 0, row, :count]] = True
            if block_mask.full_kv_num_blocks is not None:
                listed[row, block_mask.full_kv_indices[0, 0, row, : block_mask.full_kv_num_blocks[0, 0, row]]] = True
        allows = block_mask.mask_mod

        def allows_if_listed(batch: Any, head: Any, query_at: Any, key_at: Any) -> Any:
            return allows(batch, head, query_at, key_at) & listed[query_at // query_block, key_at // key_block]

        block_mask.mask_mod = allows_if_listed
        try:
            return torch_flex.flex_attention(query, key, value, score_mod, block_mask, *args, **kwargs)
        finally:
            block_mask.mask_mod = allows

    vars(backend).update(
        flex_attention_compiled=named("torch's uncompiled flex_attention for its compiled kernel", attend),
        create_block_mask_compiled=torch_flex.create_block_mask,
    )
    torch.ops._C_cache_ops.reshape_and_cache_flash = _triton_writer("reshape_and_cache_flash")


def concat_and_cache_mla(
    latent: torch.Tensor,
    rope_key: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    skip_scale: bool = False,
) -> None:
    """The cache is [blocks, tokens, latent and rope key]. Negative slots belong to a batch's padding."""
    rows = torch.cat((latent, rope_key), dim=-1)[: len(slots)][slots >= 0]
    slots = slots[slots >= 0]
    if kv_cache_dtype.startswith("fp8"):
        fp8 = torch.finfo(current_platform.fp8_dtype())
        scaled = rows.float() if skip_scale else rows.float() / scale
        rows = scaled.clamp(fp8.min, fp8.max).to(current_platform.fp8_dtype()).view(torch.uint8)
        cache = cache.view(torch.uint8)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows.to(cache.dtype)


def gather_and_maybe_dequant_cache(
    src_cache: torch.Tensor,
    dst: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
    seq_starts: torch.Tensor,
    **_: Any,
) -> None:
    block_tokens = src_cache.shape[1]
    for row, (start, end) in enumerate(pairwise(cu_seq_lens.tolist())):
        positions = seq_starts[row] + torch.arange(end - start)
        places = (block_table[row, positions // block_tokens], positions % block_tokens)
        if kv_cache_dtype.startswith("fp8"):
            dst[start:end] = src_cache.view(torch.uint8)[places].view(current_platform.fp8_dtype()).float() * scale
        else:
            dst[start:end] = src_cache[places]


def cp_gather_cache(**arguments: Any) -> None:
    """Gathers one rank's share of the context under decode context parallelism."""
    gather_and_maybe_dequant_cache(kv_cache_dtype="auto", scale=torch.ones(()), **arguments)


def _prefill_on_cpu(module: ModuleType) -> None:
    on_cpu = import_module(f"{BACKENDS}.mla.prefill.cpu_sdpa").CPUSDPAMLAPrefillBackend
    on_cpu.supports_out = lambda _: False  # It says that it does, and then refuses to for a context's chunks.
    vars(module)["get_mla_prefill_backend"] = named("vLLM's CPU prefill for FlashAttention's", lambda _: on_cpu)


def _for_mla(layer_module: ModuleType) -> None:
    put_in(layer_module.ops, concat_and_cache_mla, gather_and_maybe_dequant_cache, cp_gather_cache)
    _prefill_on_cpu(layer_module)
    _prefill_on_cpu(import_module(f"{BACKENDS}.mla.prefill"))


def _for_kimis_mla(layer_module: ModuleType) -> None:
    put_in(torch.ops._C, *kimi_ops.OPS)
    _prefill_on_cpu(layer_module)


def _for_minimax(model: ModuleType) -> None:
    import_module("harness.plugin.interpreter.lockstep").install("vllm.models.minimax_m3.common.ops")
    norms = ModuleType("flashinfer.norm")
    sys.modules[norms.__name__] = norms
    put_in(norms, minimax_ops.gemma_rmsnorm, minimax_ops.gemma_fused_add_rmsnorm)
    put_in(torch.ops._C, minimax_ops.fused_minimax_m3_qknorm_rope_kv_insert)


def _for_indexer() -> None:
    indexer = import_module("vllm.model_executor.layers.sparse_attn_indexer")
    put_in(indexer, sparse_ops.fp8_fp4_mqa_logits, sparse_ops.fp8_fp4_paged_mqa_logits)
    put_in(indexer.ops, sparse_ops.cp_gather_indexer_k_quant_cache)
    put_in(indexer.ops, sparse_ops.top_k_per_row_prefill, sparse_ops.top_k_per_row_decode)
    layer = indexer.SparseAttnIndexer
    layer.forward_native = layer.forward_oot = layer.forward_cuda


def _for_flashmla_sparse(backend: ModuleType) -> None:
    _for_indexer()
    put_in(backend, sparse_ops.flash_mla_sparse_fwd, sparse_ops.flash_mla_with_kvcache, sparse_ops.get_mla_metadata)
    put_in(backend.ops, sparse_ops.cp_gather_and_upconvert_fp8_kv_cache, sparse_ops.concat_mla_q)
    # vLLM's CPU worker has put a placeholder in the place of CUDA's streams.
    index_group = import_module(f"{BACKENDS}.mla.index_group")
    vars(index_group).update(_create_side_stream=torch.cuda.Stream, current_stream=torch.cuda.current_stream)


def _checking_the_backend(select_attention: Callable[[Any], type]) -> Callable[[Any], type]:
    """DeepSeek-V4 chooses its backend without asking the platform, and would ignore one that it does not know."""

    def check_and_select(config: Any) -> type:
        selected = config.attention_config.backend
        if (os.getenv(settings.BACKEND) or getattr(selected, "name", None)) != V4_BACKEND:
            raise Unsupported(f"on a CPU, compressed attention runs only with backend={V4_BACKEND}")
        model = config.model_config
        get_attn_backend(model.get_head_size(), model.dtype, config.cache_config.cache_dtype, True, use_sparse=True)
        return select_attention(config)

    return check_and_select


def _for_deepseek_v4(model: ModuleType) -> None:
    vars(model)["_select_dsv4_attn_cls"] = _checking_the_backend(model._select_dsv4_attn_cls)
    _for_indexer()
    import_module("harness.plugin.interpreter.lockstep").install(*PER_TOKEN_KERNELS)
    ops = import_module("harness.plugin.cpu.compressed_ops")
    attention = import_module("vllm.models.deepseek_v4.nvidia.flashmla")
    put_in(attention, sparse_ops.flash_mla_sparse_fwd, sparse_ops.flash_mla_with_kvcache)
    padded_heads = named("twice the query heads where FlashMLA takes 64", lambda heads: 2 * heads)
    attention.DeepseekV4FlashMLAAttention.get_padded_num_q_heads = staticmethod(padded_heads)
    put_in(attention, ops.dequantize_and_gather_k_cache)
    put_in(import_module(f"{BACKENDS}.mla.sparse_swa"), sparse_ops.get_mla_metadata)
    put_in(torch.ops._C, ops.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert)
    # Without that compiler, vLLM takes its Triton kernel for the index queries.
    vars(import_module("vllm.models.deepseek_v4.common.ops.fused_indexer_q"))["has_cutedsl"] = lambda: False

    put_in(model, ops.mhc_pre_tilelang, ops.mhc_pre_broadcast_tilelang, ops.mhc_post_tilelang)
    put_in(model, ops.mhc_fused_post_pre_tilelang, ops.hc_head_fused_kernel_tilelang)
    vars(model)["mhc_fused_post_pre_tilelang_reuse_residual"] = model.mhc_fused_post_pre_tilelang  # In later vLLMs.
    put_in(import_module("vllm._custom_ops"), ops.topk_hash_softplus_sqrt)
    experts = import_module("vllm.model_executor.layers.fused_moe").UnquantizedFusedMoEMethod
    experts.is_monolithic = False
    experts.forward_native = staticmethod(named("torch for the experts", ops.fused_experts))
    torch.library.impl("aten::mm.dtype", "CPU", named("torch for a product into float32", ops.mm))
    if not settings.emulates_graphs():
        torch.cuda.is_current_stream_capturing = lambda: False


INSTALLERS = {
    "vllm.models.deepseek_v4.nvidia.model": _for_deepseek_v4,
    f"{BACKENDS}.mla.flashmla_sparse": _for_flashmla_sparse,
    f"{BACKENDS}.triton_attn": _for_triton_attn,
    f"{BACKENDS}.rocm_attn": _for_rocm_attn,
    f"{BACKENDS}.flex_attention": _for_flex_attention,
    "vllm.model_executor.layers.attention.mla_attention": _for_mla,
    "vllm.models.kimi_k3.nvidia.mla": _for_kimis_mla,
    "vllm.models.minimax_m3.nvidia.model": _for_minimax,
}


@cache
def _install(module: str) -> None:
    INSTALLERS[module](sys.modules[module])


def install() -> None:
    """For the backends that have been imported, so that a subclass of one is served too."""
    for module in INSTALLERS.keys() & sys.modules.keys():
        _install(module)
