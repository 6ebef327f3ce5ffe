"""What fails a start on a GPU's machine without saying anything about the engine."""

import os
import sys

import pytest

from harness.core.serve_command import ServeCommand
from harness.engine import logs, server
from harness.plugin.download import weight_files
from tests.conftest import SMALL_MODEL

NOT_VALID = "ValueError: Selected backend AttentionBackendEnum.X is not valid for this configuration. Reason: "


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable", "no C compiler"),
        ("/tmp/a/cuda_utils.c:7:10: fatal error: Python.h: No such file or directory", "Python.h"),
        ("RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "no nvcc"),
        ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "no nvcc"),
        ("/usr/bin/ld: cannot find -lcudart: No such file or directory", "no CUDA libraries"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ninja'", "no ninja"),
        (NOT_VALID + "[ModuleNotFoundError: No module named 'flashinfer']", "lacks the backend's library"),
        (NOT_VALID + "['vllm._flashmla_C is not available, likely was not compiled']", "lacks the backend's library"),
    ],
)
def test_a_missing_tool_or_library_is_neither_a_crash_nor_a_refusal(log, cause):
    assert cause in logs.outside_cause(log)
    assert logs.refusal(log) is None


@pytest.mark.parametrize(
    "log",
    [
        NOT_VALID + "[ImportError: cannot import name 'renamed' from 'vllm.utils']",
        NOT_VALID + "[ModuleNotFoundError: No module named 'vllm.v1.moved']",
        "RuntimeError: Ninja build failed. kernel.cu(3): error: identifier is undefined",
    ],
)
def test_a_broken_build_is_a_crash(log):
    assert (logs.outside_cause(log), logs.refusal(log)) == (None, None)


def test_only_one_copy_of_the_weights_is_fetched():
    listed = ["config.json", "onnx/model.safetensors", "pytorch_model.bin", "training_args.bin"]
    assert weight_files(listed) == ["pytorch_model.bin"]
    assert weight_files([*listed, "model-1.safetensors"]) == ["model-1.safetensors"]
    assert weight_files([*listed, "model-1.safetensors", "consolidated.safetensors"]) == ["consolidated.safetensors"]


def test_a_hub_model_is_fetched_once_and_a_folder_never(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$4 $5" >> {tmp_path}/calls\n')
    python.chmod(0o755)
    for model, args in (("a/b", ("--revision=v2",)), (str(tmp_path), ()), ("a/c", ("--load-format", "dummy"))) * 2:
        server.fetch_weights(ServeCommand(model, args, python=str(python)), {})
    assert (tmp_path / "calls").read_text() == "a/b v2\n"


@pytest.mark.long
def test_weights_arrive_with_progress(tmp_path, capfd):
    command = ServeCommand(SMALL_MODEL, ("--download-dir", str(tmp_path)), python=sys.executable)
    server.fetch_weights(command, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert "model.safetensors (1 of 1)" in capfd.readouterr().err
    assert list(tmp_path.glob("*/snapshots/*/model.safetensors"))
