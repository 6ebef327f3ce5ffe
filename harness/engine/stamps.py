"""Makes short digests that change when files do, from sizes and times, so that no weights have to be read."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path

from harness.util.files import digest

CODE_SUFFIXES = (".py", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".safetensors")
Stamp = Callable[[Path], str]

_remembered: ContextVar[dict[tuple[Stamp, Path], str]] = ContextVar("remembered")


@contextmanager
def stamps_remembered() -> Iterator[None]:
    """Looks at each path only once within the block: a grid has up to 2,000 cells, and vLLM as many files."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def _rememberable(stamp: Stamp) -> Stamp:
    @wraps(stamp)
    def remembered_stamp(path: Path) -> str:
        stamps = _remembered.get({})
        if (stamp, path) not in stamps:
            stamps[stamp, path] = stamp(path)
        return stamps[stamp, path]

    return remembered_stamp


def _is_our_output(file_names: list[str]) -> bool:
    """Recognises a run's or a report's folder, which every sweep changes."""
    return "run.json" in file_names or {"status.json", "junit.xml"} <= set(file_names)


def _walk(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walks through symbolic links too, and skips hidden names, bytecode and our own output."""
    visited: set[str] = set()
    for parent, folders, files in os.walk(root, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited or (visited and _is_our_output(files)):
            folders.clear()
            continue
        visited.add(real_parent)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield parent, folders, [name for name in files if not name.startswith(".")]


def _stats(paths: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in sorted(paths):
        with suppress(OSError):
            yield path, os.stat(path)  # noqa: PTH116


@_rememberable
def code_stamp(root: Path) -> str:
    """Stamps a file, or every file of the packages in a folder and the source files beside them."""
    paths = [str(root)] if root.is_file() else []
    package_folders = set()
    for parent, folders, files in _walk(root):
        if "__init__.py" in files or str(Path(parent).parent) in package_folders:
            package_folders.add(parent)
        else:  # Such as the working directory, where logs come and go.
            folders[:] = [name for name in folders if name.isidentifier()]
            files = [name for name in files if name.endswith(CODE_SUFFIXES)]
        paths += [f"{parent}/{name}" for name in files]
    return digest([(path, stat.st_size, stat.st_mtime_ns) for path, stat in _stats(paths)])


@_rememberable
def data_stamp(root: Path) -> str:
    """Stamps a file, or a folder's files. It enters only a model's, tokenizer's or adapter's subfolders.

    The inode's change time also shows weights that were replaced with their size and date preserved.
    """
    paths = [str(root)] if root.is_file() else []
    has_config = any(path.name.lower().endswith("config.json") for path in root.glob("*"))
    for parent, folders, files in _walk(root):
        paths += [f"{parent}/{name}" for name in files]
        if not has_config:
            folders.clear()
    return digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in _stats(paths)])
