"""Prepares this process's Triton, and keeps the names of the kernels that it runs."""

import inspect
from functools import cache, partial
from typing import Any

import numpy as np
from triton.runtime import interpreter

from harness.plugin import lines
from harness.plugin.interpreter import language, lockstep, narrow_floats, shortcuts

launched: set[str] = set()


def _constexprs(kernel: Any) -> list[int]:
    """Lists the places of a kernel's constant parameters, as a compiled kernel does."""
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [place for place, parameter in enumerate(parameters) if "constexpr" in str(parameter.annotation)]


def _name(kernel: Any) -> str:
    """Adds the module to a name that many kernels have."""
    if kernel.__name__ == "kernel":
        return f"{kernel.__module__.rpartition('.')[2]}.kernel"
    return kernel.__name__


@cache
def install() -> None:
    """Call before any kernel's module is imported: some bind `tl.exp` and the like to names of their own."""
    narrow_floats.install()
    language.install()
    shortcuts.install()
    interpreter.InterpretedFunction.constexprs = property(_constexprs)
    launch_in_turn = interpreter.GridExecutor.__call__

    def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        if not lockstep.launch(executor, *args, **kwargs):
            launch_in_turn(executor, *args, **kwargs)

    def launch_and_note(executor: Any, *args: Any, **kwargs: Any) -> None:
        launched.add(_name(executor.fn))
        switches = [name for name, value in kwargs.items() if value is True]
        with np.errstate(all="ignore"):  # Masked lanes divide by zero, as on a GPU.
            lines.launch_sampled((executor.fn, *switches), partial(launch, executor, *args, **kwargs))

    interpreter.GridExecutor.__call__ = launch_and_note
