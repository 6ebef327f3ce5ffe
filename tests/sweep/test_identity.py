"""A stored cell is reused only while nothing that it was measured with has changed."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Cell, Extension
from harness.engine.build import PACKAGE, find_build
from harness.sweep import identity
from harness.sweep.identity import folder_name
from tests.replayed_sweep import ReplayedSweep

FILES = {
    "model/config.json": "{}",
    "model/pytorch_model.bin": "",
    "model/tokenizer.json": "",
    "model/.cache/download.lock": "",
    "linked/shard.pt": "",
    "tokenizer/tokenizer.model": "",
    "my draft/config.json": "",
    "adapter/adapter_model.bin": "",
    "chat.jinja": "",
    "downloads/blob": "",
    "tasks/task.yaml": "include: _shared\nprocess_results: !function utils.score\n",
    "tasks/_shared": "include: task.yaml\n",
    "tasks/utils.py": "",
    "inherited/patch.py": "",
    "inherited/sweep.log": "",
    "inherited/plugin/__init__.py": "",
    "inherited/plugin/configs/tuned.json": "",
}
IRRELEVANT = ("model/.cache/download.lock", "downloads/blob", "inherited/sweep.log")


def test_every_input_counts_and_no_output_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "inherited"))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("model/shards").symlink_to("../linked")
    Path("model/loop").symlink_to(".")
    args = ["--tokenizer", "tokenizer", "--chat-template=chat.jinja", "--lora-modules", "mine=adapter"]
    args += ["--speculative-config", json.dumps({"model": "my draft"}), "--download-dir", "downloads"]
    cell = Cell(str(tmp_path / "model"), "cpu", "tasks/task.yaml", args=tuple(args))
    before = folder_name("cell", cell)
    for name, text in FILES.items():
        Path(name).write_text(text + "\n")
        after = folder_name("cell", cell)
        assert (after == before) == (name in IRRELEVANT), name
        before = after


def test_weights_replaced_with_their_size_and_date(tmp_path):
    weights = tmp_path / "pytorch_model.bin"
    weights.write_text("old")
    cell = Cell(str(tmp_path), "cpu", "gsm8k")
    before, stat = folder_name("cell", cell), weights.stat()
    while weights.stat().st_ctime_ns == stat.st_ctime_ns:
        weights.write_text("new")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert folder_name("cell", cell) != before


@pytest.fixture
def package(tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "harness", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(identity, "PACKAGE", copy)
    return copy


def test_all_measuring_code_exists():
    assert all((PACKAGE / name).exists() for name in identity.MEASURING_CODE)


def test_one_process_that_sweeps_twice_sees_changed_code(cli, monkeypatch, tmp_path, package):
    monkeypatch.chdir(tmp_path)
    sweep = ReplayedSweep(cli, monkeypatch)
    assert (sweep(), sweep.launches) == (0, 3)
    (package / "engine" / "command.py").write_text("")
    assert (sweep(), sweep.launches) == (0, 3)


def test_one_process_sees_a_newly_installed_package(tmp_path):
    assert "added" not in find_build(None, str(tmp_path)).packages
    (tmp_path / "added-1.dist-info").mkdir()
    (tmp_path / "added-1.dist-info" / "METADATA").write_text("Name: added\nVersion: 1\n")
    assert find_build(None, str(tmp_path)).packages["added"] == "1"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages that the engine's Python imports from."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    build = replace(find_build(None), folder=tmp_path / "vllm", import_folders=(str(folder),))
    monkeypatch.setattr(identity, "find_build", lambda *_: build)
    return folder


def changes_with(cell, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("")
    before = folder_name("cell", cell)
    file.write_text("edited")
    return folder_name("cell", cell) != before


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "mine.kernels.Backend"},
        {"kv_connector": "mine.kernels.Connector"},
        {"args": ("--scheduler-cls=mine.kernels.Scheduler",)},
        {"allocator": "own", "extensions": (Extension("own", packages=("mine",)),)},
    ],
)
def test_an_edit_of_installed_code_that_the_cell_names(site, settings, monkeypatch):
    cell = Cell("org/model", "cpu", "gsm8k", **settings)
    assert changes_with(cell, site / "mine" / "kernels.py")
    assert not changes_with(cell, site / "other" / "kernels.py")
    before = folder_name("cell", cell)
    monkeypatch.setenv("MINE_FAST_PATH", "1")
    assert folder_name("cell", cell) != before


def test_an_edit_of_vllm_or_of_any_editable_install(site, tmp_path):
    checkout = tmp_path / "my checkout"
    (site / "plugin-1.dist-info").mkdir()
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    (site / "plugin-1.dist-info" / "direct_url.json").write_text(json.dumps(origin))
    cell = Cell("org/model", "cpu", "gsm8k")
    assert changes_with(cell, checkout / "src" / "plugin" / "kernels.py")
    assert changes_with(cell, tmp_path / "vllm" / "scheduler.py")
    assert not changes_with(cell, checkout / "notes.txt")


def test_a_checkout_that_is_installed_again_under_its_version(site):
    assert changes_with(Cell("org/model", "cpu", "gsm8k"), site / "plugin-1.dist-info" / "direct_url.json")


def test_the_variables_of_the_engines_libraries_count(site, monkeypatch):
    cell = Cell("org/model", "cpu", "gsm8k")
    counting = ("VLLM_A", "FLASHINFER_A", "KVCACHED_A", "PYTORCH_A", "TORCHINDUCTOR_A", "TRITON_A", "UCX_TLS")
    for name in (*counting, "CUDA_VISIBLE_DEVICES", "VLLM_API_KEY", "EDITOR"):
        before = folder_name("cell", cell)
        monkeypatch.setenv(name, "changed")
        assert (folder_name("cell", cell) != before) == (name in counting), name
