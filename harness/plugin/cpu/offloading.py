"""Lets vLLM's own offloading worker run on a CPU. It computes every address, and `copy_streams` moves the bytes."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms import current_platform

from harness.plugin.cpu import copy_streams, stand_ins

PACKAGE = "vllm.v1.kv_offload.cpu"

swap_blocks_batch = stand_ins.named("a delayed memmove for swap_blocks_batch", copy_streams.swap_blocks_batch)


class _Overlay:
    """Shows one module of vLLM an object with a few names replaced."""

    def __init__(self, original: Any, **replaced: Any) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _get_worker(spec: Any, caches: Any) -> Any:
    """Passes the two checks that want a CUDA or XPU device."""
    with patch.object(torch.Tensor, "is_xpu", True):
        spec._worker = spec._worker or spec.create_worker(caches)
    return spec._worker


def _install_in_gpu_worker() -> None:
    """Serves vLLM up to 0.35, whose offloading worker calls the platform directly."""
    worker = import_module(f"{PACKAGE}.gpu_worker")
    platform = _Overlay(
        current_platform,
        Stream=copy_streams.Stream,
        stream=copy_streams.stream,
        current_stream=copy_streams.current_stream,
    )
    vars(worker).update(
        current_platform=platform,
        torch=_Overlay(torch, Event=copy_streams.Event),
        _select_swap_blocks_fn=lambda *_, **__: swap_blocks_batch,
    )
    import_module(f"{PACKAGE}.spec").CPUOffloadingSpec.get_worker = _get_worker


def _install_as_runtime() -> None:
    """Serves vLLM from 0.36, which asks a device's runtime for its copy engine."""
    engines = import_module(f"{PACKAGE}.engines.torch")
    runtimes = import_module(f"{PACKAGE}.platforms.factory")
    accelerator = _Overlay(torch.accelerator, current_stream=copy_streams.current_stream)
    vars(engines)["torch"] = _Overlay(torch, Event=copy_streams.Event, accelerator=accelerator)
    config = engines.TorchEngineConfig(device_module=copy_streams, copy_fn=swap_blocks_batch)

    def create_copy_engine(runtime: Any, *, device_to_cpu: bool, **_: Any) -> Any:
        return engines.TorchCopyEngine(config, device_to_cpu=device_to_cpu)

    capabilities = import_module(f"{PACKAGE}.platforms.base").RuntimeCapabilities(cpu_offload=True)
    runtimes.UnsupportedRuntime.capabilities = capabilities
    runtimes.UnsupportedRuntime.create_copy_engine = create_copy_engine


def install() -> None:
    if find_spec(f"{PACKAGE}.gpu_worker"):
        _install_in_gpu_worker()
    else:
        _install_as_runtime()
