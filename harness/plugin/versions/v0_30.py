"""Adapts to vLLM 0.30. It has two runners, and a layer is a spec whose class says how blocks are managed."""

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm.triton_utils import HAS_TRITON
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheGroupSpec,
    KVCacheSpec,
    SlidingWindowSpec,
    UniformTypeKVCacheSpecs,
)
from vllm.v1.sample import sampler
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from harness.plugin import settings
from harness.plugin.cpu import draft_ops, graph_capture, offloading, ops

RUNNER_MODULES = ("vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.gpu.attn_utils")
GROUPING_MODULE = kv_cache_utils
SPREADS_PADDING = False

Worker = gpu_worker.Worker


def declared_layers(runner: Any) -> dict[str, KVCacheSpec]:
    return runner.get_kv_cache_spec()


def spec_of(layer: KVCacheSpec) -> KVCacheSpec:
    return layer


def with_spec(layer: KVCacheSpec, spec: KVCacheSpec) -> KVCacheSpec:
    return spec


def kind_of(layer: KVCacheSpec) -> str:
    return type(layer).__name__


def is_plain_attention(layer: KVCacheSpec) -> bool:
    return type(layer) in (FullAttentionSpec, SlidingWindowSpec)


def window_tokens(layer: KVCacheSpec) -> int | None:
    return layer.sliding_window if isinstance(layer, SlidingWindowSpec) else None


def for_packing(layer: KVCacheSpec) -> KVCacheSpec:
    return layer


def group_of(layers: dict[str, KVCacheSpec]) -> KVCacheGroupSpec:
    # vLLM looks for a bare MambaSpec when it starts the SSM kernels, so equal layers are never wrapped.
    specs = set(layers.values())
    spec = specs.pop() if len(specs) == 1 else UniformTypeKVCacheSpecs.from_specs(layers)
    return KVCacheGroupSpec(list(layers), spec)


def layer_specs(group: KVCacheGroupSpec) -> dict[str, KVCacheSpec]:
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", None)
    return by_layer or dict.fromkeys(group.layer_names, group.kv_cache_spec)


def ssm_cache_mode(cache_config: Any) -> str:
    return cache_config.mamba_cache_mode


def install_allocator(runner_module: ModuleType, allocate_kv_cache: Callable[..., Any]) -> None:
    vars(runner_module)["allocate_kv_cache"] = allocate_kv_cache


def install_fault(inject: Callable[[], None]) -> None:
    inject()


def prepare_cpu_process() -> None:
    ops.install()
    # vLLM's CPU runner makes each host buffer its own device buffer. That would hide a copy that is missing.
    import_module("vllm.v1.worker.cpu_model_runner").CPUModelRunner._postprocess_tensors = lambda runner: None
    # Compiling these costs each engine seconds, and gains nothing on a CPU.
    sampler.batched_count_greater_than = inspect.unwrap(sampler.batched_count_greater_than)
    topk_topp_sampler.compiled_random_sample = inspect.unwrap(topk_topp_sampler.compiled_random_sample)


def prepare_cpu_runner(runner: Any) -> None:
    runner._zero_block_ids = partial(ops.zero_blocks, runner)
    if hasattr(runner, "discard_request_mask"):  # The V1 runner.
        ops.spare_seeded_generators(runner)
        ops.make_stage_inputs(runner)
        if settings.emulates_graphs():
            graph_capture.wrap_model(runner)
    if runner.speculative_config and not HAS_TRITON:
        draft_ops.install(runner.speculative_config)
    if runner.vllm_config.kv_transfer_config:
        offloading.install()
