"""Defines vLLM's CPU platform without its compiled kernels and without its silent overrides."""

import os
from importlib import import_module
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from harness.kv.geometry import Unsupported
from harness.plugin import settings, versions

if versions.HAS_V1_RUNNER:  # There the other runner needs Triton, even on a CPU.
    os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")
os.environ.setdefault(settings.BREAKABLE_GRAPHS, "0")  # vLLM would switch them on for some architectures.

INTERPRETING = settings.switched_on(os.getenv(settings.INTERPRET))
# Interpreted kernels take the paths that they would take on an H100.
INTERPRETED_CAPABILITY = DeviceCapability(9, 0)
INTERPRETED_COMPUTE_UNITS = 132
SPARSE_PAGE_TOKENS = 128

if INTERPRETING:
    import_module("harness.plugin.interpreter.setup").install()
    torch.cuda.get_device_capability = lambda device=None: INTERPRETED_CAPABILITY


def _check_for_torch_kernels(path: str, wanted: Any) -> None:
    if wanted.use_mla and not wanted.use_sparse:
        raise Unsupported("this backend has no MLA; on a CPU, use `kvharness verify backend=TRITON_MLA`")
    if wanted.use_sparse:
        raise Unsupported("this backend has no sparsity; on a CPU, use `kvharness verify backend=FLASHMLA_SPARSE`")
    if wanted.attn_type != "decoder":
        raise Unsupported("the CPU backends have causal attention only")
    if wanted.has_sink and not resolve_obj_by_qualname(path).supports_sink():
        raise Unsupported("this backend has no sinks")
    if wanted.kv_cache_dtype not in (None, "auto", "float16", "bfloat16"):
        raise Unsupported(
            f"the CPU backends cannot quantise the cache to {wanted.kv_cache_dtype}; "
            "on a CPU, use `kvharness verify backend=TRITON_ATTN`"
        )


def _check_declarations(name: str, backend: Any, wanted: Any) -> None:
    reasons = backend.validate_configuration(device_capability=INTERPRETED_CAPABILITY, **wanted._asdict())
    if not reasons:
        return
    advice = ""
    if wanted.use_mla and not backend.is_mla():
        advice = ". This model needs backend=TRITON_MLA"
    if wanted.use_sparse and not backend.is_sparse():
        advice = ". This model needs backend=FLASHMLA_SPARSE"
    if backend.is_sparse() and not wanted.use_sparse:
        advice = ". Name a model with sparse MLA, such as model=deepseek-ai/DeepSeek-V3.2"
    elif backend.is_mla() and not wanted.use_mla:
        advice = ". Name a model with MLA, such as model=deepseek-ai/DeepSeek-V2-Lite"
    raise Unsupported(f"{name} declares: {'; '.join(reasons)}{advice}")


def _has_sparse_pages(vllm_config: Any) -> bool:
    layers = vllm_config.compilation_config.static_forward_context.values()
    return any(hasattr(getattr(layer, "impl", None), "topk_blocks") for layer in layers)


class TorchCpuPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return settings.emulates_graphs()

    @classmethod
    def graph_pool_handle(cls) -> tuple[int, int]:
        return (0, 1)

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Keeps attention a custom op under graphs, since piecewise graphs are split at those ops."""
        return settings.emulates_graphs()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """From vLLM 0.35, takes the GPU's own runner wherever its Triton kernels can be interpreted."""
        return not INTERPRETING

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Aligns a hybrid model's block. The default block stays vLLM's general one, not its CPU platform's."""
        cache = vllm_config.cache_config
        if hasattr(vllm_config.model_config.hf_text_config, "index_topk"):  # Its kernels take only their own block.
            super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)
        if not cache.user_specified_block_size and _has_sparse_pages(vllm_config):
            cache.block_size = SPARSE_PAGE_TOKENS  # vLLM 0.30 would ask only the first layer, which is a dense one.
        specified, cache.user_specified_block_size = cache.user_specified_block_size, True
        super().update_block_size_for_backend(vllm_config)
        cache.user_specified_block_size = specified

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """Reports no nodes, or NixlConnector would pin the workers of both servers to one core."""
        return []

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.inference_mode()

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability | None:
        return INTERPRETED_CAPABILITY if INTERPRETING else None

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return INTERPRETED_COMPUTE_UNITS if INTERPRETING else super().num_compute_units(device_id)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
        name = os.getenv(settings.BACKEND, "sdpa")
        if selected_backend is not None and selected_backend.name != "CUSTOM":
            name = selected_backend.name
        if name in settings.CPU_BACKENDS or ("." in name and not INTERPRETING):
            path = settings.CPU_BACKENDS.get(name, name)
            _check_for_torch_kernels(path, attn_selector_config)
            return path
        if "." not in name and not (INTERPRETING and name in settings.INTERPRETED_BACKENDS):
            raise Unsupported(f"backend {name} needs a GPU")
        path = name if "." in name else AttentionBackendEnum[name].get_path()
        if attn_selector_config.use_sparse and not versions.HAS_V1_RUNNER:
            raise Unsupported("on a CPU, sparse attention runs only with vLLM 0.30")
        if attn_selector_config.use_sparse and attn_selector_config.use_dcp:
            raise Unsupported("sparse attention with dcp needs a GPU, to merge the ranks' top k")
        _check_declarations(name, resolve_obj_by_qualname(path), attn_selector_config)
        import_module("harness.plugin.cpu.stand_ins").install()
        return path

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "harness.plugin.cpu.worker.TorchCpuWorker"
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.compilation_config.ir_enable_torch_wrap = False
