"""Runs vLLM's CPU worker with the platform's stand-ins, and sizes its pool in tokens."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from vllm.model_executor.models import ModelRegistry
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from harness.kinds.registry import cuda_class
from harness.plugin import allocator, settings
from harness.plugin.cpu import graph_capture, linear, ssm, stand_ins
from harness.plugin.cpu.platform import INTERPRETING
from harness.plugin.versions import adapter
from harness.plugin.worker import KvWorker

SSM_STATES = 32

version = adapter()
version.prepare_cpu_process()


def _pages(spec: Any, tokens: int) -> int:
    return SSM_STATES if isinstance(spec, MambaSpec) else -(-tokens // spec.block_size)


class TorchCpuWorker(KvWorker, CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The pool is sized in tokens or bytes here, never as a share of the machine's memory.
        vllm_config.cache_config.gpu_memory_utilization = 0.0
        if os.getenv(settings.HALF_THREADS):  # With a small model, the API server and its client need the other cores.
            torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
        super().__init__(vllm_config, *args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def init_device(self) -> None:
        init_workspace_manager(torch.device("cpu"))
        if settings.emulates_graphs():
            graph_capture.install()
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        for architecture in self.model_config.architectures:
            if path := cuda_class(architecture):
                ModelRegistry.register_model(architecture, path)
                import_module(path.partition(":")[0])
                stand_ins.install()
        super().load_model(*args, **kwargs)
        if INTERPRETING:  # Some models have a backend that the platform is never asked for.
            stand_ins.install()
        linear.pack(self.model_runner.get_model(), keeps_weights=INTERPRETING)
        ssm.install(self.vllm_config)
        if self.vllm_config.lora_config:
            stand_ins.skip_rows_without_adapter()
        version.prepare_cpu_runner(self.model_runner)

    def compile_or_warm_up_model(self) -> Any:
        if settings.emulates_graphs() and not self.model_config.enforce_eager:
            graph_capture.capture_model(self.model_runner)
        return super().compile_or_warm_up_model()

    @torch.inference_mode()
    def sleep(self, level: int = 1) -> None:
        """Discards the KV cache, as a GPU does. vLLM's CPU worker would keep it, and so hide a stale hit."""
        stand_ins.used.add("zeroing the cache for sleep mode's release of it")
        for cache in self.model_runner.kv_caches:
            cache.zero_()

    def kvharness_kernels(self) -> dict[str, list[str]]:
        """Names the kernels and stand-ins that have run so far. `/collective_rpc` calls it."""
        interpreter = sys.modules.get("harness.plugin.interpreter.setup")
        return {"interpreted": sorted(interpreter.launched if interpreter else ()), "stand_ins": sorted(stand_ins.used)}

    def determine_available_memory(self) -> int:
        """Counts the budget in unpadded pages, so that padding costs capacity as on a GPU. One sequence always fits."""
        if self.cache_config.kv_cache_memory_bytes:
            return super().determine_available_memory()
        longest = self.model_config.max_model_len
        tokens = int(os.getenv(settings.POOL_TOKENS) or longest * 3 // 2)
        plain = map(version.spec_of, version.declared_layers(self.model_runner).values())
        return max(
            sum(allocator.page_of(spec).content_bytes * _pages(spec, tokens) for spec in plain),
            sum(map(self._bytes_of_one_sequence, self.get_kv_cache_spec().values())),
        )

    def _bytes_of_one_sequence(self, layer: Any) -> int:
        tokens = self.model_config.max_model_len
        if window := version.window_tokens(layer):  # Two chunks may be in flight.
            tokens = min(tokens, 2 * (window + self.scheduler_config.max_num_batched_tokens))
        spec = version.spec_of(layer)
        return spec.page_size_bytes * (tokens // spec.block_size + 2)
