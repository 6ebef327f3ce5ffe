"""Where Triton's interpreter reads a kernel otherwise than its compiler does, or cannot run it."""

import ast
from collections.abc import Callable
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import autotuner, interpreter

from harness.plugin.interpreter.lockstep import triton_range

# In the interpreter, every function of libdevice returns None.
LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "rint")},
    "erf": interpreter.np_erf_fp32,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "fast_log2f": np.log2,
    "pow": np.power,
}


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def apply(first: Any, *others: Any) -> Any:
        arrays = [interpreter.interpreter_semantic.to_tensor(each).handle.data for each in (first, *others)]
        result = function(*arrays).astype(arrays[0].dtype)
        return tl.tensor(interpreter.TensorHandle(result, first.dtype), first.type)

    return apply


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def triton_logic(operator: str, *operands: Callable[[], Any]) -> Any:
    """`and`, `or` and `not` work on each element. Python's would take a whole block for true."""
    if operator == "Not":
        value = operands[0]()
        return value.__not__() if _is_block(value) else not value
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == (operator == "Or"):
            return value
    if not tensors:
        return value
    return reduce(tl.tensor.logical_or if operator == "Or" else tl.tensor.logical_and, tensors)


class _ElementwiseLogic(ast.NodeTransformer):
    def _call(self, operator: ast.AST, operands: list[ast.expr]) -> ast.expr:
        no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        deferred = [ast.Lambda(no_arguments, self.visit(operand)) for operand in operands]
        name = ast.Name(triton_logic.__name__, ast.Load())
        return ast.Call(name, [ast.Constant(type(operator).__name__), *deferred], [])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._call(node.op, node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self._call(node.op, [node.operand]) if isinstance(node.op, ast.Not) else self.generic_visit(node)


class _Rewriter(interpreter.ASTTransformer):
    def visit_For(self, node: ast.For) -> ast.AST:
        """A loop's counter is a tensor to the compiler and an int here. Assigning it makes it one."""
        counter = ast.unparse(node.target)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range":
            node.iter.func = ast.Name(triton_range.__name__, ast.Load())
        if any(isinstance(each, ast.Attribute) and ast.unparse(each.value) == counter for each in ast.walk(node)):
            node.body.insert(0, ast.Assign([ast.Name(counter, ast.Store())], ast.Name(counter, ast.Load())))
        return self.generic_visit(ast.fix_missing_locations(node))

    def visit_Module(self, node: ast.Module) -> ast.AST:
        return self.generic_visit(_ElementwiseLogic().visit(node))


def _take_bool_arguments() -> None:
    as_argument = interpreter._implicit_cvt

    def as_argument_or_bool(value: Any) -> Any:
        if isinstance(value, bool):
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
        return as_argument(value)

    interpreter._implicit_cvt = as_argument_or_bool


def _let_grids_set_arguments() -> None:
    """The grid function of vLLM's causal convolution puts tensors among the kernel's arguments."""
    construct = interpreter.GridExecutor.__init__

    def construct_with_conversion(executor: Any, *args: Any, **kwargs: Any) -> None:
        construct(executor, *args, **kwargs)
        grid_of = executor.grid

        def grid_and_conversion(arguments: dict[str, Any]) -> Any:
            grid = grid_of(arguments)
            for name, value in arguments.items():
                if hasattr(value, "data_ptr") and name not in executor.constexprs:
                    arguments[name] = interpreter._implicit_cvt(value)
            return grid

        if callable(grid_of):
            executor.grid = grid_and_conversion

    interpreter.GridExecutor.__init__ = construct_with_conversion


def install() -> None:
    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, _elementwise(function))
    interpreter.triton_logic = triton_logic  # The interpreter lends its own globals to each kernel.
    interpreter.triton_range = triton_range
    interpreter.FunctionRewriter.ast_transformer = _Rewriter()
    _take_bool_arguments()
    _let_grids_set_arguments()
    # `tl.maximum` and `tl.minimum` skip a NaN.
    interpreter.InterpreterBuilder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    interpreter.InterpreterBuilder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    # With nothing to time, an autotuner takes its last configuration. Those of vLLM's kernels are quicker to interpret.
    times = count(0, -1)
    autotuner.Autotuner._bench = lambda *_, **__: [next(times)]
    autotuner.Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
