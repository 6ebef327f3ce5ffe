"""The versions and commits of the code that a cell's engine is about to run."""

import json
import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from harness.core.cell import Cell
from harness.core.source import Source
from harness.engine.build import PACKAGE, Build
from harness.engine.command import backend_name, serve_command
from harness.engine.git_state import git_state

OWN_PACKAGES = ("vllm", "harness")
# Finds top-level modules without importing them.
LOCATE = """
import importlib.util, json, sys
places = {}
for name in sys.argv[1:]:
    if spec := importlib.util.find_spec(name):
        places[name] = next(iter(spec.submodule_search_locations or [spec.origin]))
print(json.dumps(places))
"""


def _source(role: str, name: str, code: Path | None, package_version: str | None = None) -> Source:
    if code is None:
        return Source(role, name, package_version)
    state = git_state(code)
    return Source(role, name, package_version, state.commit, state.dirty)


def _own_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def _user_modules(cell: Cell) -> dict[str, str]:
    """The role of each top-level module that a class path or a YAML file names."""
    backend = backend_name(cell)
    paths = {backend: "backend"} if "." in backend else {}
    for extension in cell.extensions:
        role = "backend" if extension.name == cell.backend else "allocator"
        for path in (*extension.proof_modules, *extension.proof_worker, *extension.packages):
            paths.setdefault(path, role)
    modules: dict[str, str] = {}
    for path, role in paths.items():
        module = path.partition(":")[0].partition(".")[0].replace("-", "_")
        if module.isidentifier() and module not in OWN_PACKAGES:
            modules.setdefault(module, role)
    return modules


def _search_folders(cell: Cell) -> list[Path]:
    """The engine's PYTHONPATH, in order."""
    search_path = os.pathsep.join([serve_command(cell).env.get("PYTHONPATH", ""), os.getenv("PYTHONPATH", "")])
    folders = [Path(folder).absolute() for folder in search_path.split(os.pathsep) if folder]
    return list(dict.fromkeys(folders))


def _locate(modules: list[str], python: str | None, folders: list[Path]) -> dict[str, Path]:
    if not modules:
        return {}
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [python or sys.executable, "-P", "-c", LOCATE, *modules]
    try:
        run = subprocess.run(command, capture_output=True, env=env, timeout=60)
        places = json.loads(run.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return {}
    return {module: Path(place) for module, place in places.items() if place}


def sources_of(cell: Cell, build: Build) -> tuple[Source, ...]:
    """A folder on PYTHONPATH is listed unless code in it already is."""
    sources = [_source("vLLM", "", build.folder, build.version)]
    folders = _search_folders(cell)
    modules = _user_modules(cell)
    places = _locate(list(modules), cell.python, folders)
    for module, role in modules.items():
        package_version = build.packages.get(module.lower()) or build.packages.get(module.lower().replace("_", "-"))
        sources.append(_source(role, module, places.get(module), package_version))
    listed = {code.parent.resolve() for code in (build.folder, PACKAGE, *places.values())}
    for folder in folders:
        if folder.is_dir() and folder.resolve() not in listed:
            sources.append(_source("PYTHONPATH", folder.resolve().name, folder))
    sources.append(_source("kvharness", "", PACKAGE, _own_version("kvharness")))
    sources.append(Source("lm-eval", version=_own_version("lm_eval")))
    return tuple(sources)
