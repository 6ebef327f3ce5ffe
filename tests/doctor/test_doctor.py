import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants

from harness.util import installation

SMI = """#!/bin/sh
if [ $# = 0 ]; then echo "CUDA Version: {}"; else printf '%s, GPU-a, 1.2, NVIDIA H100\\n' 0 1; fi
"""


@pytest.fixture
def doctor(cli):
    def run(*flags):
        code, output, _ = cli("doctor", "--json", *flags)
        found = json.loads(output)
        assert code == 0
        return {finding["name"]: finding for finding in found["findings"]}, found["can_run"]

    return run


@pytest.fixture
def other_python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    return tmp_path / "env" / "bin" / "python"


def test_this_environment_can_sweep(cli):
    code, output, _ = cli("doctor")
    assert (code, "which the plugin supports" in output) == (0, True)
    assert "compare, check, report, history, plan" in output.partition("Can run:")[2]


def test_another_python_without_vllm_and_with_an_unknown_one(doctor, other_python):
    findings, can_run = doctor("--python", other_python)
    assert (findings["vllm"]["state"], can_run["sweep platform=cpu"], can_run["compare"]) == ("missing", False, True)
    assert str(other_python) in findings["vllm"]["fix"] and "vllm==" in findings["vllm"]["fix"]

    (site,) = other_python.parents[1].glob("lib/*/site-packages")
    for name, text in {"vllm/__init__.py": "", "vllm-0.9.dist-info/METADATA": "Name: vllm\nVersion: 0.9"}.items():
        (site / name).parent.mkdir()
        (site / name).write_text(text)
    findings, can_run = doctor("--python", other_python.with_name("python3"))
    assert (findings["vllm"]["state"], can_run["sweep platform=cpu"]) == ("note", False)
    assert findings["vllm"]["detail"].startswith("0.9; the plugin supports")

    newer = (site / "vllm-0.9.dist-info").rename(site / "vllm-9.9.dist-info")
    (newer / "METADATA").write_text("Name: vllm\nVersion: 9.9")
    assert "after a self-check" in doctor("--python", other_python)[0]["vllm"]["detail"]


def test_a_broken_python_is_bad_input(cli):
    code, _, error = cli("doctor", "--python", "/no/such/python")
    assert (code, "not a working Python" in error) == (2, True)


def test_missing_data_and_model(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("GSM8K_DIR", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    findings, can_run = doctor()
    assert ("train.jsonl" in findings["gsm8k"]["detail"], can_run["sweep platform=cpu"]) == (True, False)
    assert findings["model"]["fix"].startswith("hf download ")


@pytest.mark.parametrize(("cuda", "state"), [("99.0", "ok"), ("11.8", "missing")])
def test_a_driver_older_than_torchs_cuda(doctor, monkeypatch, tmp_path, cuda, state):
    (tmp_path / "nvidia-smi").write_text(SMI.format(cuda))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu = doctor()[0]["gpu"]
    assert (gpu["state"], gpu["detail"].startswith("2 x NVIDIA H100, driver 1.2")) == (state, True)


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        ({"url": "file:///", "dir_info": {"editable": True}}, "--editable '/[ray]'"),
        (
            {"url": "file:///a%20b", "vcs_info": {"vcs": "git", "commit_id": "1"}},
            "'kvharness[ray] @ git+file:///a%20b@1'",
        ),
        ({"url": "file:///gone/kvharness-0.whl", "archive_info": {}}, "'/path/to/kvharness[ray]'"),
    ],
)
def test_an_install_command_names_the_source(monkeypatch, tmp_path, origin, ending):
    info = tmp_path / "kvharness-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: kvharness\nVersion: 0")
    (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert installation.install_command("ray").endswith(f"-m pip install {ending}")


def test_build_tools_are_looked_for_as_triton_and_flashinfer_do(doctor, monkeypatch, tmp_path):
    for name in ("bin/nvcc", "bin/cc", "lib64/libcudart.so"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, str(tmp_path / "bin" / "cc"))
    findings, _ = doctor()
    assert (findings["nvcc"]["state"], "C compiler (" in findings["compiler"]["detail"]) == ("ok", False)

    for name in ("nvcc", "cc"):
        (tmp_path / "bin" / name).unlink()
    findings, can_run = doctor()
    assert (findings["nvcc"]["state"], findings["compiler"]["state"]) == ("missing", "missing")
    assert "bin/nvcc" in findings["nvcc"]["detail"] and not can_run["backend=FLASHINFER"]
