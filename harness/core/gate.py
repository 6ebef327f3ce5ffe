"""Describes the absolute thresholds of one of vLLM's own accuracy tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    """Holds the lowest passing score under each filter, for `model` asked as the file asks.

    `departures` are the keys in which a run left that protocol. `unchecked` are the file's other
    conditions.
    """

    file: str
    model: str
    minimums: dict[str, float]
    departures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
