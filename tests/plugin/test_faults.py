"""Faults in a real vLLM server: caught, diagnosed and replayed."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from harness.cases.verification import Engines
from harness.config.grid import literal
from harness.diagnose.main import run_diagnosis
from harness.diagnose.pasted.command import read_command
from harness.diagnose.sources import source_of_cell, source_of_command

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def padded(sweep):
    return sweep("name=padded", "fault=padded-page-stride", "padding=none,align")


@pytest.mark.long
def test_reproduce_kernel_block_size_with_a_trained_model(tmp_path):
    quick = ["platform=cpu", "limit=2", "accuracy.max_tokens=16", "accuracy.shots=1", "probes.max_tour_tokens=0"]
    quick += ["tracer.enabled=false", "probes.copy_tokens=4"]
    command = [
        sys.executable,
        "-m",
        "harness",
        "reproduce",
        "kernel-block-size",
        *quick,
        literal("runs_dir", "my runs"),
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "27547" in run.stdout
    status = json.loads((tmp_path / "reports" / "reproduce-kernel-block-size" / "status.json").read_text())
    assert status["status"] == "regression"


def test_padded_page_stride_is_dormant_without_padding_and_caught_with_it(padded):
    assert [cell.verdict.status for cell in padded.cells] == ["pass", "pass", "regression"]


def test_a_cell_is_diagnosed_and_its_bundle_serves_git_bisect(padded, launchers, tmp_path):
    source = replace(source_of_cell(padded.cells[2].directory), tracer=None)
    found = run_diagnosis(source, Engines(launchers, tmp_path, say=print), 600)
    assert (found["suspects"][0]["kind"], found["requests"]) == ("padded-page-stride", 1)
    assert (found["settings"], found["needs"][0]) == (["KVHARNESS_PADDING=align"], "padding")
    assert len(found["prompt"].split()) <= 16, "the prompt was not shortened"

    def replay(**env):
        return subprocess.run([sys.executable, tmp_path / "replay.py"], env=os.environ | env).returncode

    assert (replay(), replay(VLLM="false")) == (1, 125)
    case = json.loads((tmp_path / "case.json").read_text())
    del case["env"]["KVHARNESS_FAULT"]
    (tmp_path / "case.json").write_text(json.dumps(case))
    assert replay(VLLM_API_KEY="mine", KVHARNESS_FAULT="layout-swap") == 0


@pytest.mark.long
def test_a_command_line_is_reduced_against_a_reference_of_its_own(tiny_model, launchers, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    pasted = read_command(
        f"KVHARNESS_PLATFORM=cpu KVHARNESS_FAULT=stale-rewind VLLM_API_KEY=sk-hush-hush vllm serve {tiny_model} "
        "--dtype float32 --max-num-seqs 9 --api-key sk-hush-hush"
    )
    source = replace(source_of_command(pasted.command), tracer=None)
    found = run_diagnosis(source, Engines(launchers, tmp_path, say=print, secrets=pasted.secrets), 600)
    assert (found["suspects"][0]["kind"], found["settings"]) == ("stale-rewind", ["KVHARNESS_FAULT=stale-rewind"])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) > 4 and not any(b"hush" in path.read_bytes() for path in files)


def test_a_passing_cell_has_nothing_to_diagnose(padded, cli):
    code, _, error = cli("diagnose", padded.cells[1].directory)
    assert (code, "no wrong answers" in error) == (2, True)
