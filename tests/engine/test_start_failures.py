"""What fails a start on a GPU's machine without saying anything about the engine."""

import pytest

from harness.engine import logs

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
