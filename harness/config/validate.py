"""Config values, checked once, before any server starts."""

import re
import shutil
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from operator import attrgetter
from pathlib import Path

from harness.config import block_policy as policy
from harness.config.engine_args import check_words, flags_of, words_of
from harness.config.extensions import named_files, read_extension
from harness.config.keys import DTYPES, MAX_COUNT, TYPES, checked
from harness.config.schema import CellConfig, SweepConfig
from harness.core.cell import AUTO, NONE, Cell, Extension
from harness.core.settings import BUILTIN, GSM8K
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.models import tiny
from harness.models.config import check_servable, layer_count
from harness.plugin import settings
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.files import find_file

__all__ = ["DTYPES", "MAX_COUNT", "check_sweep", "make_cell"]


MAX_NAME_BYTES = 255  # A folder's, on common file systems.
JOINERS = "\u200c\u200d"


def _check_name(name: str) -> None:
    """Combining marks and joiners belong to their letter."""
    letters = "".join(char for char in name[1:] if unicodedata.category(char)[0] != "M" and char not in JOINERS)
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name[:1] + letters) or len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"name={name!r}: use up to 100 letters, digits, spaces and . _ + - ({MAX_NAME_BYTES} bytes)")


def check_sweep(config: SweepConfig) -> None:
    _check_name(config.name)
    for key in TYPES:
        checked(key, attrgetter(key)(config))
    config.require = checked("require", config.require)
    if config.budget_minutes is not None and not config.budget_minutes > 0:
        raise UsageError(f"budget_minutes={config.budget_minutes}: expected a number above 0")
    if config.compute_capability and not re.fullmatch(r"\d{1,2}\.\d", config.compute_capability):
        raise UsageError(f"compute_capability={config.compute_capability}: expected a GPU's, such as 9.0")
    if config.transformers_reference and config.window_layers.lower() != "all":
        raise UsageError("transformers_reference puts a forced window on every layer; use window_layers=all")
    for key in ("runs_dir", "reports_dir", "gsm8k_dir", "against", "anchor", "known_failures"):
        _path(key, getattr(config, key) or "")


def _path(key: str, value: str) -> Path:
    try:
        path = Path(value).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:  # A name that is too long, or a ~user who is not known.
        raise UsageError(f"{key}={value[:200]}: {getattr(error, 'strerror', error)}") from error
    return path


def _is_yaml(value: str) -> bool:
    return value.lower().endswith((".yaml", ".yml"))


def _extensible(kind: str, value: str, builtin: Sequence[str], folders: Sequence[Path]) -> tuple[str, list[Extension]]:
    files = named_files(kind, folders)
    if kind == "backend" and not _is_yaml(value) and re.fullmatch(r"\w+(\.\w+)+", value):
        return value, []
    path = _path(kind, value) if _is_yaml(value) else files.get(value := choose(kind, value, [*builtin, *files]))
    if path is None:
        return value, []
    extension = read_extension(kind, path.absolute())
    if extension.name in builtin:
        raise UsageError(f"{path}: the name {extension.name} is taken by a built-in {kind}; rename the file")
    return extension.name, [extension]


def _model(value: str) -> str:
    folder = _path("model", value)
    if find_file(folder, "config.json").is_file():
        check_servable(folder.resolve())
        return str(folder.resolve())
    if value.lower() in tiny.CONFIGS:
        return str(tiny.cached(value.lower()))
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value):
        raise UsageError(f"model={value}: neither a hub name nor a folder with a config.json")
    return value


@cache
def _engine_names(python: str | None, python_path: str | None) -> tuple[list[str], list[str], list[str]]:
    build = find_build(python, python_path)
    return build.backend_names(), build.variable_names(), build.cache_dtypes()


def _check_command(cell: Cell, variables: Sequence[str]) -> None:
    command = serve_command(cell)
    refuse_secrets(command.env, "engine.env")
    refuse_secrets([{flag: value} for flag, value in flags_of(command.args)])
    check_words(cell.args)
    for name in command.env:
        if name.upper().startswith(("VLLM_", "KVHARNESS_")) and not name.isupper():
            raise UsageError(f"engine.env.{name} would be ignored: the variable's name is {name.upper()}")
        if name.startswith("VLLM_") and variables and name not in variables:
            raise UsageError(f"this vLLM has no variable {name}, and would ignore it")
    if settings.FAULT in command.env and command.env[settings.FAULT] != cell.fault:
        raise UsageError(f"set fault=NAME and not {settings.FAULT}, so that the run is marked")


def make_cell(config: CellConfig, platform: str, folders: Sequence[Path]) -> Cell:
    refuse_secrets(asdict(config))
    engine = config.engine
    _path("dataset", config.dataset)
    python = engine.python and str(_path("engine.python", shutil.which(engine.python) or engine.python).absolute())
    backends, variables, cache_dtypes = _engine_names(python, engine.env.get("PYTHONPATH"))
    backend, by_backend = _extensible("backend", config.backend, [AUTO, *settings.CPU_BACKENDS, *backends], folders)
    allocator, by_allocator = _extensible("allocator", config.allocator, ["integrated", "stock"], folders)
    devices = ",".join(map(str, config.devices)) if isinstance(config.devices, list) else config.devices
    named_data = config.dataset.lower() in (AUTO, GSM8K, BUILTIN)
    block_policy, block_size = policy.resolve(config.block_policy, checked("block_size", config.block_size), engine.env)
    window_layers = checked("window_layers", config.window_layers)
    cell = Cell(
        model=_model(config.model),
        platform=platform,
        dataset=config.dataset.lower() if named_data else config.dataset,
        dtype=checked("dtype", config.dtype),
        kv_cache_dtype=choose("kv_cache_dtype", config.kv_cache_dtype, cache_dtypes or [config.kv_cache_dtype]),
        tp=checked("tp", config.tp),
        devices=None if devices is None else str(devices),
        backend=backend,
        block_size=checked("block_size", block_size),
        block_policy=block_policy,
        padding=checked("padding", config.padding),
        layout=checked("layout", config.layout),
        allocator=allocator,
        fault=checked("fault", config.fault or NONE),
        window=checked("window", config.window),
        max_model_len=checked("engine.max_model_len", engine.max_model_len),
        chunk_tokens=checked("engine.chunk_tokens", engine.chunk_tokens),
        pool_tokens=checked("engine.pool_tokens", engine.pool_tokens),
        python=python,
        args=words_of(engine.args),
        env=engine.env,
        extensions=(*by_backend, *by_allocator),
        window_layers=window_layers,
        layers=layer_count(config.model) if window_layers == "alternate" else None,
    )
    _check_command(cell, variables)
    return cell
