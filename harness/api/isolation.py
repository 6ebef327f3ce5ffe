"""Runs a command inside someone else's process, such as a notebook's, and leaves that process as it was."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# The environment, Hydra's state and matplotlib's settings belong to the whole process.
_one_at_a_time = threading.RLock()


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


@contextmanager
def _event_loop_set_aside() -> Iterator[None]:
    """Lets `asyncio.run` work while the caller's loop waits for us.

    A worker thread would allow that too, but Ctrl-C reaches only the main thread, and it has to stop the engines.
    These are the hooks that asyncio exports for other event loops.
    """
    import asyncio

    loop = asyncio._get_running_loop()
    if loop is None:
        yield
        return
    task = asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


@contextmanager
def _hydra_set_aside() -> Iterator[None]:
    """Sets aside the caller's own Hydra, which can be initialised only once at a time."""
    from hydra.core.global_hydra import GlobalHydra

    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers


@contextmanager
def isolated() -> Iterator[None]:
    """Restores the environment afterwards: libraries set variables, and `diagnose` moves secrets there."""
    with _one_at_a_time, ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        if "asyncio" in sys.modules:
            stack.enter_context(_event_loop_set_aside())
        if "hydra" in sys.modules:
            stack.enter_context(_hydra_set_aside())
        yield
