"""Spreads a function over a few cores, where this process can safely fork."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
MAX_WORKERS = 4
CHUNK = 4

_function: Callable[[Any], Any]


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)


def _cores() -> int:
    """A lock that another thread holds at the fork would stay held in the child."""
    safe = sys.platform == "linux" and threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if safe else 1


@contextmanager
def forked_map(function: Callable[[T], R], items: Sequence[T]) -> Iterator[Iterator[R]]:
    """As `map`. Workers begin on entry and are gone on exit. Items and results are pickled, the function is not."""
    workers = min(_cores(), MAX_WORKERS, len(items) // CHUNK)
    if workers < 2:
        yield map(function, items)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    try:
        yield pool.map(_call, items, chunksize=CHUNK)
    finally:
        pool.shutdown(cancel_futures=True)
