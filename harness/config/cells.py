"""Makes one checked Cell from the values of its keys, before any server starts."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.config.engine_args import check_words, flags_of, words_of
from harness.config.extensions import config_folders, read_extension, yaml_files
from harness.config.keys import ENV, checked
from harness.config.schema import SweepConfig
from harness.core.cell import AUTO, FLAG_PREFIX, NONE, OFF, Cell, Extension, Speculation
from harness.core.settings import GSM8K, OWN_DATASETS, TRACER
from harness.engine.build import find_build
from harness.engine.command import OPTIONAL_VARIABLES, V2_RUNNER, serve_command
from harness.kv.planner import POLICIES, parse_lengths
from harness.models import tiny
from harness.models.config import check_servable, layer_count, read_model
from harness.plugin import settings as plugin
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose, unknown_key
from harness.util.files import find_file, usable_path
from harness.util.yaml_file import YAML_SUFFIXES

CLASS_PATH = re.compile(r"\w+(\.\w+)+")
MAX_DRAFT_TOKENS = 128  # vLLM's limit.
PREFILL = "prefill."
# transformers gives these a `layer_types` that their config.json need not state.
IMPLY_LAYER_TYPES = ("qwen2", "qwen2_moe", "qwen3")

Values = Mapping[str, Any]  # By dotted key.


def under(values: Values, prefix: str) -> dict[str, Any]:
    """Returns the values whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


@cache
def _stated(model: str) -> dict[str, Any]:
    """Returns nothing if the file cannot be had. A dry run does without, and an engine would not start."""
    try:
        return read_model(model).values
    except UsageError:
        return {}


def has_mla(model: str) -> bool:
    values = _stated(model)
    return bool((values.get("text_config") or values).get("kv_lora_rank"))


def _lists_only_full_attention(model: str) -> bool:
    """Says whether vLLM ignores a `sliding_window` for this model, unless `layer_types` is overridden too."""
    values = _stated(model)
    if listed := values.get("layer_types"):
        return isinstance(listed, list) and all(kind == "full_attention" for kind in listed)
    return values.get("model_type") in IMPLY_LAYER_TYPES and not values.get("use_sliding_window")


@cache
def _vllm_names(python: str | None, python_path: str | None) -> dict[str, Sequence[str]]:
    """Reads the names that an engine's vLLM knows from its source. An empty list means that it does not say."""
    build = find_build(python, python_path)
    return {
        "backends": build.backend_names(),
        "variables": build.variable_names(),
        "cache_dtypes": build.cache_dtypes(),
        "methods": build.speculation_methods(),
        "connectors": build.connector_names(),
        "flags": build.flag_names(),
    }


def _extensible(kind: str, value: str, builtin: Sequence[str], config_dir: Path | None) -> tuple[str, list[Extension]]:
    """Returns the name of a backend or an allocator, and its YAML file's contents if it has one."""
    if value.lower().endswith(YAML_SUFFIXES):
        path = usable_path(kind, value)
    elif kind == "backend" and CLASS_PATH.fullmatch(value):
        return value, []
    else:
        files = yaml_files(f"{kind}s", config_folders(config_dir))
        name = choose(kind, value, [*builtin, *files])
        if name not in files:
            return name, []
        path = files[name]
    extension = read_extension(kind, path.absolute())
    if extension.name in builtin:
        raise UsageError(f"{path}: the name {extension.name} is taken by a built-in {kind}; rename the file")
    return extension.name, [extension]


def _model(value: str) -> str:
    folder = usable_path("model", value)
    if find_file(folder, "config.json").is_file():
        check_servable(folder.resolve())
        return str(folder.resolve())
    if value.lower() in tiny.CONFIGS:
        return str(tiny.cached(value.lower()))
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value):
        raise UsageError(f"model={value}: neither a hub name nor a folder with a config.json")
    return value


def _dataset(value: str) -> str:
    usable_path("dataset", value)
    if value.lower() == AUTO:
        return GSM8K
    return value.lower() if value.lower() in (*OWN_DATASETS, TRACER) else value


def _block_policy(name: str, block_size: Any, lengths: str | None) -> tuple[str, int | None]:
    """Returns the policy and its block size. `manual-96` names both, so that one axis can mix sizes and policies."""
    if block_size == AUTO:
        block_size = None
    if sized := re.fullmatch(r"manual-([0-9]{1,9})", name, re.IGNORECASE):
        if block_size not in (None, int(sized[1])):
            raise UsageError(f"block_policy={name} contradicts block_size={block_size}; set block_size=auto")
        name, block_size = "manual", checked("block_size", sized[1])
    policy = choose("block_policy", name, POLICIES)
    if policy == "manual" and block_size is None:
        raise UsageError("block_policy=manual needs a block_size; block_policy=manual-96 gives both")
    if lengths:
        try:
            parse_lengths(lengths)
        except ValueError as error:
            raise UsageError(f"{plugin.LENGTHS}: {error}") from error
    return policy, block_size


