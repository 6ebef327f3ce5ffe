"""`verify --checkout`, up to the start of an engine."""

import json
import os
from pathlib import Path

import pytest

import kvharness
from harness.checkout.block import without_paths
from harness.checkout.repository import Checkout
from harness.checkout.snapshot import tree_layout, write_snapshot
from harness.engine.build import Build
from harness.engine.sources import GitState, git_state

pytestmark = pytest.mark.usefixtures("own_cache")
VLLM = {"vllm/__init__.py": "", "vllm/a.py": "def f():\n    return 1\n", "csrc/a.cu": "int a;\n"}


def test_a_comment_passes_at_once_and_nothing_is_written_into_the_checkout(repository, cli, monkeypatch):
    base = repository.commit(VLLM)
    repository.write(
        {"vllm/a.py": "def f():\r\n    return 1  # One.\r\n", "csrc/a.cu": "int a;\r\n", "tests/t.py": "x = 1"}
    )
    before = repository.state()
    monkeypatch.chdir(repository.root / "vllm")
    code, out, _ = cli("verify", "--checkout", ".", "--seed", "3", "--json")
    block = json.loads(out)["markdown"]
    assert code == 0 and repository.state() == before
    assert f"kvharness verify --checkout . --base {base[:12]} tracer.seed=3" in block and "uncommitted" in block


@pytest.mark.parametrize(
    ("files", "words", "cause"),
    [
        ({}, [], "the same as its base"),
        ({"vllm/a.py": "def f(:\n"}, [], "vllm/a.py, line 1"),
        ({"vllm/new.py": "\nreturn 1"}, [], "vllm/new.py, line 2"),
        ({"csrc/a.cu": "int b;"}, [], "engine.python="),
        ({"vllm/a.py": "def f():\n    return 2\n"}, [], "far from the installed vLLM"),
        ({"README.md": ""}, ["--base", "nowhere"], "no such commit"),
        ({"README.md": ""}, ["--base=--all"], "no such commit"),
        ({"README.md": ""}, ["block_sise=1"], "block_size"),
        ({"README.md": ""}, ["--checkout", "missing"], "no such folder"),
        ({"README.md": ""}, ["--checkout", "."], "not a git repository"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_no_earlier_block(repository, cli, files, words, cause):
    repository.commit(VLLM)
    repository.write(files)
    block = Path("reports/checkout/pull-request.md")
    block.parent.mkdir(parents=True)
    block.write_text("pass")
    code, _, error = cli("verify", "--checkout", repository.root, *words)
    assert code == 2 and cause in error and not block.exists()


def test_the_base_is_the_merge_base_and_a_remote_main_comes_first(repository):
    first = repository.commit(VLLM)
    second = repository.commit({"vllm/b.py": ""})
    repository.git("switch", "--create", "fix")
    repository.commit({"vllm/c.py": ""})
    repository.git("switch", "main")
    repository.commit({"vllm/later.py": ""})
    repository.git("switch", "fix")
    checkout = Checkout.read(repository.root, None)
    assert (checkout.base, checkout.changed, checkout.is_dirty) == (second, ("vllm/c.py",), False)
    repository.git("update-ref", "refs/remotes/origin/main", first)
    assert Checkout.read(repository.root, None).changed == ("vllm/b.py", "vllm/c.py")


def test_a_snapshot_has_the_checkouts_python_and_the_wheels_build(repository, tmp_path):
    shared = {f"vllm/same{number}.py": "" for number in range(3)}
    head = repository.commit(VLLM | shared | {"vllm/gone.py": ""})
    built = {"vllm/_C.so": "", "vllm/_version.py": "", "vllm/third_party/x.py": ""}
    for name, text in (VLLM | shared | built | {"vllm/gone.py": "", "vllm/stale.py": ""}).items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    (repository.root / "vllm/gone.py").unlink()

    def snapshot(text):
        repository.write({"vllm/new.py": text})
        os.utime(repository.root / "vllm/new.py", (0, 0))
        checkout = Checkout.read(repository.root, None)
        layout = tree_layout(checkout, checkout.modules(), Build(tmp_path / "site" / "vllm", {}), None)
        return write_snapshot(layout, checkout.head, checkout.is_dirty)

    one, other = snapshot("x = 1"), snapshot("x = 2")
    names = {str(path.relative_to(one)) for path in one.glob("vllm/**/*.*")}
    assert names == {"vllm/__init__.py", "vllm/a.py", "vllm/new.py", *shared, *built}
    assert [(each / "vllm/new.py").read_text() for each in (one, other)] == ["x = 1", "x = 2"]
    assert git_state(one / "vllm") == GitState(head, dirty=True)


def test_a_plugins_cells_run_its_snapshot_even_if_its_yaml_names_the_checkout(repository):
    repository.commit({"mine.yaml": "class: mine.Backend\npython_path: [src]\n"})
    repository.write({"src/mine.py": "class Backend:\n    def f(self):\n        return 1\n"})
    with pytest.raises(kvharness.UsageError, match="Name yours with backend="):
        kvharness.verify(checkout=repository.root, dry_run=True)
    planned = kvharness.verify(checkout=repository.root, backend=repository.root / "mine.yaml", dry_run=True)
    assert {"16", "48"} <= set(planned.cells.block_size)
    assert all("/checkouts/" in command and "répo" not in command for command in planned.cells.command)


def test_the_block_keeps_no_path_of_this_machine(tmp_path):
    text = f"{tmp_path}/my repo/a.yaml, {tmp_path}/kvharness/checkouts/0a/vllm/x.py:3 {tmp_path}/bin/python /v1/models"
    assert without_paths(text, tmp_path / "my repo") == "./a.yaml, vllm/x.py:3 PATH_TO/python /v1/models"
