"""Holds the search that every reduction of a failure uses."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
F = TypeVar("F")


def minimise(failure: F, parts: Callable[[F], Sequence[T]], attempt: Callable[[F, list[T]], F | None]) -> F:
    """Drops halves of the parts, then quarters and so on, until no single part can go. This is delta debugging."""
    size = max(len(parts(failure)) // 2, 1)
    start = 0
    shrank = False
    while items := list(parts(failure)):
        if start < len(items):
            if smaller := attempt(failure, items[:start] + items[start + size :]):
                failure = smaller
                shrank = True
            else:
                start += size
        elif size > 1 or shrank:  # Without a later part, an earlier one may no longer be needed.
            size = max(min(size // 2, len(items)), 1)
            start = 0
            shrank = False
        else:
            break
    return failure
