import os
import subprocess
import sys
from pathlib import Path

import pytest

LONG = [pytest.param(file, marks=pytest.mark.long) for file in ("sparse_checks.py", "compressed_checks.py")]


@pytest.mark.parametrize("file", ["interpreter_checks.py", *LONG])
def test_interpreted_kernels_agree_with_torch(file):
    """In a process of its own: Triton chooses its interpreter on import, and our changes to it are for good."""
    checks = Path(__file__).with_name(file)
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", checks]
    env = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
