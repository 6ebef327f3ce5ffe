"""Mamba-2's four kernels in plain torch, under the names and arguments that vLLM's mixer uses.

States are read and written through vLLM's strided views, by the block ids that its scheduler chose.
"""

import sys
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import conv1d, silu, softplus
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from harness.kv.geometry import Unsupported
from harness.plugin.cpu.platform import INTERPRETING
from harness.plugin.cpu.stand_ins import named
from harness.plugin.versions import adapter

MIXER_MODULE = "vllm.model_executor.layers.mamba.mamba_mixer2"
SHORT_CONV_MODULE = "vllm.model_executor.layers.mamba.short_conv"
KDA_MODULES = {
    "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn",
    "vllm.models.kimi_k3.nvidia.kda",
    "vllm.models.kimi_k3.nvidia.kda_metadata",
}
DELTA_NET_MODULES = {"vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn", *KDA_MODULES}
# These assert that their first tensors are on a GPU. Each has the number of those tensors.
GPU_ONLY_LAUNCHERS = {"gather_initial_states": 1, "scatter_states": 1, "_mamba_get_block_table_tensor": 2}
CHUNK_TOKENS = 64
MIN_LOG_DECAY = -60.0  # Keeps exp() off its slow path for underflow.


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    activation: str | None,
    conv_states: torch.Tensor,
    has_initial_state: torch.Tensor,
    cache_indices: torch.Tensor,
    query_start_loc: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    """`x` is [channels, tokens]; a state is a sequence's last inputs, [channels, kernel - 1]."""
    outputs = []
    rows = zip(pairwise(query_start_loc.tolist()), cache_indices.tolist(), has_initial_state.tolist(), strict=True)
    for (start, end), block, resumed in rows:
        state = conv_states[block]
        inputs = torch.cat((state.float() if resumed else torch.zeros(state.shape), x[:, start:end].float()), 1)
        state.copy_(inputs[:, -state.shape[1] :])
        outputs.append(conv1d(inputs, weight.float()[:, None], groups=len(weight)))
    return _activate(torch.cat(outputs, 1).T.contiguous(), bias, activation).to(x.dtype).T


def causal_conv1d_update(
    x: torch.Tensor,
    conv_states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    *,
    conv_state_indices: torch.Tensor,
    **_: Any,
) -> torch.Tensor:
    """`x` is [sequences, channels]: one new token each."""
    blocks = conv_state_indices.flatten().long()
    by_token = conv_states.mT
    inputs = torch.cat((by_token[blocks].float(), x[:, None].float()), 1)
    by_token[blocks] = inputs[:, 1:].to(conv_states.dtype)
    return _activate((inputs * weight.T).sum(1), bias, activation).to(x.dtype)


