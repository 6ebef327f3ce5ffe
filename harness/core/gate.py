"""The absolute thresholds of one of vLLM's own accuracy tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    """`minimums` are the lowest passing scores, by filter. They hold for `model`, asked as the file asks.

    `departures` are the keys in which a run left that protocol. `unchecked` are the file's further conditions.
    """

    file: str
    model: str
    minimums: dict[str, float]
    departures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
