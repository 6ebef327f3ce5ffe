"""Looks for the tools that compile a GPU's kernels, where Triton and FlashInfer look."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

DEFAULT_CUDA_HOME = "/usr/local/cuda"
INCLUDE_FOLDER = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"


def _which(program: str, python: str | None) -> str | None:
    """Finds a program as an engine does, which also looks beside its Python."""
    return shutil.which(program, path=Path(python or sys.executable).parent) or shutil.which(program)


def triton_lacks(python: str | None) -> list[str]:
    lacks = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(_which(compiler, python) for compiler in compilers):
        lacks.append(f"a C compiler ({' or '.join(compilers)})")
    asked = subprocess.run([python or sys.executable, "-c", INCLUDE_FOLDER], capture_output=True, text=True, timeout=60)
    header = Path(asked.stdout.strip(), "Python.h")
    if not header.is_file():
        lacks.append(str(header))
    return lacks


def cuda_home(python: str | None) -> Path:
    if named := os.getenv("CUDA_HOME") or os.getenv("CUDA_PATH"):
        return Path(named)
    nvcc = _which("nvcc", python)
    return Path(nvcc).parents[1] if nvcc else Path(DEFAULT_CUDA_HOME)


def flashinfer_lacks(python: str | None) -> list[str]:
    lacks = []
    home = cuda_home(python)
    nvcc = os.getenv("FLASHINFER_NVCC") or str(home / "bin" / "nvcc")
    if not shutil.which(nvcc):
        lacks.append(nvcc)
    # A distribution's toolkit keeps its libraries where the linker looks by itself.
    elif not ((home / "lib64" / "libcudart.so").exists() or any(Path("/usr/lib").glob("*/libcudart.so"))):
        lacks.append(str(home / "lib64" / "libcudart.so"))
    for program in (os.getenv("CXX", "c++"), "ninja"):
        if not _which(program, python):
            lacks.append(program)
    return lacks
