"""Lets one process at a time write to a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from harness.util.errors import UsageError


class FolderBusy(UsageError):
    """Another process holds the folder, and the files that go with it."""


def is_locked(path: Path) -> bool:
    lock = path / ".lock"
    try:
        if lock.exists():
            FileLock(lock).acquire(timeout=0).lock.release()
    except Timeout:
        return True
    except OSError:  # A folder that is read-only to us.
        return False
    return False


@contextmanager
def locked_folder(path: Path, refusal: str) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise FolderBusy(refusal) from error
    with lock:
        yield