def _speculation(value: str, methods: Sequence[str]) -> str:
    if value in (AUTO, OFF):
        return value
    asked = Speculation.parse(value)
    if asked is None or not 1 <= asked.tokens <= MAX_DRAFT_TOKENS:
        raise UsageError(
            f"speculation={value}: expected METHOD[-TOKENS][:DRAFT_MODEL] with 1 to {MAX_DRAFT_TOKENS} tokens, "
            "such as ngram or mtp-2"
        )
    method = choose("method of speculation", asked.method, methods or [asked.method])
    return method + value.removeprefix(asked.method)


def _flags(values: Values, known: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Sorts the flags by name. One that is `auto` is left out, as it is from the command."""
    given = []
    for name, value in values.items():
        flag = name.partition(".")[0]
        if known and flag not in known:
            raise unknown_key(flag, known, "flag of vLLM")
        if value == "":
            raise UsageError(f"flags.{name} has no value; a switch takes on or off")
        if value not in (None, AUTO):
            given.append((name, json.dumps(value) if isinstance(value, list) else value))
    return tuple(sorted(given))


def _check_command(cell: Cell, variables: Sequence[str]) -> None:
    command = serve_command(cell)
    refuse_secrets(command.env, "engine.env")
    refuse_secrets([{flag: value} for flag, value in flags_of(command.args)])
    check_words(cell.args)
    for name in command.env:
        if name.upper().startswith(("VLLM_", "KVHARNESS_")) and not name.isupper():
            raise UsageError(f"engine.env.{name} would be ignored: the variable's name is {name.upper()}")
        # A vLLM that lacks one of our own variables also lacks what it switches.
        is_ours = name in (V2_RUNNER, *OPTIONAL_VARIABLES) and name not in cell.env
        if name.startswith("VLLM_") and variables and name not in variables and not is_ours:
            raise UsageError(f"this vLLM has no variable {name}, and would ignore it")
    if command.env.get(plugin.FAULT, cell.fault) != cell.fault:
        raise UsageError(f"set fault=NAME and not {plugin.FAULT}, so that the run is marked")


def _one_server(values: Values, config: SweepConfig, config_dir: Path | None) -> Cell:
    """Gives each key to the Cell's field of the same name. Only those that need more than `checked` appear here."""
    values = {key: checked(key, value) for key, value in values.items()}
    fields = {key.removeprefix("engine."): value for key, value in values.items()}
    fields = {name: value for name, value in fields.items() if "." not in name}
    fields["env"] = env = under(values, ENV)
    fields["args"] = words_of(fields["args"])
    if python := fields["python"]:
        fields["python"] = str(usable_path("engine.python", shutil.which(python) or python).absolute())

    known = _vllm_names(fields["python"], env.get("PYTHONPATH"))
    backends = [AUTO, *plugin.CPU_BACKENDS, *known["backends"]]
    fields["backend"], backend_files = _extensible("backend", fields["backend"], backends, config_dir)
    allocators = ["integrated", "stock"]
    fields["allocator"], allocator_files = _extensible("allocator", fields["allocator"], allocators, config_dir)
    if known["cache_dtypes"]:
        fields["kv_cache_dtype"] = choose("kv_cache_dtype", fields["kv_cache_dtype"], known["cache_dtypes"])
    if known["connectors"] and not CLASS_PATH.fullmatch(fields["kv_connector"]):
        fields["kv_connector"] = choose("kv_connector", fields["kv_connector"], [AUTO, OFF, *known["connectors"]])
    fields["speculation"] = _speculation(fields["speculation"], known["methods"])
    fields["flags"] = _flags(under(values, FLAG_PREFIX), known["flags"])

    fields["model"] = _model(fields["model"])
    fields["dataset"] = _dataset(fields["dataset"])
    fields["fault"] = fields["fault"] or NONE
    if fields["dtype"] is None:
        fields["dtype"] = AUTO if fields["dataset"] == TRACER else checked("dtype", config.evaluation_dtype)
    if isinstance(fields["devices"], list):
        fields["devices"] = ",".join(map(str, fields["devices"]))
    elif fields["devices"] is not None:
        fields["devices"] = str(fields["devices"])
    policy = _block_policy(fields["block_policy"], fields["block_size"], env.get(plugin.LENGTHS))
    fields["block_policy"], fields["block_size"] = policy
    if not fields["window"]:
        fields["window_layers"] = "all"
    elif fields["window_layers"] == "alternate" or _lists_only_full_attention(fields["model"]):
        fields["layers"] = layer_count(fields["model"])

    cell = Cell(platform=config.device_kind, extensions=(*backend_files, *allocator_files), **fields)
    _check_command(cell, known["variables"])
    return cell


def make_cell(values: Values, config: SweepConfig, config_dir: Path | None) -> Cell:
    """Makes a cell, with its prefill server where `prefill.KEY` sets that apart."""
    cell = _one_server(values, config, config_dir)
    if not cell.prefill_side:
        return cell
    prefill = _one_server({**values, **under(values, PREFILL)}, config, config_dir)
    if prefill.dataset != cell.dataset or not prefill.prefill_side:
        raise UsageError("the prefill server needs the cell's dataset, and a kv_connector that joins two servers")
    return cell if prefill == cell else replace(cell, prefill=prefill)
