"""Emulates CUDA graphs on a CPU, by recording kernels and replaying them.

A real graph keeps the kernels that were launched during its capture, with the address of each tensor and the value
of each Python scalar. None of the Python around them runs again, and capture itself changes no memory. The same
holds here, where a kernel is a torch op, a Triton launch, or a stand-in for a compiled op.

Graphs do not share a memory pool here, and there is only one stream.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These copy a GPU's tensor to the host. For a CPU's tensor they never reach torch's dispatcher.
HOST_READS = ("tolist", "numpy", "cpu")

CustomOpRunner = Callable[[str, Callable[[], Any]], Any]


class HostReadError(RuntimeError):
    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} reads a device tensor on the host, which CUDA forbids during a graph's capture")


def _tensors(values: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _frozen(values: Any) -> Any:
    """Gives each tensor an alias, which stays at its address whatever becomes of the tensor."""

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if tensor.layout == torch.strided else tensor

    return tree_map_only(torch.Tensor, alias, values)


def mark_as_host(tensor: torch.Tensor) -> None:
    """Says that this tensor would lie in host memory on a machine with a GPU."""
    tensor.untyped_storage().lies_on_host = True


def _is_on_host(tensor: torch.Tensor) -> bool:
    """Takes memory that numpy shares for host memory too. torch marks such memory as not resizable."""
    storage = tensor.untyped_storage()
    return getattr(storage, "lies_on_host", False) or not storage.resizable()


@dataclass(frozen=True)
class _Launch:
    kernel: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: list[torch.Tensor]

    def replay(self) -> None:
        result = self.kernel(*self.args, **self.kwargs)
        if getattr(self.kernel, "namespace", None) == "c10d":  # A collective returns before it has finished.
            tree_leaves(result)[-1].wait()
        for output, computed in zip(self.outputs, _tensors(result), strict=False):
            if output.data_ptr() != computed.data_ptr():
                output.copy_(computed)


class Graph:
    """Takes the place of `torch.cuda.CUDAGraph`, within `emulation()`."""

    capturing: ClassVar["Graph | None"] = None

    def __init__(self) -> None:
        self.launches: list[_Launch] = []

    def capture_begin(self, pool: Any = None, **_: Any) -> None:
        if Graph.capturing:
            raise RuntimeError("another graph is being captured")
        Graph.capturing = self

    def capture_end(self) -> None:
        """Wipes the outputs, which were computed only to learn their shapes."""
        Graph.capturing = None
        for launch in self.launches:
            inputs = set(map(_address, _tensors((launch.args, launch.kwargs))))
            for output in launch.outputs:
                if _address(output) not in inputs:
                    output.untyped_storage().fill_(0)

    @torch.inference_mode()
    def replay(self) -> None:
        for launch in self.launches:
            launch.replay()

    def record(self, kernel: Callable[..., Any], args: Any, kwargs: Any, result: Any = None) -> None:
        with _not_capturing():
            self.launches.append(_Launch(kernel, _frozen(args), _frozen(kwargs), _frozen(_tensors(result))))


@contextmanager
def capture(graph: Graph, pool: Any = None, **_: Any) -> Iterator[None]:
    """Takes the place of `torch.cuda.graph`."""
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


@contextmanager
def _not_capturing() -> Iterator[None]:
    graph = Graph.capturing
    Graph.capturing = None
    try:
        yield
    finally:
        Graph.capturing = graph


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a graph record a stand-in whole, as it would record the compiled op. The stand-in may read its tensors.

    It does run during capture, since only that gives the shapes of its results.
    """

    @wraps(function)
    def run_or_record(*args: Any, **kwargs: Any) -> Any:
        graph = Graph.capturing
        if graph is None:
            return function(*args, **kwargs)
        with _not_capturing():
            result = function(*args, **kwargs)
        graph.record(function, args, kwargs, result)
        return result

    return run_or_record


def _has_device_mask(indices: Any) -> bool:
    return any(index.dtype == torch.bool and not _is_on_host(index) for index in _tensors(indices))


def _reads_on_host(op: Any, args: Any, kwargs: Any) -> bool:
    """Says whether CUDA would wait for this op's input, to return a Python value or to size the output."""
    name = op.overloadpacket.__name__
    if name == "index":
        return _has_device_mask(args[1])
    if name in ("index_put", "index_put_", "_index_put_impl_"):
        return _has_device_mask(args[1]) and args[2].numel() > 1  # torch turns a single value into a masked fill.
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _written_results(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns what an op that writes into its arguments would return, without running it."""
    names = [argument.name for argument in op._schema.arguments]
    values = dict(zip(names, args, strict=False)) | kwargs
    written = [values.get(argument.name) for argument in op._schema.arguments if argument.is_write]
    results = written[: len(op._schema.returns)]
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


class _Recorder(TorchDispatchMode):
    def __init__(self, run_custom_op: CustomOpRunner) -> None:
        super().__init__()
        self.run_custom_op = run_custom_op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        graph = Graph.capturing
        if graph is None:
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(COMPOSITE):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if op._defined_in_python:  # A graph keeps the kernels that such an op launches, and none of its Python.
            with self:
                return self.run_custom_op(op._schema.name, lambda: op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs))
        return self._capture_op(graph, op, args, kwargs)

    def _capture_op(self, graph: Graph, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        if name == "lift_fresh" or (inputs and all(map(_is_on_host, inputs)) and not name.startswith("new_")):
            result = op(*args, **kwargs)  # The host computes this once, and the graph never again.
            for tensor in _tensors(result):
                mark_as_host(tensor)
            return result
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if _reads_on_host(op, args, kwargs):
            raise HostReadError(op._schema.name)
        if op._schema.is_mutable:
            graph.record(op, args, kwargs)
            return _written_results(op, args, kwargs)
        result = op(*args, **kwargs)
        if "empty" in name:
            result.untyped_storage().fill_(0)  # Ops that run for their shapes must meet no wild index.
        else:
            graph.record(op, args, kwargs, result)
        return result


def _refused_during_capture(name: str) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if Graph.capturing and not _is_on_host(tensor):
            raise HostReadError(f"Tensor.{name}")
        return method(tensor, *args, **kwargs)

    return read


def _with_frozen_grid(executor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not callable(executor.grid):
        return executor
    own_kwargs = {name: value for name, value in kwargs.items() if name in executor.arg_names}
    arguments = inspect.signature(executor.fn).bind(*args, **own_kwargs)
    arguments.apply_defaults()
    frozen = copy(executor)
    frozen.grid = executor.grid(arguments.arguments)
    return frozen


def _recorded_during_capture(launch: Callable[..., None]) -> Callable[..., None]:
    def launch_or_record(executor: Any, *args: Any, **kwargs: Any) -> None:
        if Graph.capturing:
            Graph.capturing.record(launch, (_with_frozen_grid(executor, args, kwargs), *args), kwargs)
        else:
            launch(executor, *args, **kwargs)

    return launch_or_record


@contextmanager
def emulation(run_custom_op: CustomOpRunner = lambda name, run: run()) -> Iterator[None]:
    """Lets graphs be captured. They can be replayed afterwards, too.

    `run_custom_op` gets each op that is written in Python, by its name, and may take it out of the graph.
    """
    with ExitStack() as stack:
        for name in HOST_READS:
            stack.enter_context(patch.object(torch.Tensor, name, _refused_during_capture(name)))
        stack.enter_context(patch.object(GridExecutor, "__call__", _recorded_during_capture(GridExecutor.__call__)))
        stack.enter_context(_Recorder(run_custom_op))
        yield
