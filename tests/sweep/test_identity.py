"""A stored cell is reused only while nothing that it was measured with has changed."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness.core.cell import Cell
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
