"""Defines a platform on which vLLM can build a model and never run it. Every tensor is on torch's meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch
import vllm.platforms
from torch.overrides import TorchFunctionMode
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

BACKENDS = "harness.plugin.sizing.backends"
READS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu)


class MetaPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "meta"
    device_type = "meta"
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(9, 0)

    @classmethod
    def current_device(cls) -> torch.device:
        return torch.device("meta")

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def _get_indexer_block_alignment(cls, vllm_config: Any) -> int | None:
        """Answers as on CUDA, whose platform cannot be imported without a driver."""
        pooled_tokens = getattr(vllm_config.model_config.hf_text_config, "index_kpool", None) or 1
        if pooled_tokens == 1:
            return None
        from vllm.utils.deep_gemm import PAGED_MQA_PAGE_SIZES

        return pooled_tokens * min(PAGED_MQA_PAGE_SIZES)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
        if not attn_selector_config.use_mla:
            return f"{BACKENDS}.Backend"
        return f"{BACKENDS}.SparseMlaBackend" if attn_selector_config.use_sparse else f"{BACKENDS}.MlaBackend"


class IdleStream:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass


def install() -> None:
    """Must run before anything else of vLLM is imported."""
    platform = MetaPlatform()
    vars(vllm.platforms)["_current_platform"] = platform
    # Some layers make streams and events as they are built.
    vars(torch.cuda).update(Stream=IdleStream, Event=IdleStream)

    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.layers.fused_moe import config as experts
    from vllm.triton_utils import triton
    from vllm.v1.attention.backends.mla import prefill

    triton.set_allocator = Mock()

    # Neither MLA's second backend, for prefill, nor the experts' kernels touch the cache.
    for module in (mla_attention, prefill):
        vars(module)["get_mla_prefill_backend"] = Mock()
    vars(experts)["current_platform"] = Mock(wraps=platform, is_cuda_alike=lambda: True)


class _OnMeta(TorchFunctionMode):
    """Keeps on the meta device even tensors whose device the model names. Reading a scale or a slope gives 1."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READS and args[0].is_meta and args[0].is_floating_point():
            return func(torch.ones(args[0].shape, device="cpu"))
        if kwargs.get("device") not in (None, "cpu"):
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def _first_rank_of(size: int) -> SimpleNamespace:
    return SimpleNamespace(
        world_size=size,
        rank=0,
        rank_in_group=0,
        local_rank=0,
        is_first_rank=True,
        is_last_rank=True,
        device=torch.device("meta"),
        device_group=Mock(size=lambda: size, rank=lambda: 0),
        cpu_group=None,
        device_communicator=None,
    )


@contextmanager
def first_device(tp: int) -> Iterator[None]:
    """Inside, a model is built as on the first of `tp` devices. There is no other process to connect to."""
    from vllm.distributed import parallel_state

    for group in ("_WORLD", "_TP", "_ETP", "_EP"):
        vars(parallel_state)[group] = _first_rank_of(tp)
    for group in ("_PP", "_DP", "_DCP", "_PCP", "_PP_SINGLE_STAGE"):
        vars(parallel_state)[group] = _first_rank_of(1)
    with torch.device("meta"), _OnMeta():
        yield
