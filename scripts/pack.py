"""Packs kvharness and a slim vLLM for a GPU machine without network. docs/gpus.md says what that has to have."""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness.engine.build import find_build
from scripts.fatbin import keep_only

ROOT = Path(__file__).parents[1]
NAME = "kvharness-pack"
MAX_MIB = 60
# What `vllm serve` and the harness import, beyond what the machine has to have. Versions are requirements.txt's.
PACKAGES = """
annotated-types anthropic antlr4-python3-runtime apache-tvm-ffi blake3 cachetools cbor2 compressed-tensors
docstring-parser fastapi httpcore2 httpx2 hydra-core ijson jiter jmespath jsonschema jsonschema-specifications
llguidance loguru mistral-common model-hosting-container-standards msgspec omegaconf openai openai-harmony
partial-json-parser prometheus-fastapi-instrumentator pybase64 pycountry pydantic pydantic-core pydantic-extra-types
python-json-logger python-multipart pyzmq referencing rpds-py setproctitle sniffio starlette truststore
threadpoolctl typing-inspection uvicorn watchfiles webencodings xgrammar
"""
CORE_KERNELS = "_C_stable_libtorch.abi3.so"
# Other compiled code, and the sources of kernels that need FlashAttention or a download.
LEFT_OUT = ("__pycache__", "*.so", "vllm-rs", "deep_gemm", "fmha_sm100", "tml_fa4", "cute")
FLASH_ATTENTION_GUARD = "if not (FA2_AVAILABLE or FA3_AVAILABLE):"
CUDA_TESTS = ("kv/test_attention.py", "kv/test_geometry.py", "plugin/test_vllm_contract.py")
PYTHON = """\
#!/bin/sh
# This machine's Python, or $PYTHON, with the pack on its path.
pack=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$pack/site" HF_HUB_OFFLINE=1
exec "${PYTHON:-python3}" "$@"
"""
CHECK_CUDA = """\
#!/bin/sh
# The packed kernels link against one CUDA runtime. Where there is a GPU, torch or the system has to bring it.
command -v nvidia-smi >/dev/null || exit 0
"$(dirname "$0")/python" -c 'import ctypes, torch; ctypes.CDLL("{runtime}")' && exit 0
echo "kvharness: this pack needs {runtime}, so its Python needs a torch that is built for that CUDA" >&2
exit 2
"""
KVHARNESS = """\
#!/bin/sh
"$(dirname "$0")/check-cuda" || exit
exec "$(dirname "$0")/python" -P -m harness "$@"
"""
RUN_TESTS = """\
#!/bin/sh
# The test that is left out downloads a tokenizer, and needs no GPU.
cd "$(dirname "$0")" || exit
./check-cuda || exit
exec ./python -m pytest tests --deselect tests/plugin/test_vllm_contract.py::test_every_gpu_command_line_parses "$@"
"""


def install_packages(site: Path, python_version: str) -> None:
    uv = shutil.which("uv") or shutil.which(ROOT / ".venv-uv/bin/uv") or sys.exit("uv is missing: run `make setup`")
    command = [uv, "pip", "install", "--quiet", "--no-deps", "--link-mode=copy", f"--target={site}"]
    command += [f"--python={sys.executable}", f"--python-version={python_version}"]
    command += ["--python-platform=x86_64-manylinux_2_34", "--constraint=requirements.txt"]
    command += ["--reinstall-package=kvharness", ".", *PACKAGES.split()]
    subprocess.run(command, cwd=ROOT, check=True)
    shutil.rmtree(site / "bin", ignore_errors=True)  # Those scripts name this machine's Python.
    for origin in site.glob("kvharness-*.dist-info/direct_url.json"):
        origin.unlink()


def copy_vllm(site: Path, arch: int) -> None:
    source = find_build(None).folder
    vllm = site / "vllm"

    def left_out(folder: str, names: list[str]) -> set[str]:
        ignored = shutil.ignore_patterns(*LEFT_OUT)(folder, names)
        is_vendored = Path(folder).name in ("third_party", "vllm_flash_attn")
        return {name for name in ignored if is_vendored or not Path(folder, name, "__init__.py").exists()}

    shutil.copytree(source, vllm, ignore=left_out)
    for metadata in source.parent.glob("vllm-*.dist-info"):
        shutil.copytree(metadata, site / metadata.name)
    shutil.copy(source / CORE_KERNELS, vllm)
    keep_only(arch, vllm / CORE_KERNELS)

    # Every backend imports this package on CUDA. Without the guard it loads, and reports FlashAttention as absent.
    package = vllm / "vllm_flash_attn" / "__init__.py"
    text = package.read_text()
    if FLASH_ATTENTION_GUARD not in text:
        sys.exit(
            "this vLLM imports FlashAttention in another way; the pack is made for the version in requirements.txt"
        )
    package.write_text(text.replace(FLASH_ATTENTION_GUARD, "if False:  # Changed by kvharness's pack."))


def copy_tests(pack: Path) -> None:
    shutil.copy(ROOT / "pyproject.toml", pack)
    shared = ("__init__.py", "conftest.py", "kv_strategies.py", "kv/__init__.py", "plugin/__init__.py")
    for name in (*shared, *CUDA_TESTS):
        (pack / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "tests" / name, pack / "tests" / name)


def cuda_runtime(library: Path) -> str:
    """Returns the name of the CUDA runtime that a library links against, such as libcudart.so.13."""
    linked = subprocess.run(["readelf", "--dynamic", library], capture_output=True, text=True, check=True)
    return re.findall(r"libcudart\.so\.\d+", linked.stdout)[0]


def write_scripts(pack: Path, runtime: str) -> None:
    scripts = {
        "python": PYTHON,
        "check-cuda": CHECK_CUDA.format(runtime=runtime),
        "kvharness": KVHARNESS,
        "run-tests": RUN_TESTS,
    }
    for name, text in scripts.items():
        (pack / name).write_text(text)
        (pack / name).chmod(0o755)


def build(out: Path, python_version: str, arch: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pack = Path(scratch, NAME)
        print("Installing the packages", flush=True)
        install_packages(pack / "site", python_version)
        print(f"Copying vLLM, with its core kernels for sm_{arch}", flush=True)
        copy_vllm(pack / "site", arch)
        copy_tests(pack)
        runtime = cuda_runtime(pack / "site" / "vllm" / CORE_KERNELS)
        write_scripts(pack, runtime)
        print(f"Compressing. The GPU machine needs {runtime}", flush=True)
        with tarfile.open(Path(scratch, "archive"), "w:xz") as archive:
            archive.add(pack, NAME)
        out.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(Path(scratch, "archive"), out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist", f"{NAME}.tar.xz"), help="default: %(default)s")
    parser.add_argument("--python-version", default="3.12", choices=("3.11", "3.12", "3.13"), help="default: 3.12")
    parser.add_argument("--compute-capability", default="9.0", metavar="X.Y", help="default: 9.0, an H100's or H200's")
    args = parser.parse_args()
    if not re.fullmatch(r"\d{1,2}\.\d", args.compute_capability):
        parser.error("--compute-capability: expected a GPU's, such as 9.0")
    if args.out.is_dir():
        parser.error("--out: expected the name of a file")
    build(args.out, args.python_version, int(args.compute_capability.replace(".", "")))
    mib = args.out.stat().st_size / 2**20
    print(f"{args.out}: {mib:.1f} MiB")
    if mib > MAX_MIB:
        sys.exit(f"That is over the limit of {MAX_MIB} MiB.")


if __name__ == "__main__":
    main()
