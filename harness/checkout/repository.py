"""Reads a working tree and its base from git. It runs only commands that write nothing."""

import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from harness.engine.sources import REPOSITORY_VARIABLES
from harness.util.errors import UsageError

# A local main comes last, since it may hold the very commits that are to be tested.
MAIN_BRANCHES = ("upstream/main", "upstream/master", "origin/HEAD", "origin/main", "origin/master", "main", "master")
NOT_SERVED = (
    *("test", "tests", "doc", "docs", "examples", "benchmarks", "scripts", "tools", "build", "venv"),
    *("setup.py", "conftest.py", "noxfile.py"),
)
COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".inl", ".pyx", ".rs", ".cmake")
PROSE_SUFFIXES = (".md", ".rst", ".pyi", ".pyc")
VLLM_MARK = "vllm/__init__.py"


def _git(folder: Path, *args: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in REPOSITORY_VARIABLES}
    command = ["git", "--no-optional-locks", "-C", str(folder), *args]
    try:
        run = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError as error:
        raise UsageError("--checkout needs git, which is not on PATH") from error
    if run.returncode:
        cause = os.fsdecode(run.stderr).strip().removeprefix("fatal: ")
        raise UsageError(f"--checkout {folder}: {cause}")
    return run.stdout


def _git_line(folder: Path, *args: str) -> str | None:
    try:
        return os.fsdecode(_git(folder, *args)).strip()
    except UsageError:
        return None


def _root(folder: Path) -> Path:
    """Finds the top of vLLM's repository, or the folder that holds a plugin's packages."""
    if not folder.is_dir():
        raise UsageError(f"--checkout {folder}: no such folder")
    top = Path(os.fsdecode(_git(folder, "rev-parse", "--show-toplevel")).removesuffix("\n"))
    if (top / VLLM_MARK).exists():
        return top
    folder = folder.resolve()
    while folder != top and (folder / "__init__.py").exists():
        folder = folder.parent
    return folder


def _merge_base(root: Path, revision: str | None) -> str:
    for name in MAIN_BRANCHES if revision is None else [revision]:
        commit = _git_line(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if commit is None:
            continue
        if base := _git_line(root, "merge-base", "HEAD", commit):
            return base
        raise UsageError(f"HEAD and {name} have no commit in common. A shallow clone needs `git fetch --unshallow`")
    if revision is None:
        raise UsageError(f"{root} has no branch main or master; name the base with --base")
    raise UsageError(f"--base {revision}: {root} has no such commit")


def _blobs(root: Path, commit: str) -> dict[str, str]:
    """Returns the id of each file of a commit, without its submodules."""
    blobs = {}
    for row in os.fsdecode(_git(root, "ls-tree", "-r", "-z", commit)).split("\0")[:-1]:
        facts, _, name = row.partition("\t")
        _, kind, blob = facts.split()
        if kind == "blob":
            blobs[name] = blob
    return blobs


def _differs(root: Path, name: str, blob: str | None) -> bool:
    path = root / name
    if blob is None or not os.path.lexists(path) or (path.is_dir() and not path.is_symlink()):
        return True
    content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
    algorithm = "sha1" if len(blob) == 40 else "sha256"
    for stored in (content, content.replace(b"\r\n", b"\n")):
        if hashlib.new(algorithm, b"blob %d\0%b" % (len(stored), stored)).hexdigest() == blob:
            return False
    return True


def _changed_since(root: Path, blobs: dict[str, str], files: set[str]) -> list[str]:
    return [name for name in sorted(files | blobs.keys()) if _differs(root, name, blobs.get(name))]


@dataclass(frozen=True)
class Checkout:
    """Holds a working tree as it was read. Names are relative to `root`."""

    root: Path
    head: str
    base: str
    is_dirty: bool
    files: frozenset[str]  # Tracked or untracked, and not ignored.
    changed: tuple[str, ...]  # Since the base. Deleted files are among them.
    base_blobs: dict[str, str]

    @classmethod
    def read(cls, folder: Path, revision: str | None) -> Self:
        root = _root(folder)
        head = _git_line(root, "rev-parse", "--verify", "HEAD")
        if head is None:
            raise UsageError(f"--checkout {folder} has no commit yet, so there is no base to compare with")
        base = _merge_base(root, revision)
        listed = os.fsdecode(_git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"))
        files = set()
        for name in listed.split("\0"):
            if (root / name).is_file() or (root / name).is_symlink():
                files.add(name)
        base_blobs = _blobs(root, base)
        changed = _changed_since(root, base_blobs, files)
        if not changed:
            raise UsageError(f"the working tree is the same as its base, {base[:12]}. Name an earlier one with --base")
        is_dirty = head == base or bool(_changed_since(root, _blobs(root, head), files))
        return cls(root, head, base, is_dirty, frozenset(files), tuple(changed), base_blobs)

    @property
    def is_vllm(self) -> bool:
        return VLLM_MARK in self.files

    def import_path(self, name: str) -> str | None:
        """Returns where a file lies on PYTHONPATH, or None if it is no part of what an engine imports."""
        if self.is_vllm:
            return name if name.startswith("vllm/") else None
        path = PurePosixPath(name.removeprefix("src/"))
        top = path.parts[0]
        if top in NOT_SERVED or top.startswith("test_") or not top.removesuffix(".py").isidentifier():
            return None
        if path.suffix == ".py" and not all(folder.isidentifier() for folder in path.parent.parts):
            return None  # Such as the replay script of an earlier run.
        return str(path)

    def modules(self) -> dict[str, bytes]:
        """Reads the working tree's Python files, by their import paths."""
        modules = {}
        for name in self.files:
            if name.endswith(".py") and (path := self.import_path(name)) and (self.root / name).is_file():
                modules[path] = (self.root / name).read_bytes()
        return modules

    def base_of_changed_modules(self) -> dict[str, bytes | None]:
        """Reads what the changed Python files held at the base. A new one has None."""
        modules: dict[str, bytes | None] = {}
        for name in self.changed:
            if name.endswith(".py") and (path := self.import_path(name)):
                blob = self.base_blobs.get(name)
                modules[path] = _git(self.root, "cat-file", "blob", blob) if blob else None
        return modules

    @property
    def changed_compiled(self) -> list[str]:
        names = []
        for name in self.changed:
            if name.endswith((*COMPILED_SUFFIXES, "CMakeLists.txt")) and name.partition("/")[0] not in NOT_SERVED:
                names.append(name)
        return names

    @property
    def changed_data(self) -> list[str]:
        """Lists the changed files in packages that are neither code nor prose, such as a kernel's tuning table."""
        packages = {name.rpartition("/")[0] + "/" for name in self.files if name.endswith("/__init__.py")}
        names = []
        for name in self.changed:
            is_data = not name.endswith((".py", *COMPILED_SUFFIXES, *PROSE_SUFFIXES))
            if is_data and name.startswith(tuple(packages)) and self.import_path(name):
                names.append(name)
        return names
