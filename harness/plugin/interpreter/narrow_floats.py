"""bfloat16 and fp8 for Triton's interpreter.

It keeps them as unsigned integers and computes on the bits, with no error. Here they get numpy dtypes of their own.
"""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

NARROW = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
    "fp8e4b8": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "fp8e5b16": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
ORDINARY = (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, "fp16", "fp32", "fp64")
NUMPY_DTYPES = {name: interpreter._get_np_dtype(tl.dtype(name)) for name in ORDINARY} | NARROW
POINTER = np.dtype(np.uint64)


def numpy_dtype(triton_type: Any) -> np.dtype:
    scalar = triton_type.scalar
    return POINTER if scalar.is_ptr() else NUMPY_DTYPES[scalar.name]


def convert(values: np.ndarray, _: Any, target_type: Any, rounding: Any) -> np.ndarray:
    """To the nearest even number, unless a kernel asks for `rtz`. A GPU's fp8 saturates, where numpy's overflows."""
    target = numpy_dtype(target_type)
    if target.itemsize == 1:
        largest = float(ml_dtypes.finfo(target).max)
        values = np.clip(values.astype(np.float32), -largest, largest)
    nearest = values.astype(target)
    if rounding != interpreter._ir.ROUNDING_MODE.RTZ:
        return nearest
    rounded_away = np.abs(nearest.astype(np.float64)) > np.abs(values.astype(np.float64))
    return (nearest.view(f"u{target.itemsize}") - rounded_away).view(target)


def _constant(triton_type: Any) -> Any:
    def get(_: Any, value: float) -> Any:
        return interpreter.TensorHandle(convert(np.array([value], np.float32), None, triton_type, None), triton_type)

    return get


def _dot(_: Any, left: Any, right: Any, accumulator: Any, *__: Any) -> Any:
    """Products and sums are exact to float32 at least, as on tensor cores."""
    dtype = accumulator.data.dtype
    wide = np.float32 if dtype == np.float16 else dtype
    total = left.data.astype(wide, copy=False) @ right.data.astype(wide, copy=False) + accumulator.data
    return interpreter.TensorHandle(total.astype(dtype, copy=False), accumulator.dtype.scalar)


def _sum(reduction: Any, terms: Any) -> Any:
    """A GPU adds in a tree. Added one by one in 16 bits, the small terms of a long sum would all be lost."""
    values = terms.handle.data
    if terms.dtype.is_floating() and values.itemsize < 4:
        values = values.astype(np.float32)
    return reduction.to_tensor(values.sum(axis=reduction.axis, keepdims=reduction.keep_dims), terms.dtype)


def install() -> None:
    interpreter._get_np_dtype = numpy_dtype
    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.get_bf16 = _constant(tl.bfloat16)
    interpreter.InterpreterBuilder.get_fp8e4nv = _constant(tl.float8e4nv)
    interpreter.InterpreterBuilder.get_fp8e5 = _constant(tl.float8e5)
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.ReduceOps.sum = _sum
