"""Finds the versions and commits of the code that a cell's engine is about to run. No remote is ever read."""

import json
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePath

from harness.core.cell import Cell
from harness.core.source import Source
from harness.engine.build import PACKAGE, Build, locate
from harness.engine.command import backend_name, serve_command
from harness.engine.stamps import CODE_SUFFIXES

OWN_PACKAGES = ("vllm", "harness")
SNAPSHOT_FILE = "kvharness-snapshot.json"
GIT_TIMEOUT_S = 60
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# A git hook exports these, and they would name its repository in place of the code's.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@dataclass(frozen=True)
class GitState:
    commit: str | None = None
    dirty: bool | None = None


def sources_of(cell: Cell, build: Build) -> tuple[Source, ...]:
    """Lists vLLM, the user's modules, each other folder on PYTHONPATH, and our own code."""
    sources = [_source("vLLM", "", build.folder, build.version)]
    python_path = serve_command(cell).env.get("PYTHONPATH", "")
    modules = _user_modules(cell)
    places = locate(modules, cell.python, python_path) if modules else {}
    for module, role in modules.items():
        package_version = build.packages.get(module.lower()) or build.packages.get(module.lower().replace("_", "-"))
        sources.append(_source(role, module, places.get(module), package_version))
    listed = {code.parent.resolve() for code in (build.folder, PACKAGE, *places.values())}
    for entry in os.pathsep.join([python_path, os.getenv("PYTHONPATH", "")]).split(os.pathsep):
        folder = Path(entry).resolve()
        if entry and folder.is_dir() and folder not in listed:
            listed.add(folder)
            sources.append(_source("PYTHONPATH", folder.name, folder))
    sources.append(_source("kvharness", "", PACKAGE, _own_version("kvharness")))
    sources.append(Source("lm-eval", version=_own_version("lm_eval")))
    return tuple(sources)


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
    """Returns the role of each top-level module that a class path or a YAML file names."""
    paths = {}
    for role, class_path in (("backend", backend_name(cell)), ("connector", cell.kv_connector)):
        if "." in class_path:
            paths[class_path] = role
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


def git_state(code: Path) -> GitState:
    for read in (snapshot_state, checkout_state, installed_state, built_state):
        state = read(code)
        if state.commit:
            return state
    return GitState()


def _git(folder: Path, *args: str) -> str | None:
    """Returns git's output, or None if git fails or is missing."""
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-C", str(folder), *args]
    try:
        run = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(run.stdout) if run.returncode == 0 else None


def _is_importable(file: PurePath) -> bool:
    """Tells code from logs, bytecode and the replay scripts in a run's folder."""
    return file.suffix in CODE_SUFFIXES and all(folder.isidentifier() for folder in file.parent.parts)


def _is_dirty(folder: Path) -> bool | None:
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    untracked = _git(folder, "ls-files", "-z", "--others", "--exclude-standard")
    if changed is None or untracked is None:
        return None
    return bool(changed) or any(_is_importable(PurePath(name)) for name in untracked.split("\0"))


def snapshot_state(code: Path) -> GitState:
    """Reads which checkout `verify --checkout` copied this code from."""
    with suppress(OSError, ValueError, TypeError):
        return GitState(**json.loads(code.with_name(SNAPSHOT_FILE).read_bytes()))
    return GitState()


def checkout_state(code: Path) -> GitState:
    """Reads the repository that tracks this file or folder. One that only encloses it says nothing about it."""
    code = code.resolve()
    folder = code if code.is_dir() else code.parent
    path_in_repository = _git(folder, "rev-parse", "--show-prefix")
    if path_in_repository is None or INSTALL_FOLDERS & set(PurePath(path_in_repository.strip()).parts):
        return GitState()
    is_tracked = _git(folder, "--literal-pathspecs", "ls-files", "--", str(code))
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not (is_tracked and commit):
        return GitState()
    return GitState(commit.strip(), _is_dirty(folder))


def installed_state(code: Path) -> GitState:
    """Reads the commit that an installer noted for a package from git (PEP 610)."""
    own_file = re.compile(f"^{re.escape(code.name)}[/,]", re.MULTILINE)
    for origin in code.parent.glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            commit = json.loads(origin.read_bytes())["vcs_info"]["commit_id"]
            if own_file.search(origin.with_name("RECORD").read_text("utf-8")):
                return GitState(str(commit))
    return GitState()


def built_state(package: Path) -> GitState:
    """Reads what setuptools-scm wrote into a wheel. A date in its version marks a build from changed sources."""
    try:
        text = (package / "_version.py").read_text("utf-8", errors="replace")
    except OSError:
        return GitState()
    commit = re.search(r"""(?:\+|commit_id = ['"])g([0-9a-f]{7,40})\b""", text)
    if not commit:
        return GitState()
    is_dated = re.search(r"[+.]d\d{8}\b", text)
    return GitState(commit[1], dirty=True if is_dated else None)
