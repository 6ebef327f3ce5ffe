"""Makes Triton's interpreter faster, and changes no result.

For each operation of each program, it checks types, promotes and broadcasts again, and only then calls numpy through
its builder. Those calls follow from the operands' types alone, as for the compiler. So they are recorded once.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle as Handle

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "gt", "ge", "lt", "le", "eq", "ne")
RECORDED = {
    *(f"__{side}{name}__" for name in ARITHMETIC for side in ("", "r")),
    *("__neg__", "__getitem__", "to", "cast", "arange", "full", "where", "minimum", "maximum", "exp", "dot"),
    *("load", "store"),
}

Tensor = tl.tensor
semantic = interpreter.interpreter_semantic
builder = interpreter.interpreter_builder


class _NotPlain(Exception):
    """An operand that is neither a tensor nor a plain constant, such as a block pointer."""


def _signature(operand: Any) -> Any:
    """All that Triton's checks can see of an operand."""
    kind = type(operand)
    if kind is Tensor:
        if type(operand.handle) is not Handle:
            raise _NotPlain
        facts = operand.type.__dict__
        return facts.get("signature") or facts.setdefault("signature", f"tensor of {operand.type}")
    if kind is int or operand is None:
        return operand
    if kind is tl.constexpr:
        return kind, _signature(operand.value)
    if kind is tuple or kind is list:
        return tuple(map(_signature, operand))
    if kind is slice:
        return kind, _signature(operand.start), _signature(operand.stop), _signature(operand.step)
    if kind in (bool, float, str, tl.dtype):
        return repr(operand)
    raise _NotPlain


class _Recording:
    """Takes the builder's place for one operation. Values are numbered: its tensors first, then each call's result."""

    def __init__(self, handles: list[Handle]) -> None:
        self.values = handles
        self.calls: list[tuple[Callable[..., Any], list[Any], list[tuple[int, int]]]] = []

    def number(self, value: Any) -> int | None:
        return next((number for number, known in enumerate(self.values) if known is value), None)

    def __getattr__(self, name: str) -> Any:
        method = getattr(builder, name)
        if not callable(method):
            return method

        def call(*arguments: Any) -> Any:
            result = method(*arguments)
            numbers = enumerate(map(self.number, arguments))
            variables = [(place, number) for place, number in numbers if number is not None]
            if variables:  # Otherwise the result is a constant, which later calls keep among their arguments.
                constants = list(arguments)
                for place, _ in variables:
                    constants[place] = None
                self.calls.append((method, constants, variables))
                self.values.append(Handle.__new__(Handle) if result is None else result)
            return result

        return call

    def replayer(self, result: Any) -> Callable[[list[Handle]], Any]:
        calls = self.calls
        result_number = self.number(result.handle)
        facts = dict(vars(result))

        def replay(values: list[Handle]) -> Any:
            for method, constants, variables in calls:
                arguments = constants.copy()
                for place, number in variables:
                    arguments[place] = values[number]
                values.append(method(*arguments))
            tensor = Tensor.__new__(Tensor)
            tensor.__dict__.update(facts)
            if result_number is not None:
                tensor.handle = values[result_number]
            return tensor

        return replay


def _distinct(operands: Any) -> Iterator[Any]:
    """In `x * x` a recording could not tell the operands apart."""
    for operand in operands:
        if type(operand) is Tensor:
            operand = Tensor(copy(operand.handle), operand.type)
        yield operand


def _recorded(operation: Callable[..., Any]) -> Callable[..., Any]:
    replayers: dict[Any, Callable[[list[Handle]], Any]] = {}

    def record(signature: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = list(_distinct(args))
        kwargs = dict(zip(kwargs, _distinct(kwargs.values()), strict=True))
        recording = _Recording([each.handle for each in (*args, *kwargs.values()) if type(each) is Tensor])
        semantic.builder = recording
        try:
            result = operation(*args, **kwargs, _semantic=semantic)
        finally:
            semantic.builder = builder
        if type(result) is Tensor:
            replayers[signature] = recording.replayer(result)
        return result

    def run(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        if semantic.builder is not builder:  # A part of the operation that is being recorded.
            return operation(*args, **kwargs, _semantic=semantic)
        operands = (*args, *kwargs.values()) if kwargs else args
        try:
            signature = (*map(_signature, operands), *kwargs)
        except _NotPlain:
            return operation(*args, **kwargs, _semantic=semantic)
        replay = replayers.get(signature)
        if replay is None:
            return record(signature, args, kwargs)
        return replay([operand.handle for operand in operands if type(operand) is Tensor])

    return run


def install() -> None:
    # Triton drops the outcome of these checks unless it is debugging.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_operation = interpreter._patch_attr

    def patch_with_recording(owner: Any, name: str, operation: Any, *rest: Any) -> None:
        if name in RECORDED and owner in (tl, tl.core, tl.math, Tensor):
            setattr(owner, name, _recorded(operation))
        else:
            patch_operation(owner, name, operation, *rest)

    # It would patch its language at every launch and call. No kernel is compiled in this process, so once is enough.
    interpreter._patch_attr = patch_with_recording
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
