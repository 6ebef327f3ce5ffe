"""Turns bad arguments and bad paths into a UsageError."""

import errno
import inspect
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from harness.util.errors import UsageError, choose
from harness.verdict.records import Rules

P = ParamSpec("P")
R = TypeVar("R")
StrPath = str | os.PathLike[str]

BAD_PATH = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def is_bad_path(error: OSError) -> bool:
    """Tells a user's bad path from a failure of the machine, such as a full disk."""
    return isinstance(error, BAD_PATH) or error.errno in (errno.ENAMETOOLONG, errno.ELOOP)


def _validated(parameter: inspect.Parameter, value: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return value
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except ValidationError as error:  # Its own text would show the value, which may be a secret.
        raise UsageError(f"{parameter.name}: {error.errors()[0]['msg']}, not this {type(value).__name__}") from None


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Holds named arguments to their annotations. Those that do not fit, and unusable paths, raise UsageError."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{function.__name__}: {error}") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _validated(bound.signature.parameters[name], value)
        try:
            return function(*bound.args, **bound.kwargs)
        except OSError as error:
            if is_bad_path(error):
                raise UsageError(str(error)) from error
            raise

    return call


def as_path(value: StrPath) -> Path:
    """Checks a path and expands `~`, which no shell has done for a Python caller."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise UsageError(f"expected a path, not this {type(value).__name__}")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def verdict_rules(margin: float, require: str) -> Rules:
    if not 0 < margin <= 100:
        raise UsageError(f"--margin {margin}: expected points above 0, at most 100")
    require = choose("require", require, ("any", "accuracy"))
    return Rules(margin_points=margin, require_accuracy=require == "accuracy")