def _activate(x: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
    x = x if bias is None else x + bias
    return silu(x) if activation else x


def mamba_chunk_scan_combined_varlen(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    cu_seqlens: torch.Tensor,
    initial_states: torch.Tensor | None,
    out: torch.Tensor,
    state_dtype: torch.dtype,
    final_states_out: torch.Tensor | None = None,
    final_state_indices: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """`x` is [tokens, heads, head size]. Fills `out` and returns each sequence's final state."""
    heads, head_size = x.shape[1:]
    steps = softplus(dt.float() + dt_bias).T
    inputs = x.float().transpose(0, 1) * steps[..., None]
    writes, reads = (m.float().transpose(0, 1).repeat_interleave(heads // m.shape[1], 0) for m in (B, C))
    finals = []
    for sequence, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        fresh = torch.zeros(heads, head_size, B.shape[-1])
        state = fresh if initial_states is None else initial_states[sequence].float()
        for first in range(start, end, CHUNK_TOKENS):
            chunk = slice(first, min(first + CHUNK_TOKENS, end))
            log_decay = steps[:, chunk] * A[:, None]
            y, state = _scan_chunk(state, log_decay, inputs[:, chunk], writes[:, chunk], reads[:, chunk])
            out[chunk] = y.transpose(0, 1) + x[chunk].float() * D[:, None]
        finals.append(state)
    states = torch.stack(finals).to(state_dtype)
    if final_states_out is not None:
        final_states_out[final_state_indices] = states
    return states


def _scan_chunk(
    state: torch.Tensor, log_decay: torch.Tensor, inputs: torch.Tensor, writes: torch.Tensor, reads: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The recurrence over a few tokens at once. Every argument has heads first."""
    elapsed = log_decay.cumsum(1)
    between = (elapsed[:, :, None] - elapsed[:, None]).clamp_(MIN_LOG_DECAY, 0).exp_().tril_()
    since_start = elapsed.clamp(min=MIN_LOG_DECAY).exp_()[..., None]
    y = (reads @ writes.mT * between) @ inputs + reads @ state.mT * since_start
    return y, state * since_start[:, -1:] + (inputs * between[:, -1, :, None]).mT @ writes


def selective_state_update(
    states: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    *,
    state_batch_indices: torch.Tensor,
    dst_state_batch_indices: torch.Tensor,
    out: torch.Tensor,
    **_: Any,
) -> None:
    """One token per sequence. The mixer hands over `dt`, `A` and `dt_bias` broadcast from one value a head."""
    steps = softplus(dt[..., :1].float() + dt_bias[:, :1])
    writes, reads = (m.float().repeat_interleave(x.shape[1] // m.shape[1], 1) for m in (B, C))
    state = states.index_select(0, state_batch_indices.flatten()).float()
    state.mul_((steps * A[:, 0, :1]).exp()[..., None]).addcmul_((x * steps)[..., None], writes[:, :, None])
    states[dst_state_batch_indices.flatten()] = state.to(states.dtype)
    out.copy_((state @ reads[..., None])[..., 0] + x.float() * D)


class _AsIfOnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True


def _taking_cpu_tensors(launch: Callable[..., Any], count: int) -> Callable[..., Any]:
    def launch_as_if_on_cuda(*args: Any, **kwargs: Any) -> Any:
        disguised = [tensor.as_subclass(_AsIfOnCuda) for tensor in args[:count]]
        return launch(*disguised, *args[count:], **kwargs)

    return launch_as_if_on_cuda


def _let_vllms_kernels_serve(module: ModuleType) -> None:
    for name in vars(module).keys() & GPU_ONLY_LAUNCHERS.keys():
        setattr(module, name, _taking_cpu_tensors(getattr(module, name), GPU_ONLY_LAUNCHERS[name]))


def install(vllm_config: Any) -> None:
    """Call once the model is loaded. Does nothing for a model without SSM layers."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    mixers = {type(layer) for layer in layers if isinstance(layer, MambaBase)}
    cache = vllm_config.cache_config
    if is_quantized_kv_cache(cache.cache_dtype) and any(mixer.__module__ in KDA_MODULES for mixer in mixers):
        raise Unsupported("with a quantised cache, Kimi's MLA needs a GPU's fp8 prefill")
    if INTERPRETING:  # Our Mamba-2 kernels are faster than vLLM's interpreted ones, but take no drafts.
        interpreted = {*DELTA_NET_MODULES, SHORT_CONV_MODULE}
        if vllm_config.speculative_config:
            interpreted.add(MIXER_MODULE)
        for module in interpreted & sys.modules.keys():
            _let_vllms_kernels_serve(sys.modules[module])
        mixers = {mixer for mixer in mixers if mixer.__module__ not in interpreted}
    if not mixers:
        return
    if any(mixer.__module__ in DELTA_NET_MODULES for mixer in mixers):
        raise Unsupported("on a CPU, gated delta nets need Triton's interpreter: use `kvharness verify`")
    if others := sorted(mixer.__name__ for mixer in mixers if mixer.__module__ != MIXER_MODULE):
        raise Unsupported(f"the CPU platform has Mamba-2 kernels only; {others[0]} needs a GPU")
    if adapter().ssm_cache_mode(cache) == "all" or cache.use_replayssm or vllm_config.speculative_config:
        raise Unsupported("the CPU's SSM kernels keep one state a sequence: no cache mode 'all', replay or drafts")
    for kernel in (causal_conv1d_fn, causal_conv1d_update, mamba_chunk_scan_combined_varlen, selective_state_update):
        setattr(sys.modules[MIXER_MODULE], kernel.__name__, named("torch for Mamba-2's kernels", kernel))
