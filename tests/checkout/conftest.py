import subprocess

import pytest

from benchmarks.checkout import GIT


class Repository:
    def __init__(self, root):
        self.root = root
        root.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        return subprocess.run([*GIT, *words], cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(text.encode())

    def commit(self, files):
        self.write(files)
        self.git("add", ".")
        self.git("commit", "--message=A change")
        return self.git("rev-parse", "HEAD")

    def state(self):
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in self.root.rglob("*")}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Repository(tmp_path / "my répo")


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
