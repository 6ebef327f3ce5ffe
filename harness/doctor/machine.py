"""Says what this machine can run and what it lacks, without a download or importing vLLM."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

import psutil
import yaml
from huggingface_hub import constants, try_to_load_from_cache

from harness.core.settings import GSM8K
from harness.doctor.build_tools import cuda_home, flashinfer_lacks, triton_lacks
from harness.engine.build import Build, NoVllm, find_build, gpus
from harness.engine.devices import driver
from harness.evals.tasks import check_dataset
from harness.plugin.settings import SUPPORTED_VLLM
from harness.util.errors import UsageError
from harness.util.installation import CONF, install_command, pip_command, requirements

GB = 10**9
SWEEP_MEMORY_GB = 3
RESULTS_DISK_GB = 1
ENGINE_DISK_GB = 10
MODEL_DISK_GB = {"cpu": 1, "gpu": 10}
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
EXTRAS = {
    "plan": ("transformers", "kvharness plan"),
    "ray": ("hydra-ray-launcher", "launcher=ray"),
    "slurm": ("hydra-submitit-launcher", "launcher=slurm"),
}


@dataclass(frozen=True)
class Finding:
    """Reports on one thing. A `note` means that things run, with a limit that is worth knowing."""

    name: str
    state: Literal["ok", "note", "missing"]
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Examination:
    findings: tuple[Finding, ...]
    can_run: dict[str, bool]


def _python() -> Finding:
    detail = f"{platform.python_version()} on {platform.system()}, {sys.executable}"
    if platform.system() != "Linux":
        return Finding("python", "missing", f"{detail}; engines run on Linux only", "sweep there, and read runs here")
    return Finding("python", "ok", detail)


def _engine(python: str | None) -> tuple[Build | None, Finding]:
    try:
        build = find_build(python)
    except NoVllm:
        return None, Finding("vllm", "missing", f"not in {python or 'this Python'}", _vllm_fix(python))
    except UsageError as error:
        raise UsageError(f"--python {python}: not a working Python 3.11 or later") from error
    if build.supported:
        return build, Finding("vllm", "ok", f"{build.version}, which the plugin supports")
    if build.is_newer:
        return build, Finding("vllm", "ok", f"{build.version}, which a sweep tries after a self-check")
    detail = f"{build.version}; the plugin supports {', '.join(SUPPORTED_VLLM)}, so only stock cells run, on a GPU"
    return build, Finding("vllm", "note", detail, _vllm_fix(python))


def _vllm_fix(python: str | None) -> str:
    if python:
        return pip_command(*requirements("vllm"), python=python)
    return f"{install_command('vllm')}   # or set engine.python"


def _torch(packages: dict[str, str], python: str | None) -> Finding:
    if "torch" in packages:
        return Finding("torch", "ok", packages["torch"])
    return Finding("torch", "missing", f"not found for {python or 'this Python'}", "it comes with vLLM")


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _gpu(packages: dict[str, str]) -> Finding:
    if not gpus():
        if not shutil.which("nvidia-smi"):
            why = "there is no nvidia-smi"
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            why = "CUDA_VISIBLE_DEVICES names none of them"
        else:
            why = "nvidia-smi lists none, or cannot reach the driver"
        return Finding("gpu", "note", f"none ({why}), so sweeps use platform=cpu")
    header = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=60).stdout
    cuda = re.search(r"CUDA Version: *([\d.]+)", header)
    detail = ", ".join(f"{number} x {name}" for name, number in Counter(gpus()).items())
    detail += f", driver {driver()}"
    runtimes = [version for name, version in packages.items() if re.match("nvidia.cuda.runtime", name)]
    needed = max(map(_major, runtimes), default=0)
    if cuda and _major(cuda[1]) < needed:
        detail += f", which runs CUDA {cuda[1]}; torch is built for CUDA {needed}"
        return Finding("gpu", "missing", detail, f"update the driver, or use a vLLM built for CUDA {cuda[1]}")
    return Finding("gpu", "ok", detail)


def _triton_tools(python: str | None) -> Finding:
    if lacks := triton_lacks(python):
        detail = f"on a GPU, Triton cannot compile without {' and '.join(lacks)}"
        return Finding("compiler", "missing", detail, "install gcc and this Python's headers, such as python3-dev")
    return Finding("compiler", "ok", "a C compiler and Python.h, for Triton")


def _flashinfer_tools(build: Build | None, python: str | None) -> Finding:
    lacks = flashinfer_lacks(python)
    if not lacks:
        return Finding("nvcc", "ok", f"in {cuda_home(python)}, with a C++ compiler and ninja, for FlashInfer")
    fix = "install the CUDA toolkit, g++ and ninja; set CUDA_HOME if nvcc is not on the PATH"
    if build and (of_wheel := sorted(build.folder.parent.glob("nvidia/cu*/bin/nvcc"))):
        fix += f". {of_wheel[-1]} alone will not do: FlashInfer links against the toolkit's lib64"
    return Finding("nvcc", "missing", f"on a GPU, FlashInfer cannot compile without {', '.join(lacks)}", fix)


def _gsm8k() -> Finding:
    fix = "set GSM8K_DIR to a folder with train.jsonl and test.jsonl from github.com/openai/grade-school-math"
    if folder := os.getenv("GSM8K_DIR"):
        try:
            check_dataset(GSM8K, Path(folder).expanduser())
        except UsageError as error:
            return Finding("gsm8k", "missing", str(error), fix)
        return Finding("gsm8k", "ok", folder)
    cache = Path(os.getenv("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets"))
    if any(cache.glob("openai___gsm8k/**/*.arrow")):
        return Finding("gsm8k", "ok", f"cached in {cache}")
    return Finding("gsm8k", "note", "not on this machine: a sweep asks the hub", fix)


def _model(kind: str) -> Finding:
    model = yaml.safe_load((CONF / "platform" / f"{kind}.yaml").read_text())["model"]
    config = try_to_load_from_cache(model, "config.json")
    if isinstance(config, str) and any(Path(config).parent.glob("*.safetensors")):
        return Finding("model", "ok", f"{model} is cached")
    if constants.HF_HUB_OFFLINE:
        return Finding("model", "missing", f"{model} is not cached, and HF_HUB_OFFLINE is set", "pass model=FOLDER")
    return Finding("model", "note", f"{model} is not cached: the first sweep downloads it", f"hf download {model}")


def _memory() -> Finding:
    free_bytes = psutil.virtual_memory().available
    if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()).isdigit():
        free_bytes = min(free_bytes, int(limit))
    detail = f"{free_bytes / GB:.1f} GB available"
    if free_bytes < SWEEP_MEMORY_GB * GB:
        return Finding("memory", "missing", f"{detail}; the default sweep takes {SWEEP_MEMORY_GB}", "free some")
    return Finding("memory", "ok", detail)


def _disk(needed_gb: int) -> Finding:
    free_bytes = shutil.disk_usage(".").free
    detail = f"{free_bytes / GB:.1f} GB free in this folder"
    if free_bytes < needed_gb * GB:
        fix = "free some, or point runs_dir and HF_HOME elsewhere"
        return Finding("disk", "note", f"{detail}; results and what is still to be fetched take about {needed_gb}", fix)
    return Finding("disk", "ok", detail)


def _extra(name: str, installed: dict[str, str]) -> Finding:
    package, use = EXTRAS[name]
    if package not in installed:
        return Finding(name, "missing", f"optional: {use} needs {package}", install_command(name))
    detail = f"{package} {installed[package]}"
    if name == "slurm" and not shutil.which("sbatch"):
        return Finding(name, "note", f"{detail}, but there is no sbatch: only launcher=local runs")
    return Finding(name, "ok", detail)


def _kvcached(packages: dict[str, str], python: str | None) -> Finding:
    if "kvcached" in packages:
        return Finding("kvcached", "ok", packages["kvcached"])
    fix = pip_command("--no-build-isolation", *requirements("kvcached"), python=python)
    return Finding("kvcached", "missing", "optional: allocator=kvcached needs it, torch and a CUDA toolkit", fix)


def _installed_packages() -> dict[str, str]:
    return {package.name.lower().replace("_", "-"): package.version for package in distributions() if package.name}


def _can_run(findings: Sequence[Finding]) -> dict[str, bool]:
    states = {finding.name: finding.state for finding in findings}
    can_sweep = all(states[name] != "missing" for name in ("python", "vllm", "torch", "gsm8k", "memory"))
    can_sweep_on_gpu = can_sweep and states["gpu"] == states["compiler"] == "ok"
    return {
        "compare": True,
        "check": True,
        "report": True,
        "history": True,
        "plan": states["plan"] == "ok",
        "sweep platform=cpu": can_sweep and states["vllm"] == "ok",
        "sweep platform=gpu": can_sweep_on_gpu,
        "backend=FLASHINFER": can_sweep_on_gpu and states["nvcc"] == "ok",
        "launcher=ray": states["ray"] == "ok",
        "launcher=slurm": states["slurm"] == "ok",
        "allocator=kvcached": can_sweep_on_gpu and states["kvcached"] == "ok",
    }


def engine_python(python: str | None) -> str | None:
    return python and str(Path(shutil.which(python) or python).expanduser().absolute())


def examine(python: str | None = None) -> Examination:
    """Examines this machine. `python` is the engine's, as in `engine.python`."""
    python = engine_python(python)
    installed = _installed_packages()
    build, engine = _engine(python)
    if build:
        engine_packages = build.packages
    elif python:
        engine_packages = {}
    else:
        engine_packages = installed

    kind = "gpu" if gpus() else "cpu"
    model = _model(kind)
    disk_gb = RESULTS_DISK_GB
    if build is None:
        disk_gb += ENGINE_DISK_GB
    if model.state != "ok":
        disk_gb += MODEL_DISK_GB[kind]

    findings = (
        _python(),
        engine,
        _torch(engine_packages, python),
        _gpu(engine_packages),
        _triton_tools(python),
        _flashinfer_tools(build, python),
        _gsm8k(),
        model,
        _memory(),
        _disk(disk_gb),
        *(_extra(name, installed) for name in EXTRAS),
        _kvcached(engine_packages, python),
    )
    return Examination(findings, _can_run(findings))
