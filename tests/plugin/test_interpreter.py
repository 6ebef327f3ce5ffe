import os
import subprocess
import sys
from pathlib import Path


def test_the_interpreter_computes_as_torch_does():
    """In a process of its own: Triton chooses its interpreter on import, and our changes to it are for good."""
    checks = Path(__file__).with_name("interpreter_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", checks]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
