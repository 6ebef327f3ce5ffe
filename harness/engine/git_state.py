"""The commit that some Python code came from. No remote is ever read."""

import json
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from harness.engine.stamps import CODE_SUFFIXES

GIT_TIMEOUT_S = 60
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# A git hook exports these, and they would name its repository in place of the code's.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


@dataclass(frozen=True)
class GitState:
    commit: str | None = None
    dirty: bool | None = None


def _git(folder: Path, *args: str) -> str | None:
    """None if git fails or is missing."""
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-C", str(folder), *args]
    try:
        run = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(run.stdout) if run.returncode == 0 else None


def _is_importable(file: PurePath) -> bool:
    """Logs, bytecode and the replay scripts in a run's folder are not."""
    return file.suffix in CODE_SUFFIXES and all(folder.isidentifier() for folder in file.parent.parts)


def _is_dirty(folder: Path) -> bool | None:
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    untracked = _git(folder, "ls-files", "-z", "--others", "--exclude-standard")
    if changed is None or untracked is None:
        return None
    return bool(changed) or any(_is_importable(PurePath(name)) for name in untracked.split("\0"))


def checkout_state(code: Path) -> GitState:
    """Of a module's file or a folder. A repository that only encloses the code says nothing about it."""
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
    """Of a top-level module or package that was installed from git, as its installer noted it (PEP 610)."""
    own_file = re.compile(f"^{re.escape(code.name)}[/,]", re.MULTILINE)
    for origin in code.parent.glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            commit = json.loads(origin.read_bytes())["vcs_info"]["commit_id"]
            if own_file.search(origin.with_name("RECORD").read_text("utf-8")):
                return GitState(str(commit))
    return GitState()


def built_state(package: Path) -> GitState:
    """What setuptools-scm wrote into a wheel. A date in its version marks a build from changed sources."""
    try:
        text = (package / "_version.py").read_text("utf-8", errors="replace")
    except OSError:
        return GitState()
    commit = re.search(r"""(?:\+|commit_id = ['"])g([0-9a-f]{7,40})\b""", text)
    if not commit:
        return GitState()
    is_dated = re.search(r"[+.]d\d{8}\b", text)
    return GitState(commit[1], dirty=True if is_dated else None)


def git_state(code: Path) -> GitState:
    for read in (checkout_state, installed_state, built_state):
        state = read(code)
        if state.commit:
            return state
    return GitState()
