"""Runs all programs of a launch at once, for kernels that have one small program for each token.

A value that differs between programs gets a first axis for them. Its length is never a power of two, as a block's
sides always are. Where programs disagree on a branch, each side starts again by itself. So this suits only kernels
that never read what they store, and that have no atomics or scans.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps
from triton.runtime.interpreter import TensorHandle as Handle

from harness.plugin.interpreter.narrow_floats import POINTER

MIN_PROGRAMS = 3
PAGE_SHAPE = [128, 128]  # Programs that read different tiles of this shape part ways, so that each tile is read once.

builder = interpreter.interpreter_builder
modules: list[str] = []  # The kernels of these modules and packages run so.


class _Disagreement(Exception):
    """Carries the value of each program."""


def _varies(data: np.ndarray) -> bool:
    return data.ndim > 0 and len(data).bit_count() > 1


def _agreed(tensor: Any) -> Any:
    data = tensor.handle.data
    if (data != data[0]).any():
        raise _Disagreement(data)
    return data[0]


def _steps(start: Any, end: Any, step: Any) -> Iterator[Any]:
    while start < end:
        yield start
        start = start + step


def triton_range(*bounds: Any) -> Any:
    """Keeps programs together whose loops start at different places."""
    if len(bounds) == 3 and isinstance(bounds[0], tl.tensor) and _varies(bounds[0].handle.data):
        return _steps(*bounds)
    return range(*bounds)


def _run(kernel: Callable[..., None], arguments: dict[str, Any], programs: np.ndarray) -> None:
    """`programs` is [programs, 3]. A copy of the last one changes nothing, since it stores the same."""
    if len(programs) > 1 and not _varies(programs):
        programs = np.concatenate([programs, programs[-1:]])
    builder.grid_idx = programs.T
    try:
        kernel(**arguments)
    except _Disagreement as disagreement:
        (values,) = disagreement.args
        for value in np.unique(values):
            _run(kernel, arguments, np.unique(programs[values == value], axis=0))


def launch(executor: Any, *args: Any, **kwargs: Any) -> bool:
    """Says whether it has run the kernel."""
    if not executor.fn.__module__.startswith(tuple(modules)) or callable(executor.grid):
        return False
    grid = (*executor.grid, 1, 1)[:3]
    if np.prod(grid) < MIN_PROGRAMS:
        return False
    own_kwargs = {name: value for name, value in kwargs.items() if name in executor.arg_names}
    arguments = inspect.getcallargs(executor.fn, *args, **own_kwargs)
    for name in arguments.keys() - executor.constexprs:
        arguments[name] = interpreter._implicit_cvt(arguments[name])
    builder.set_grid_dim(*grid)
    _run(executor.fn, arguments, np.argwhere(np.ones(grid)))
    return True


def _where_it_varies(name: str, compute: Callable[..., np.ndarray], place: int = 0) -> None:
    """Gives a builder's method another way for the case that its operand at this place varies."""
    plain = getattr(InterpreterBuilder, name)

    def either(self: Any, *operands: Any) -> Any:
        handle = operands[place]
        if not _varies(handle.data):
            return plain(self, *operands)
        return Handle(compute(handle.data, *operands[:place], *operands[place + 1 :]), handle.dtype.scalar)

    setattr(InterpreterBuilder, name, either)


def _with_one_shape(name: str) -> None:
    """Lets a builder's method take operands of which only some vary."""
    plain = getattr(InterpreterBuilder, name)

    def broadcasting(self: Any, *operands: Any) -> Any:
        shape = max((each.data.shape for each in operands if type(each) is Handle), key=lambda s: (len(s), s))
        same = list(operands)
        for place, operand in enumerate(operands):
            if type(operand) is Handle and operand.data.shape != shape:
                same[place] = Handle(np.broadcast_to(operand.data, shape), operand.dtype)
        return plain(self, *same)

    setattr(InterpreterBuilder, name, broadcasting)


def _splat(scalars: np.ndarray, block: Any) -> np.ndarray:
    if scalars.dtype.kind in "iu" and (scalars == scalars[0]).all():
        return np.full(block.shape, scalars[0])
    return np.broadcast_to(scalars.reshape(-1, *[1] * len(block.shape)), (len(scalars), *block.shape))


def _broadcast(data: np.ndarray, shape: list[int]) -> np.ndarray:
    if list(shape) == PAGE_SHAPE and data.dtype == POINTER and (data[:, 0, 0] != data[0, 0, 0]).any():
        raise _Disagreement(data[:, 0, 0])
    return np.broadcast_to(data, (len(data), *shape))


def _block_addresses(pointer: Any, checked_axes: list[int]) -> tuple[Handle, Handle]:
    """Returns the addresses of a block pointer's elements, and which of them lie inside its tensor."""
    rank = len(pointer.block_shape)

    def by_program(scalar: Handle) -> np.ndarray:
        return scalar.data.reshape(-1, *[1] * rank) if _varies(scalar.data) else scalar.data

    element_bytes = pointer.base.get_element_ty().primitive_bitwidth // 8
    addresses = by_program(pointer.base)
    is_inside = np.array(True)
    for axis, size in enumerate(pointer.block_shape):
        places = by_program(pointer.offsets[axis]) + np.arange(size).reshape(size, *[1] * (rank - 1 - axis))
        addresses = addresses + (element_bytes * places * by_program(pointer.strides[axis])).astype(POINTER)
        if axis in checked_axes:
            is_inside = is_inside & (places >= 0) & (places < by_program(pointer.shape[axis]))
    addresses, is_inside = np.broadcast_arrays(addresses, is_inside)
    return Handle(addresses, pointer.base.dtype.scalar), Handle(is_inside, tl.int1)


def _patch_reductions() -> None:
    reduce = ReduceOps.apply_impl
    to_tensor = ReduceOps.to_tensor

    def reduce_each(reduction: Any, operands: Any) -> Any:
        data = operands[0].handle.data
        if _varies(data):
            axis = reduction.axis
            reduction.axis = tuple(range(1, data.ndim)) if axis is None else axis % (data.ndim - 1) + 1
        return reduce(reduction, operands)

    def to_tensor_of_each(reduction: Any, data: Any, dtype: Any) -> Any:
        if not _varies(np.asarray(data)):
            return to_tensor(reduction, data, dtype)
        first = to_tensor(reduction, data[0], dtype)
        return tl.tensor(Handle(data.astype(first.handle.data.dtype), first.handle.dtype), first.type)

    ReduceOps.apply_impl = reduce_each
    ReduceOps.to_tensor = to_tensor_of_each


def install(*names: str) -> None:
    """Call it before any launch: the shortcuts keep the builder's methods that they have recorded."""
    modules.extend(names)
    _patch_interpreter()


@cache
def _patch_interpreter() -> None:
    InterpreterBuilder.create_get_program_id = lambda self, axis: Handle(
        np.array(self.grid_idx[axis], np.int32, ndmin=1), tl.int32
    )
    _where_it_varies("create_splat", _splat, place=1)
    _where_it_varies("create_expand_dims", lambda data, axis: np.expand_dims(data, axis + 1))
    _where_it_varies("create_broadcast", _broadcast)
    _where_it_varies("create_reshape", lambda data, shape, _: data.reshape(len(data), *shape))
    for name in ("create_masked_load", "create_masked_store", "create_join"):
        _with_one_shape(name)
    interpreter.BlockPointerHandle.materialize_pointers = _block_addresses
    _patch_reductions()
    tl.tensor.__bool__ = lambda tensor: tensor.type.is_block() or bool(_agreed(tensor))
    tl.tensor.__index__ = lambda tensor: int(_agreed(tensor))
