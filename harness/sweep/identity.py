"""Folder names. Each ends in a hash of all that determines the result, so a stale cell is never reused."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from harness.core.cell import AUTO, FLAG_PREFIX, OFF, ON, Cell
from harness.core.serve_command import ServeCommand
from harness.engine.build import PACKAGE, find_build, hardware, source_stamp
from harness.engine.command import serve_command
from harness.engine.devices import driver
from harness.engine.launchers import vllm_variables
from harness.engine.stamps import data_stamp
from harness.util.errors import UsageError
from harness.util.files import digest, read_text
from harness.util.yaml_file import YAML_SUFFIXES

# The parts of the harness that decide what an engine is asked and what is stored of its answers.
MEASURING_CODE = (
    "cases",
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
# Options whose folder the engine writes to, or merely searches.
NOT_AN_INPUT_FOLDER = re.compile(
    r"(^|[-_])(cache|download|dump|home|logs?|media|out|output|profiler?|root|rpc|storage|te?mp|tmpdir)($|[-_])"
    r"|^(PYTHON|LD_LIBRARY_)?PATH$",
    re.IGNORECASE,
)
MAX_FEATURES_CHARS = 100  # A folder's name has a limit, and its hash tells cells apart.
TASK_INCLUDE = re.compile(r"""^["']?include["']?:\s*["']?([^"'\n#]+?)["']?\s*(?:#.*)?$""", re.MULTILINE)
TASK_GROUP = re.compile(r"""^["']?group["']?:""", re.MULTILINE)  # Its members are found in its folder.
TASK_FUNCTION = re.compile(r"""!function\s+["']?([\w./-]+)\.\w+""")


def _feature_label(feature: tuple[str, str]) -> str:
    """Such as `v2`, `ngram`, `lora`, `no_prefix_caching` or `chunk_size_64`."""
    name, value = feature
    name = name.removeprefix(FLAG_PREFIX)
    if value in (ON, OFF):
        return name if value == ON else f"no_{name}"
    if name in ("runner", "speculation", "kv_connector"):
        return value.partition(":")[0].rpartition(".")[2]
    return re.sub(r"[^\w.-]+", "_", f"{name}_{value}", flags=re.ASCII)


def label(cell: Cell) -> str:
    parts = [cell.backend.rpartition(".")[2], f"b{cell.block_size or 'auto'}", cell.padding, cell.allocator]
    parts += [] if cell.block_policy == "stock" else [cell.block_policy]
    parts += [] if cell.kv_cache_dtype == AUTO else [cell.kv_cache_dtype]
    if cell.features:
        parts.append("-".join(map(_feature_label, cell.features.items()))[:MAX_FEATURES_CHARS])
    return re.sub(r"[^\w.-]", "_", "-".join(parts + (["fault", cell.fault] if cell.faulty else [])))


def _options(command: ServeCommand) -> Iterator[tuple[str, str]]:
    """Each value that the engine is given, with the flag or variable that it belongs to."""
    flag = ""
    for word in command.args:
        if word.startswith("-"):
            flag, _, word = word.partition("=")
        yield flag, word
    yield from (vllm_variables() | command.env).items()


def _possible_paths(value: str) -> set[str]:
    """The value itself, the path of `name=path`, the items of a list, and the strings of JSON."""
    texts = {value, value.partition("=")[2], *re.split("[,:]", value)}
    for quoted in re.findall(r'"(?:[^"\\]|\\.)*"', value):
        with suppress(ValueError):
            texts.add(json.loads(quoted))
    return texts - {""}


def _named_paths(command: ServeCommand) -> set[Path]:
    """Such as a tokenizer, a chat template, an adapter or a draft model."""
    paths = set()
    for option, value in _options(command):
        for text in _possible_paths(value):
            with suppress(OSError, RuntimeError):  # Too long for a path, or an unknown ~user.
                path = Path(text).expanduser()
                if path.is_file() or (path.is_dir() and not NOT_AN_INPUT_FOLDER.search(option)):
                    paths.add(path)
    return paths


def _task_files(dataset: str) -> set[Path]:
    """A task's YAML, what it includes, and the modules of its `!function`s. They decide how answers are scored."""
    waiting = [Path(dataset).expanduser()] if dataset.lower().endswith(YAML_SUFFIXES) else []
    files = set()
    while waiting:
        path = waiting.pop().resolve()
        if path in files:
            continue
        files.add(path)
        with suppress(UsageError):  # lm-eval names the file that it cannot read.
            text = read_text(path)
            waiting += [path.parent / name for name in TASK_INCLUDE.findall(text)]
            if TASK_GROUP.search(text):
                waiting += path.parent.rglob("*.yaml")
            files.update(path.parent / f"{module.replace('.', '/')}.py" for module in TASK_FUNCTION.findall(text))
    return files


@cache
def _scorer_version() -> str | None:
    """Answers are scored in this Python, whichever the engine has."""
    try:
        return version("lm_eval")
    except PackageNotFoundError:
        return None


def _python_path(command: ServeCommand) -> list[Path]:
    folders = []
    for search_path in (command.env.get("PYTHONPATH", ""), os.getenv("PYTHONPATH", "")):
        folders += [Path(folder).absolute() for folder in search_path.split(os.pathsep) if folder]
    return folders


def fingerprints(cell: Cell) -> dict[str, str]:
    """A digest of each thing that decides a cell's result and is not one of its settings."""
    build = find_build(cell.python, cell.env.get("PYTHONPATH"))
    command = serve_command(cell)
    inputs = _named_paths(command) | _task_files(cell.dataset)
    if Path(cell.model).is_dir():
        inputs.add(Path(cell.model))
    parts = {
        "vLLM's code": source_stamp(build.folder),
        "kvharness's code": [source_stamp(PACKAGE / name) for name in MEASURING_CODE],
        "code on PYTHONPATH": [source_stamp(folder) for folder in _python_path(command)],
        "installed packages": [build.packages, _scorer_version()],
        "model and input files": [data_stamp(path) for path in sorted(inputs)],
        "VLLM_* variables": vllm_variables(),
    }
    return {name: digest(part)[:8] for name, part in parts.items()}


def folder_name(prefix: str, cell: Cell, *context: object) -> str:
    fingerprint = [
        asdict(cell),
        fingerprints(cell),
        hardware(cell.platform),
        driver() if cell.platform == "gpu" else None,
        context,
    ]
    return f"{prefix}-{digest(fingerprint)[:8]}"
