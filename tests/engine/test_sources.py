import json
import subprocess
from dataclasses import replace

import pytest

from harness.core.cell import Cell, Extension
from harness.engine.build import Build
from harness.engine.sources import GitState, git_state, sources_of

CELL = Cell("model", "cpu", "gsm8k")


def git(folder, *args):
    command = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org", *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", "--all")
    git(folder, "commit", "--no-gpg-sign", "--message", "work")
    return git(folder, "rev-parse", "HEAD")


@pytest.mark.parametrize(
    ("file", "dirty"),
    [
        ("mine/__init__.py", True),
        ("mine/kernels/new.py", True),
        ("mine/__pycache__/x.pyc", False),
        ("mine/runs/verify/cells/sdpa-b16-1234/replay/replay.py", False),
    ],
)
def test_only_changed_or_new_code_makes_a_checkout_dirty(tmp_path, file, dirty):
    package = write(tmp_path / "mine" / "__init__.py").parent
    commit = commit_all(tmp_path)
    write(tmp_path / file, "x = 1")
    assert git_state(package) == GitState(commit, dirty)


@pytest.mark.parametrize(("place", "committed"), [("env/lib/site-packages", True), ("wheels", False)])
def test_a_repository_that_only_encloses_the_code_lends_no_commit(tmp_path, place, committed):
    write(tmp_path / "notes.txt")
    commit_all(tmp_path)
    package = write(tmp_path / place / "vllm" / "__init__.py").parent
    if committed:
        commit_all(tmp_path)
    assert git_state(package) == GitState()


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("version = '0.30.0'\n__commit_id__ = commit_id = 'gced6857af'", GitState("ced6857af")),
        ("version = '0.30.1.dev3+g12ab34cd5.d20260301'", GitState("12ab34cd5", True)),
        ("version = '0.30.0'\ncommit_id = None", GitState()),
    ],
)
def test_a_wheel_states_its_own_commit(tmp_path, text, state):
    assert git_state(write(tmp_path / "vllm" / "_version.py", text).parent) == state


def test_an_install_from_git_gives_its_commit_to_its_own_modules(tmp_path):
    origin = {"url": "https://example.org/pool.git", "vcs_info": {"vcs": "git", "commit_id": "abc1234"}}
    write(tmp_path / "pool-1.dist-info" / "direct_url.json", json.dumps(origin))
    write(tmp_path / "pool-1.dist-info" / "RECORD", "pool/__init__.py,,\n")
    assert git_state(write(tmp_path / "pool" / "__init__.py").parent) == GitState("abc1234")
    assert git_state(write(tmp_path / "poo.py")) == GitState()


def test_each_way_of_naming_a_users_code_is_recorded(tmp_path, monkeypatch):
    commits = {}
    for file in ("a/vllm/__init__.py", "b/my_backend.py", "c/src/my_pool/patch.py", "d/helper.py"):
        write(tmp_path / file, f"raise SystemExit('{file} was imported')")
        commits[file[0]] = commit_all(tmp_path / file[0])
    git(tmp_path / "b", "remote", "add", "origin", "https://example.org/private.git")
    write(tmp_path / "b" / "my_backend.py", "changed = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "d"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "a" / ".git"))
    pool = Extension("pool", python_path=(str(tmp_path / "c" / "src"),), proof_modules=("my_pool.patch", "absent"))
    cell = replace(CELL, backend="my_backend.Mine", env={"PYTHONPATH": str(tmp_path / "b")}, extensions=(pool,))

    sources = sources_of(cell, Build(tmp_path / "a" / "vllm", {"vllm": "0.30.0"}))

    assert [(source.role, source.name, source.commit, source.dirty) for source in sources[:5]] == [
        ("vLLM", "", commits["a"], False),
        ("backend", "my_backend", commits["b"], True),
        ("allocator", "my_pool", commits["c"], False),
        ("allocator", "absent", None, None),
        ("PYTHONPATH", "d", commits["d"], False),
    ]
    assert "example.org" not in repr(sources)
