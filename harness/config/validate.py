"""Config values, checked once, before any server starts."""

import re
import shutil
import unicodedata
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.config import block_policy, features
from harness.config.engine_args import check_words, flags_of, words_of
from harness.config.extensions import named_files, read_extension
from harness.config.keys import checked
from harness.config.model_traits import lists_only_full_attention
from harness.config.schema import CellConfig, SweepConfig
from harness.core.cell import AUTO, NONE, Cell, Extension
from harness.core.settings import MAX_TRACER_LAYERS, MAX_TRACER_MINUTES, OWN_DATASETS, TRACER
from harness.engine.build import find_build
from harness.engine.command import OPTIONAL_VARIABLES, V2_RUNNER, serve_command
from harness.models import tiny
from harness.models.config import check_servable, layer_count
from harness.plugin import settings
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.files import find_file
from harness.util.yaml_file import YAML_SUFFIXES

MAX_NAME_BYTES = 255  # A folder's, on common file systems.
JOINERS = "\u200c\u200d"


def _check_name(name: str) -> None:
    """Combining marks and joiners belong to their letter."""
    letters = "".join(char for char in name[1:] if unicodedata.category(char)[0] != "M" and char not in JOINERS)
    if not re.fullmatch(r"\w[\w .+-]{0,99}", name[:1] + letters) or len(name.encode()) > MAX_NAME_BYTES:
        raise UsageError(f"name={name!r}: use up to 100 letters, digits, spaces and . _ + - ({MAX_NAME_BYTES} bytes)")


def _check_values(section: Any, prefix: str = "") -> None:
    """Checks each value on its own, and puts its valid spelling in its place."""
    for name, value in vars(section).items():
        if is_dataclass(value):
            _check_values(value, f"{prefix}{name}.")
        else:
            vars(section)[name] = checked(prefix + name, value)


def check_sweep(config: SweepConfig) -> None:
    _check_name(config.name)
    _check_values(config)
    if config.budget_minutes is not None and not config.budget_minutes > 0:
        raise UsageError(f"budget_minutes={config.budget_minutes}: expected a number above 0")
    if not 0 <= config.tracer.minutes <= MAX_TRACER_MINUTES:
        raise UsageError(f"tracer.minutes={config.tracer.minutes}: expected a number from 0 to {MAX_TRACER_MINUTES}")
    if config.tracer.layers > MAX_TRACER_LAYERS:
        raise UsageError(f"tracer.layers={config.tracer.layers}: the limit is {MAX_TRACER_LAYERS}")
    if config.compute_capability and not re.fullmatch(r"\d{1,2}\.\d", config.compute_capability):
        raise UsageError(f"compute_capability={config.compute_capability}: expected a GPU's, such as 9.0")
    if config.transformers_reference and config.window_layers != "all":
        raise UsageError("transformers_reference puts a forced window on every layer; use window_layers=all")
    if config.transformers_reference and config.accuracy.apply_chat_template:
        raise UsageError("transformers_reference applies no chat template; leave out one of the two")
    for key in ("runs_dir", "reports_dir", "gsm8k_dir", "against", "anchor", "known_failures", "gate"):
        _path(key, getattr(config, key) or "")


def _path(key: str, value: str) -> Path:
    try:
        path = Path(value).expanduser()
        path.exists()
    except (OSError, RuntimeError) as error:  # A name that is too long, or a ~user who is not known.
        raise UsageError(f"{key}={value[:200]}: {getattr(error, 'strerror', error)}") from error
    return path


def _extensible(kind: str, value: str, builtin: Sequence[str], folders: Sequence[Path]) -> tuple[str, list[Extension]]:
    """The name of a backend or an allocator, and its YAML file's contents if it has one."""
    files = named_files(kind, folders)
    if value.lower().endswith(YAML_SUFFIXES):
        path = _path(kind, value)
    elif kind == "backend" and re.fullmatch(r"\w+(\.\w+)+", value):  # A class path.
        return value, []
    else:
        name = choose(kind, value, [*builtin, *files])
        if name not in files:
            return name, []
        path = files[name]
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
    """The backends, variables and cache dtypes that this vLLM knows."""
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
        if name == V2_RUNNER and name not in cell.env:
            continue  # A vLLM with one runner lacks it. The engine then says which runner it used.
        if name in OPTIONAL_VARIABLES and name not in cell.env:
            continue  # A vLLM that lacks one lacks what it switches off.
        if name.startswith("VLLM_") and variables and name not in variables:
            raise UsageError(f"this vLLM has no variable {name}, and would ignore it")
    if settings.FAULT in command.env and command.env[settings.FAULT] != cell.fault:
        raise UsageError(f"set fault=NAME and not {settings.FAULT}, so that the run is marked")


def make_cell(config: CellConfig, platform: str, folders: Sequence[Path]) -> Cell:
    """Each key goes to the Cell's field of the same name. Only those that need more than `checked` appear here."""
    refuse_secrets(asdict(config))
    config = deepcopy(config)
    _check_values(config)
    values = {field.name: getattr(config, field.name) for field in fields(CellConfig)}
    values |= vars(values.pop("engine"))
    del values["prefill"]
    engine = config.engine

    if engine.python:
        python = shutil.which(engine.python) or engine.python
        values["python"] = str(_path("engine.python", python).absolute())
    backends, variables, cache_dtypes = _engine_names(values["python"], engine.env.get("PYTHONPATH"))
    backends = [AUTO, *settings.CPU_BACKENDS, *backends]
    values["backend"], backend_files = _extensible("backend", config.backend, backends, folders)
    values["allocator"], allocator_files = _extensible("allocator", config.allocator, ["integrated", "stock"], folders)
    if cache_dtypes:
        values["kv_cache_dtype"] = choose("kv_cache_dtype", config.kv_cache_dtype, cache_dtypes)
    build = find_build(values["python"], engine.env.get("PYTHONPATH"))
    values["speculation"] = features.speculation(config.speculation, build)
    values["kv_connector"] = features.kv_connector(config.kv_connector, build)
    values["flags"] = features.flags(config.flags, build)

    _path("dataset", config.dataset)
    if config.dataset.lower() in (*OWN_DATASETS, TRACER):
        values["dataset"] = config.dataset.lower()
    if config.devices is not None:
        devices = config.devices if isinstance(config.devices, list) else [config.devices]
        values["devices"] = ",".join(map(str, devices))
    policy, block_size = block_policy.resolve(config.block_policy, config.block_size, engine.env)
    values["block_policy"] = policy
    values["block_size"] = checked("block_size", block_size)
    values["model"] = _model(config.model)
    values["fault"] = config.fault or NONE
    values["args"] = words_of(engine.args)
    if config.window_layers == "alternate" or (config.window and lists_only_full_attention(values["model"])):
        values["layers"] = layer_count(config.model)

    cell = Cell(platform=platform, extensions=(*backend_files, *allocator_files), **values)
    _check_command(cell, variables)
    return cell
