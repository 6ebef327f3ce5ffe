"""What is known of an engine's Python and of this machine without importing vLLM."""

import ast
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from harness.engine.devices import visible_gpus
from harness.engine.stamps import code_stamp
from harness.plugin.settings import SUPPORTED_VLLM
from harness.util.errors import UsageError
from harness.util.installation import install_command

PACKAGE = Path(__file__).parents[1]
DESCRIBE = """
import importlib.metadata, importlib.util, json, sys
spec = importlib.util.find_spec("vllm")
described = [distribution.metadata for distribution in importlib.metadata.distributions()]
installed = {fields["Name"].lower(): fields["Version"] for fields in described if fields["Name"]}
print(json.dumps([spec and spec.origin, installed, sys.path]))
"""


@dataclass(frozen=True)
class Build:
    folder: Path
    packages: dict[str, str]
    import_folders: tuple[str, ...] = ()  # The `sys.path` of the engine's Python.

    @property
    def version(self) -> str:
        return self.packages.get("vllm", "unknown")

    @property
    def supported(self) -> bool:
        return ".".join(self.version.split(".")[:2]) in SUPPORTED_VLLM

    def _parsed(self, file: str) -> ast.AST:
        path = self.folder / file
        return ast.parse(path.read_bytes() if path.exists() else "")

    def variable_names(self) -> list[str]:
        """Every VLLM_* name in vLLM's own list. It ignores any other without failing."""
        names = []
        for node in ast.walk(self._parsed("envs.py")):
            if isinstance(node, ast.Dict):
                names += [str(key.value) for key in node.keys if isinstance(key, ast.Constant)]
        return [name for name in names if name.startswith("VLLM_")]

    def cache_dtypes(self) -> list[str]:
        for node in ast.walk(self._parsed("config/cache.py")):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "CacheDType":
                return [str(part.value) for part in ast.walk(node) if isinstance(part, ast.Constant)]
        return []

    def backend_names(self) -> list[str]:
        for node in ast.walk(self._parsed("v1/attention/backends/registry.py")):
            if isinstance(node, ast.ClassDef) and node.name == "AttentionBackendEnum":
                return [ast.unparse(line.targets[0]) for line in node.body if isinstance(line, ast.Assign)]
        return []


def _describe(python: str | None, python_path: str) -> Build:
    env = os.environ | ({"PYTHONPATH": python_path} if python_path else {})
    try:
        run = subprocess.run([python or sys.executable, "-P", "-c", DESCRIBE], capture_output=True, env=env, timeout=60)
        origin, packages, import_folders = json.loads(run.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"engine.python={python} is not a working Python 3.11 or later ({error})") from error
    if not origin:
        remedy = "install it there" if python else f"set engine.python, or run: {install_command('vllm')}"
        raise UsageError(f"{python or 'this Python'} has no vLLM; {remedy}")
    return Build(Path(origin).parent, packages, tuple(import_folders))


def _change_times(folders: Iterable[str]) -> dict[str, int | None]:
    """Installing or removing a package changes the time of its folder."""
    times: dict[str, int | None] = dict.fromkeys(folders)
    for folder in times:
        with suppress(OSError):
            times[folder] = Path(folder).stat().st_mtime_ns
    return times


_described: dict[tuple[str | None, str], tuple[Build, dict[str, int | None]]] = {}


@lru_cache(maxsize=0)  # Holds nothing. Callers may use `cache_clear`.
def find_build(python: str | None, python_path: str | None = None) -> Build:
    """`python_path` is the cell's PYTHONPATH, which may put a checkout of vLLM first."""
    key = (python, os.pathsep.join(filter(None, [python_path, os.getenv("PYTHONPATH")])))
    if key in _described:
        build, times = _described[key]
        if _change_times(times) == times:
            return build
    build = _describe(*key)
    _described[key] = (build, _change_times(build.import_folders))
    return build


@lru_cache(maxsize=0)  # Holds nothing. Callers may use `cache_clear`.
def source_stamp(folder: Path) -> str:
    """Changes whenever code under `folder` does, so that a patched build never reuses a stored cell."""
    return code_stamp(folder)


def gpus() -> tuple[str, ...]:
    """The names of the visible NVIDIA GPUs."""
    return tuple(gpu.name for gpu in visible_gpus())


def hardware(kind: str) -> str:
    if kind == "gpu" and gpus():
        return gpus()[0]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return f"{name or platform.machine()}, {len(os.sched_getaffinity(0))} cores"
