"""Makes sure that a result is reused only for the same code and environment.

A cell's folder name ends in a hash of its settings, its hardware and everything in `fingerprints`.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from harness.core.cell import AUTO, FLAG_PREFIX, OFF, ON, Cell
from harness.core.serve_command import ServeCommand
from harness.engine.build import PACKAGE, Build, find_build, hardware
from harness.engine.command import serve_command
from harness.engine.devices import driver
from harness.engine.launchers import inherited_env
from harness.engine.stamps import code_stamp, data_stamp
from harness.util.credentials import is_secret
from harness.util.errors import UsageError
from harness.util.files import digest, read_text

# These folders decide what an engine is asked, and what is stored of its answers.
MEASURING_CODE = (
    "checks",
    "client",
    "core",
    "engine",
    "evals",
    "kinds",
    "kv",
    "models",
    "plugin",
    "tracer",
)
# vLLM and the libraries under it read variables that start with these.
ENGINE_VARIABLES = (
    *("VLLM_", "PYTORCH_", "TORCH", "TRITON_", "FLASH"),
    *("KVCACHED_", "LMCACHE_", "MOONCAKE_", "NIXL_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "CUTLASS_", "NVIDIA_TF32_", "DG_", "NCCL_", "UCX_", "GLOO_"),
    *("ATEN_", "DNNL_", "ONEDNN_", "MKL_", "LD_PRELOAD", "LD_LIBRARY_PATH"),
)
# These only choose among devices, or are set by importing torch.
NO_EFFECT_ON_RESULTS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TORCHINDUCTOR_CACHE_DIR")
# The engine writes to the folder of such an option, or merely searches it.
NOT_AN_INPUT_FOLDER = re.compile(
    r"(^|[-_])(cache|download|dump|home|logs?|media|out|output|profiler?|root|rpc|storage"
    r"|te?mp|tmpdir|workspace)($|[-_])|^(PYTHON|LD_LIBRARY_)?PATH$",
    re.IGNORECASE,
)
DOTTED_NAME = re.compile(r"([A-Za-z_]\w*)([.:]\w+)*")
MAX_FEATURES_CHARS = 100  # A folder's name has a limit, and its hash tells cells apart.
TASK_INCLUDE = re.compile(r"""^["']?include["']?:\s*["']?([^"'\n#]+?)["']?\s*(?:#.*)?$""", re.MULTILINE)
TASK_GROUP = re.compile(r"""^["']?group["']?:""", re.MULTILINE)
TASK_FUNCTION = re.compile(r"""!function\s+["']?([\w./-]+)\.\w+""")


def _feature_label(name: str, value: str) -> str:
    """Returns a label such as `v2`, `ngram`, `no_prefix_caching` or `chunk_size_64`."""
    name = name.removeprefix(FLAG_PREFIX)
    if value == ON:
        return name
    if value == OFF:
        return f"no_{name}"
    if name in ("runner", "speculation", "kv_connector"):
        return value.partition(":")[0].rpartition(".")[2]
    return re.sub(r"[^\w.-]+", "_", f"{name}_{value}", flags=re.ASCII)


def label(cell: Cell) -> str:
    """Names a cell for people. Two cells may have the same label."""
    backend = cell.backend.rpartition(".")[2]
    parts = [backend, f"b{cell.block_size or AUTO}", cell.padding, cell.allocator]
    if cell.block_policy != "stock":
        parts.append(cell.block_policy)
    if cell.kv_cache_dtype != AUTO:
        parts.append(cell.kv_cache_dtype)
    for axis, size in (("tp", cell.tp), ("pp", cell.pp), ("dcp", cell.dcp)):
        if size > 1:
            parts.append(f"{axis}{size}")
    if cell.features:
        features = [_feature_label(name, value) for name, value in cell.features.items()]
        parts.append("-".join(features)[:MAX_FEATURES_CHARS])
    for axis in ("tp", "block_size", "padding", "layout"):
        if cell.prefill and getattr(cell.prefill, axis) != getattr(cell, axis):
            parts.append(f"prefill_{axis}_{getattr(cell.prefill, axis) or AUTO}")
    if cell.faulty:
        parts += ["fault", cell.fault]
    return re.sub(r"[^\w.-]", "_", "-".join(parts))


def engine_variables(modules: set[str] | None = None) -> dict[str, str]:
    """Returns the exported variables that can change a result, also those of these `modules`."""
    prefixes = ENGINE_VARIABLES + tuple(f"{module.upper()}_" for module in modules or ())
    variables = {}
    for name, value in inherited_env().items():
        if name.startswith(prefixes) and name not in NO_EFFECT_ON_RESULTS and not is_secret(name, value):
            variables[name] = value
    return variables


def _texts(value: str) -> set[str]:
    """Returns the value, the path of `name=path`, the items of a list and the strings of JSON."""
    texts = {value, value.partition("=")[2], *re.split("[,:]", value)}
    for quoted in re.findall(r'"(?:[^"\\]|\\.)*"', value):
        with suppress(ValueError):
            texts.add(json.loads(quoted))
    return texts - {""}


def _options(command: ServeCommand) -> Iterator[tuple[str, str]]:
    """Yields each text that the engine is given, with the flag or variable that it belongs to."""
    values = list((engine_variables() | command.env).items())
    flag = ""
    for word in command.args:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
        values.append((flag, word))
    for option, value in values:
        for text in _texts(value):
            yield option, text


def _task_files(dataset: str) -> set[Path]:
    """Finds a task's YAML, what it includes, and the modules of its `!function`s."""
    if not dataset.lower().endswith((".yaml", ".yml")):
        return set()
    waiting = [Path(dataset).expanduser()]
    files = set()
    while waiting:
        path = waiting.pop().resolve()
        if path in files:
            continue
        files.add(path)
        with suppress(UsageError):  # lm-eval names the file that it cannot read.
            text = read_text(path)
            for name in TASK_INCLUDE.findall(text):
                waiting.append(path.parent / name)
            if TASK_GROUP.search(text):  # A group's members are found in its folder.
                waiting += path.parent.rglob("*.yaml")
            for module in TASK_FUNCTION.findall(text):
                files.add(path.parent / f"{module.replace('.', '/')}.py")
    return files


def _input_files(cell: Cell, command: ServeCommand) -> set[Path]:
    """Finds the model, the task, and the files that options name, such as a tokenizer's."""
    paths = _task_files(cell.dataset)
    if Path(cell.model).is_dir():
        paths.add(Path(cell.model))
    for option, text in _options(command):
        with suppress(OSError, RuntimeError):  # A text may be too long, or name an unknown ~user.
            path = Path(text).expanduser()
            if path.is_file() or (path.is_dir() and not NOT_AN_INPUT_FOLDER.search(option)):
                paths.add(path)
    return paths


def _python_path(command: ServeCommand) -> list[Path]:
    search_path = os.pathsep.join([command.env.get("PYTHONPATH", ""), os.getenv("PYTHONPATH", "")])
    return [Path(folder).absolute() for folder in search_path.split(os.pathsep) if folder]


def _named_modules(cell: Cell, command: ServeCommand, build: Build) -> dict[str, Path]:
    """Finds the modules that a cell names, such as a backend's, a connector's or an allocator's."""
    texts = {text for _, text in _options(command)}
    for extension in cell.extensions:
        texts.update(extension.proof_modules, extension.proof_worker)
        texts.update(package.replace("-", "_") for package in extension.packages)
    modules: dict[str, Path] = {}
    for text in texts:
        name = DOTTED_NAME.fullmatch(text)
        if not name or name[1] in ("vllm", PACKAGE.name):
            continue
        for folder in build.import_folders:
            for path in (Path(folder, name[1]), Path(folder, f"{name[1]}.py")):
                if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
                    modules.setdefault(name[1], path)
    return modules


@cache
def _local_installs(site: Path, _changed_at: int) -> set[Path]:
    """Finds the packages that came from no index, whose code can change under one version.

    An editable one is represented by its checkout, and any other by the record of its installation.
    """
    installs = set()
    for record in site.glob("*.dist-info/direct_url.json"):
        if record.parent.name.startswith("kvharness-"):
            continue
        installs.add(record)
        with suppress(OSError, ValueError, KeyError):
            origin = json.loads(record.read_bytes())
            if origin["dir_info"]["editable"]:
                installs.add(Path(url2pathname(urlparse(origin["url"]).path)))
    return installs


def _own_fingerprints(cell: Cell) -> dict[str, object]:
    build = find_build(cell.python, cell.env.get("PYTHONPATH"))
    command = serve_command(cell)
    modules = _named_modules(cell, command, build)
    other_code = set(modules.values())
    for site in map(Path, build.import_folders):
        if site.is_dir():
            other_code |= _local_installs(site, site.stat().st_mtime_ns)
    # Answers are scored in this Python, whichever the engine has.
    scorers = [package.version for package in distributions(name="lm_eval")]
    # History shows these names, and compares only those that both runs have.
    return {
        "vLLM's code": code_stamp(build.folder),
        "kvharness's code": [code_stamp(PACKAGE / name) for name in MEASURING_CODE],
        "code on PYTHONPATH": [code_stamp(folder) for folder in _python_path(command)],
        "editable or named code": [code_stamp(path) for path in sorted(other_code)],
        "installed packages": [build.packages, next(iter(scorers), None)],
        "model and input files": [data_stamp(path) for path in sorted(_input_files(cell, command))],
        "environment variables": engine_variables(set(modules)),
    }


def fingerprints(cell: Cell) -> dict[str, str]:
    """Returns a digest of each thing, other than its settings, that decides a cell's result."""
    parts = _own_fingerprints(cell)
    if cell.prefill:
        for name, part in _own_fingerprints(cell.prefill).items():
            parts[name] = [parts[name], part]
    return {name: digest(part)[:8] for name, part in parts.items()}


def folder_name(prefix: str, cell: Cell, *context: object) -> str:
    """Names the folder of a measurement. `context` is whatever else decides its result."""
    machine = [hardware(cell.platform)]
    if cell.platform == "gpu":
        machine.append(str(driver()))
    return f"{prefix}-{digest([asdict(cell), fingerprints(cell), machine, context])[:8]}"
