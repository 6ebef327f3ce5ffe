"""The search that every reduction of a failure uses."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
F = TypeVar("F")


def minimise(failure: F, parts: Callable[[F], Sequence[T]], attempt: Callable[[F, list[T]], F | None]) -> F:
    """Delta debugging: drops halves, then quarters, and so on, until no single part can go."""
    size = max(len(parts(failure)) // 2, 1)
    while size:
        start = 0
        while start < len(parts(failure)):
            items = list(parts(failure))
            if smaller := attempt(failure, items[:start] + items[start + size :]):
                failure = smaller
            else:
                start += size
        size = min(size // 2, len(parts(failure)))
    return failure
