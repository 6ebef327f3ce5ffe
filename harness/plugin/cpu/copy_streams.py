"""Stands in for the CUDA streams, events and batched copy that vLLM's offloading uses.

A copy happens as late as CUDA may do it: when its event is waited for, or after it has been polled for some steps.
Code that reuses a block or reads it before then gets the wrong bytes every time.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

POLLS_A_COPY_TAKES = 8

_polls = 0
_current: list["Stream"] = []


class _Copy:
    def __init__(self, pages: list[tuple[int, int, int]]) -> None:
        self.pages = pages
        self.due = _polls + POLLS_A_COPY_TAKES
        self.done = False

    def finish(self) -> None:
        if not self.done:
            for source, destination, size in self.pages:
                ctypes.memmove(destination, source, size)
        self.done = True


class Stream:
    def __init__(self) -> None:
        self.copies: list[_Copy] = []

    def wait_stream(self, compute: Any) -> None:
        """Does nothing, since the model's kernels have ended by the time they return."""

    def wait_event(self, event: "Event") -> None:
        self.copies += event.copies


class ComputeStream(Stream):
    """Runs the model's kernels, which start at once on a CPU. So what they wait for has to end now."""

    def wait_event(self, event: "Event") -> None:
        event.synchronize()


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self.copies: list[_Copy] = []

    def record(self, stream: Stream) -> None:
        stream.copies = [copy for copy in stream.copies if not copy.done]
        self.copies = list(stream.copies)

    def synchronize(self) -> None:
        for copy in self.copies:
            copy.finish()

    def query(self) -> bool:
        global _polls
        if any(not copy.done and copy.due > _polls for copy in self.copies):
            _polls += 1
            return False
        self.synchronize()
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 0.0


def current_stream() -> Stream:
    return _current[-1] if _current else ComputeStream()


@contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    _current.append(chosen)
    try:
        yield
    finally:
        _current.pop()


def swap_blocks_batch(sources: torch.Tensor, destinations: torch.Tensor, sizes: torch.Tensor, **_: Any) -> None:
    """Queues copies between addresses. As in CUDA, the addresses are read now and the bytes later."""
    pages = zip(sources.tolist(), destinations.tolist(), sizes.tolist(), strict=True)
    _current[-1].copies.append(_Copy(list(pages)))
