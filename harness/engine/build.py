"""Describes an engine's Python and this machine, without importing vLLM."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.engine.devices import visible_gpus
from harness.plugin.settings import SUPPORTED_VLLM
from harness.util.errors import UsageError
from harness.util.installation import install_command

PACKAGE = Path(__file__).parents[1]
DESCRIBE = """
import importlib.metadata, importlib.util, json, sys
spec = importlib.util.find_spec("vllm")
described = [distribution.metadata for distribution in importlib.metadata.distributions()]
installed = {fields["Name"].lower(): fields["Version"] for fields in reversed(described) if fields["Name"]}
print(json.dumps([spec and spec.origin, installed, sys.path]))
"""
LOCATE = """
import importlib.util, json, sys
places = {}
for name in sys.argv[1:]:
    if spec := importlib.util.find_spec(name):
        places[name] = next(iter(spec.submodule_search_locations or [spec.origin]))
print(json.dumps(places))
"""
PYTHON_FAILURES = (OSError, ValueError, IndexError, subprocess.TimeoutExpired)


class NoVllm(UsageError):
    """The engine's Python works, but has no vLLM."""


@dataclass(frozen=True)
class Build:
    """Describes an installed vLLM. Its lists of names come from its source, and are empty if that has moved."""

    folder: Path
    packages: dict[str, str]
    import_folders: tuple[str, ...] = ()  # The `sys.path` of the engine's Python.

    @property
    def version(self) -> str:
        return self.packages.get("vllm", "unknown")

    @property
    def supported(self) -> bool:
        return ".".join(self.version.split(".")[:2]) in SUPPORTED_VLLM

    @property
    def is_newer(self) -> bool:
        """Says whether it is past the newest supported version, whose adapter is then tried."""
        return _release(self.version) > max(map(_release, SUPPORTED_VLLM))

    def variable_names(self) -> list[str]:
        """Lists vLLM's variables. It ignores any other VLLM_* name without failing."""
        return re.findall(r'^    "(VLLM_\w+)":', _source(self.folder, "envs.py"), re.MULTILINE)

    def cache_dtypes(self) -> list[str]:
        return _literals(_source(self.folder, "config/cache.py"), "CacheDType")

    def backend_names(self) -> list[str]:
        registry = _source(self.folder, "v1/attention/backends/registry.py")
        members = registry.partition("class AttentionBackendEnum")[2].partition("\nclass ")[0]
        return re.findall(r"^    ([A-Z]\w*) = ", members, re.MULTILINE)

    def flag_names(self) -> list[str]:
        """Lists vLLM's flags without their dashes. The API server's are the fields of its dataclasses."""
        of_server = _source(self.folder, "entrypoints/*/cli_args.py")
        of_engine = _source(self.folder, "engine/arg_utils.py")
        names = re.findall(r'"--([a-z][a-z0-9_-]*)"', of_engine + of_server)
        names += re.findall(r"^    ([a-z]\w*): ", of_server, re.MULTILINE)
        return sorted({name.replace("_", "-") for name in names})

    def connector_names(self) -> list[str]:
        factory = _source(self.folder, "distributed/kv_transfer/kv_connector/factory.py")
        return re.findall(r'register_connector\(\s*"(\w+)"', factory)

    def speculation_methods(self) -> list[str]:
        return sorted(set(_literals(_source(self.folder, "config/speculative.py"), r"\w+Types|SpeculativeMethod")))


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@cache
def _source(folder: Path, pattern: str) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in folder.glob(pattern))


def _literals(source: str, names: str) -> list[str]:
    """Lists the strings of each `Literal` type whose name matches the pattern `names`."""
    bodies = re.findall(rf"^(?:{names}) = Literal\[([^\]]*)\]", source, re.MULTILINE)
    return re.findall(r'"(\w+)"', "".join(bodies))


def _with_inherited_path(python_path: str | None) -> str:
    return os.pathsep.join(filter(None, [python_path, os.getenv("PYTHONPATH")]))


def _ask_python(python: str | None, python_path: str, script: str, *args: str) -> Any:
    """Runs a script in the engine's Python, and returns the JSON that it prints last."""
    command = [python or sys.executable, "-P", "-c", script, *args]
    run = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": python_path}, timeout=60)
    return json.loads(run.stdout.splitlines()[-1])


def locate(modules: Iterable[str], python: str | None, python_path: str | None) -> dict[str, Path]:
    """Finds the file or folder of each top-level module that the engine's Python has. None of them is imported."""
    found = {}
    with suppress(*PYTHON_FAILURES):
        for module, place in _ask_python(python, _with_inherited_path(python_path), LOCATE, *modules).items():
            if place:
                found[module] = Path(place)
    return found


def _describe(python: str | None, python_path: str) -> Build:
    try:
        origin, packages, import_folders = _ask_python(python, python_path, DESCRIBE)
    except PYTHON_FAILURES as error:
        raise UsageError(f"engine.python={python} is not a working Python 3.11 or later ({error})") from error
    if not origin and python:
        raise NoVllm(f"{python} has no vLLM; install it there")
    if not origin:
        raise NoVllm(f"this Python has no vLLM; set engine.python, or run: {install_command('vllm')}")
    return Build(Path(origin).parent, packages, tuple(import_folders))


def _change_times(folders: Iterable[str]) -> dict[str, int | None]:
    """Reads each folder's time, which changes when a package is installed or removed."""
    times: dict[str, int | None] = dict.fromkeys(folders)
    for folder in times:
        with suppress(OSError):
            times[folder] = Path(folder).stat().st_mtime_ns
    return times


_described: dict[tuple[str | None, str], tuple[Build, dict[str, int | None]]] = {}


def find_build(python: str | None, python_path: str | None = None) -> Build:
    """Describes the vLLM that a Python imports. `python_path` may put a checkout first."""
    key = (python, _with_inherited_path(python_path))
    if key in _described:
        build, times = _described[key]
        if _change_times(times) == times:
            return build
    build = _describe(*key)
    _described[key] = (build, _change_times(build.import_folders))
    return build


def gpus() -> tuple[str, ...]:
    """Names the visible NVIDIA GPUs."""
    return tuple(gpu.name for gpu in visible_gpus())


def hardware(kind: str) -> str:
    if kind == "gpu" and gpus():
        return gpus()[0]
    name = platform.machine()
    with suppress(OSError):
        if model := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = model[1].strip()
    return f"{name}, {len(os.sched_getaffinity(0))} cores"
