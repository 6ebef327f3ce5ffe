"""Lets vLLM's own runners capture emulated graphs. They then pad each batch, pick its graph and fill its buffers."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture, BreakableCUDAGraphWrapper
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import ForwardContext
from vllm.utils import torch_utils
from vllm.v1.worker.workspace import unlock_workspace

from harness.plugin.cpu import graphs

# torch.compile splits piecewise graphs at these ops. vLLM's way without it knows only some of them.
SPLITTING_OPS = {
    *CompilationConfig._attention_ops,
    "vllm::unified_kv_cache_update",
    "vllm::unified_mla_kv_cache_update",
}
HOST_FIELD = re.compile(r"(^|_)(cpu|host)(_|$)")


def _split_or_run(name: str, run: Callable[[], Any]) -> Any:
    pieces = BreakableCUDAGraphCapture.current()
    if pieces and name in SPLITTING_OPS:
        return pieces.add_eager(run)
    return run()


def _mark_host_fields(holder: Any) -> None:
    """Goes by vLLM's convention for metadata: a tensor in host memory has `cpu` or `host` in its name."""
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, torch.Tensor) and HOST_FIELD.search(name):
            graphs.mark_as_host(value)
        elif type(value).__name__.endswith("Metadata"):
            _mark_host_fields(value)


def _marking_host_metadata(check_context: Callable[[Any], None]) -> Callable[[Any], None]:
    def check_and_mark(context: Any) -> None:
        check_context(context)
        if isinstance(context.attn_metadata, dict):
            for metadata in context.attn_metadata.values():
                _mark_host_fields(metadata)

    return check_and_mark


def install() -> None:
    """Replaces the parts of CUDA that a capture uses. Call it before the runner is made."""
    torch.cuda.CUDAGraph = graphs.Graph
    torch.cuda.graph = graphs.capture
    torch.cuda.is_current_stream_capturing = lambda: graphs.Graph.capturing is not None
    torch.ops._C.weak_ref_tensor = torch.Tensor.detach
    torch_utils._current_stream_tls.value = torch.cuda.Stream()
    GroupCoordinator.graph_capture = lambda group, context=None: nullcontext(context)


def wrap_model(runner: Any) -> None:
    """Wraps the model as vLLM's V1 runner does on a GPU. Its CPU runner leaves that step out."""
    config = runner.vllm_config
    runner.model = BreakableCUDAGraphWrapper(runner.model, config, runtime_mode=CUDAGraphMode.PIECEWISE)
    if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        runner.model = CUDAGraphWrapper(runner.model, config, runtime_mode=CUDAGraphMode.FULL)


def capture_model(runner: Any) -> None:
    marking = _marking_host_metadata(ForwardContext.__post_init__)
    with patch.object(ForwardContext, "__post_init__", marking), graphs.emulation(_split_or_run):
        runner.capture_model()
    unlock_workspace()  # A GPU's profiling run would have brought it to its full size.
