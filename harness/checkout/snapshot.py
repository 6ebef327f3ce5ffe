"""Lays a checkout's Python over the installed package's compiled parts, in a folder for PYTHONPATH.

The engines run this copy. So nothing is written into the checkout, and it can be edited while they run.
"""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from harness.checkout.repository import Checkout
from harness.engine.build import Build, locate
from harness.engine.sources import SNAPSHOT_FILE
from harness.util.errors import UsageError
from harness.util.files import digest

# A build of vLLM writes or vendors these Python files, so that only the wheel has them.
GENERATED = ("_version.py", "third_party/", "vllm_flash_attn/")
LEAST_SHARE_OF_EQUAL_FILES = 0.3
KEPT_SNAPSHOTS = 20

Layout = dict[str, bytes | Path]  # Each file's contents, or the file that it links to.


def cache_folder() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvharness")


def _files_of(package: Path) -> dict[str, Path]:
    files = {}
    for path in package.rglob("*"):
        if path.is_file() and path.parent.name != "__pycache__":
            files[path.relative_to(package.parent).as_posix()] = path
    return files


def _is_generated(name: str) -> bool:
    return name.partition("/")[2].startswith(GENERATED)


def _refuse_another_version(layout: Layout, wheel: dict[str, Path], build: Build) -> None:
    names = [name for name in layout.keys() | wheel.keys() if name.endswith(".py") and not _is_generated(name)]
    equal = [name for name in names if isinstance(layout.get(name), Path)]
    if len(equal) < LEAST_SHARE_OF_EQUAL_FILES * len(names):
        raise UsageError(
            f"the checkout is far from the installed vLLM {build.version}: only {len(equal):,} of {len(names):,} "
            "Python files are the same, so the compiled parts would not fit. "
            "Name a Python whose vLLM is near it, with engine.python="
        )


def tree_layout(checkout: Checkout, modules: dict[str, bytes], build: Build, python: str | None) -> Layout:
    """Takes all that git knows from the checkout, and what a build adds from the installed packages."""
    packages = {name.partition("/")[0] for name in modules if "/" in name}
    installed = _files_of(build.folder) if checkout.is_vllm else {}
    if not checkout.is_vllm:
        for package in packages:  # An extension that was built in place.
            installed |= _files_of(checkout.root / package) | _files_of(checkout.root / "src" / package)
        for folder in locate(packages, python, None).values():
            installed = _files_of(folder) | installed

    layout: Layout = {}
    for name, path in installed.items():
        if _is_generated(name) or not name.endswith(".py"):
            layout[name] = path
    for name in checkout.changed:
        layout.pop(checkout.import_path(name) or "", None)
    for name in checkout.files:
        place = checkout.import_path(name) or ""
        if place.partition("/")[0] in packages and not name.endswith(".pyc"):
            layout[place] = checkout.root / name
    layout |= modules

    if checkout.is_vllm and not build.folder.resolve().is_relative_to(checkout.root / "vllm"):
        for name, source in modules.items():  # A link keeps the wheel's bytecode, which takes long to compile.
            if name in installed and installed[name].read_bytes() == source.replace(b"\r\n", b"\n"):
                layout[name] = installed[name]
        _refuse_another_version(layout, installed, build)
    return layout


def _write_files(layout: Layout, folder: Path) -> None:
    for name, content in layout.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
            continue
        path.symlink_to(content)
        if name.endswith(".py") and (bytecode := Path(cache_from_source(str(content)))).exists():
            (path.parent / "__pycache__").mkdir(exist_ok=True)
            (path.parent / "__pycache__" / bytecode.name).symlink_to(bytecode)


def write_snapshot(layout: Layout, commit: str, is_dirty: bool) -> Path:
    """Returns a folder that is named by its contents, so that two working trees never share one."""
    layout = layout | {SNAPSHOT_FILE: json.dumps({"commit": commit, "dirty": is_dirty}).encode()}
    contents = {}
    for name, content in sorted(layout.items()):
        contents[name] = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else str(content)
    snapshots = cache_folder() / "checkouts"
    snapshots.mkdir(parents=True, exist_ok=True)
    folder = snapshots.resolve() / digest(contents)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=snapshots, prefix=".") as unfinished:
            _write_files(layout, Path(unfinished, "tree"))
            with suppress(OSError):  # Another run may have written the same meanwhile.
                Path(unfinished, "tree").rename(folder)
    os.utime(folder)
    oldest_first = sorted(snapshots.glob("[!.]*"), key=lambda each: each.stat().st_mtime)
    for old in oldest_first[:-KEPT_SNAPSHOTS]:
        shutil.rmtree(old, ignore_errors=True)
    return folder
