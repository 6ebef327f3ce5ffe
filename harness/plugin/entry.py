"""Defines the entry points that vLLM calls. Without the harness's variables they change nobody's server."""

import os
from importlib import import_module

from harness.plugin import settings


def platform() -> str | None:
    return "harness.plugin.cpu.platform.TorchCpuPlatform" if os.getenv(settings.PLATFORM) == "cpu" else None


def general() -> None:
    if os.getenv(settings.WATCHED_LINES):
        import_module("harness.plugin.lines").install()
    backend = os.getenv(settings.BACKEND, "")
    if "." in backend:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        register_backend(AttentionBackendEnum.CUSTOM, backend)
    if os.getenv(settings.BLOCK_POLICY, "stock") != "stock":
        import_module("harness.plugin.block_policy").install()
    if os.getenv(settings.NARROW_POOL):
        import_module("harness.plugin.pool").install()
    if os.getenv(settings.SERVES_TRACER):
        import_module("harness.plugin.cues").install()
    if fault := os.getenv(settings.FAULT):
        inject = import_module("harness.plugin.faults.inject").inject
        import_module("harness.plugin.versions").adapter().install_fault(lambda: inject(fault))
