"""Reads a model's configuration, without its weights."""

import codecs
import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.models import tiny
from harness.models.shapes import UnknownCache
from harness.util.errors import UsageError
from harness.util.files import find_file, lower_keys, parse_json, read_text
from harness.util.installation import install_command

MAX_LAYERS = 1000
MAX_SIZE = 2**24
SIZE_KEY = re.compile(r"(_dim|_size|_heads?|_state|_conv|_kernel|_groups)$")
MAX_CONFIG_BYTES = 16 * 2**20
MODELOPT_FILE = "hf_quant_config.json"
NAMED_VALUES = ("model_type", "dtype", "torch_dtype", "layer_types")


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return find_file(path, "config.json")
    if model.lower() in tiny.CONFIGS:
        return tiny.cached(model.lower()) / "config.json"
    if path.exists() or path.suffix.lower() == ".json" or path.is_absolute() or model.startswith("."):
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise UsageError(
            f"'{model}' is no file or folder, and its config.json could not be fetched from the hub "
            f"({type(error).__name__}). Check the name, or pass the path of a config.json"
        ) from error


def _parse(path: Path) -> Any:
    try:
        return parse_json(read_text(path, MAX_CONFIG_BYTES))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def _lower(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_lower, value))
    return value.lower() if isinstance(value, str) else value


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _tidy(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Puts names in lower case, since transformers would take its default for a key in another case."""
    values = lower_keys(values)
    for key, value in values.items():
        if key.endswith("_config") and isinstance(value, dict):
            values[key] = _tidy(value, path)
        elif key == "text_config" and value is not None:
            raise _refusal(path, key, "text_config must be a JSON object")
        elif key == "architectures" and value is not None and not _is_names(value):
            raise _refusal(path, key, "architectures must be a list of names")
        elif key in ("dtype", "torch_dtype") and not isinstance(value, str | None):
            raise _refusal(path, key, f"{key} must be a name, such as bfloat16")
        elif key in NAMED_VALUES:
            values[key] = _lower(value)
        elif re.search("layers?$", key) and isinstance(value, int | float) and value > MAX_LAYERS:
            raise _refusal(path, key, f"{key} is over the limit of {MAX_LAYERS}")
        elif key.endswith("_heads") and isinstance(value, str):
            raise _refusal(path, key, f"{key} must be a number, not {value!r}")
        elif SIZE_KEY.search(key) and isinstance(value, int | float) and value > MAX_SIZE:
            raise _refusal(path, key, f"{key} is over the limit of {MAX_SIZE:,}")
    return values


def _in_both_spellings(written: dict[str, Any], tidy: dict[str, Any]) -> dict[str, Any]:
    """A few models' own keys have capitals, such as LFM2's conv_L_cache."""
    values = dict(tidy)
    for key, value in written.items():
        tidy_value = tidy[key.lower()]
        if key.lower().endswith("_config") and isinstance(value, dict) and key in tidy:
            values[key] = _in_both_spellings(value, tidy_value)
        else:
            values[key] = tidy_value
    return values


@dataclass(frozen=True)
class ModelFile:
    """Holds a config.json. `values` has names in lower case, and any `quantization_config` of a file beside it."""

    path: Path
    values: dict[str, Any]
    written: dict[str, Any]

    def for_vllm(self) -> dict[str, Any]:
        return _in_both_spellings(self.written, self.values)

    def refusal(self, key: str, cause: str) -> UsageError:
        return _refusal(self.path, key, cause)


def _modelopt_file(model: str, config_path: Path) -> Path | None:
    """Finds the file in which ModelOpt up to 0.29 states the quantisation, the cache's too."""
    path = find_file(config_path.parent, MODELOPT_FILE)
    if path.is_file():
        return path if config_path.name.lower() == "config.json" else None
    if Path(model).expanduser().exists() or model.lower() in tiny.CONFIGS:
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, MODELOPT_FILE))
    except EntryNotFoundError:  # Also offline, where vLLM would not see the file either.
        return None
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise UsageError(f"{MODELOPT_FILE} of '{model}' could not be looked up ({type(error).__name__})") from error


def read_model(model: str) -> ModelFile:
    """Reads a hub name, a folder or the file itself, with nothing filled in."""
    path = _locate(model)
    written = _parse(path)
    values = _tidy(written, path) if isinstance(written, dict) else {}
    if not isinstance(values.get("model_type"), str) or not values["model_type"]:
        raise UsageError(f"{path}: not a model's config.json: it names no model_type")
    if values.get("quantization_config") is None and (modelopt_path := _modelopt_file(model, path)):
        quantization = _parse(modelopt_path)
        if not isinstance(quantization, dict):
            raise UsageError(f"{modelopt_path}: expected a JSON object")
        values["quantization_config"] = _tidy(quantization, modelopt_path)
    return ModelFile(path, values, written)


@cache
def check_servable(folder: Path) -> None:
    """The engine reads a model's config.json itself, and is stricter than we are."""
    path = find_file(folder, "config.json")
    if path.name != "config.json":
        raise UsageError(f"{path}: vLLM looks for config.json in lower case; rename it")
    _parse(path)
    if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{path}, line 1: vLLM cannot read a file that starts with a BOM; save it as plain UTF-8")


@cache
def layer_count(model: str) -> int:
    file = read_model(model)
    layers = file.values.get("num_hidden_layers")
    if type(layers) is not int or not 0 < layers <= MAX_LAYERS:
        raise UsageError(f"{file.path}: window_layers=alternate needs num_hidden_layers, from 1 to {MAX_LAYERS}")
    return layers


def _refusal(path: Path, key: str, cause: str) -> UsageError:
    """Makes an error that names the line of the key, if the file has it."""
    text = read_text(path, MAX_CONFIG_BYTES)
    match = key and re.search(f'"{re.escape(key)}"', text, re.IGNORECASE)
    line = text.count("\n", 0, match.start()) + 1 if match else None
    return UsageError(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")


def is_listed(name: str, packages: Path, *more_tables: Path) -> bool:
    """Looks into the source of transformers' tables, which spares a typo the seconds that it takes to import.

    `packages` is the folder that holds transformers. If it does not, any name may be listed.
    """
    tables = list(packages.glob("transformers/models/auto/*.py"))
    if not tables:
        return True
    entry = re.compile(f'"{re.escape(name)}"|^ +{re.escape(name)}=', re.IGNORECASE | re.MULTILINE)
    return any(entry.search(table.read_text("utf-8")) for table in [*more_tables, *tables] if table.exists())


def _transformers_folder() -> Path:
    spec = find_spec("transformers")
    if not spec or not spec.origin:
        raise UsageError(f"reading a model's shape needs transformers: {install_command('plan')}")
    return Path(spec.origin).parent


def has_task(model_type: str, task: str) -> bool:
    """`task` is such as MASKED_LM. Its table is read as text: transformers imports it only where torch is installed."""
    source = (_transformers_folder() / "models" / "auto" / "modeling_auto.py").read_text("utf-8")
    table = source.partition(f"\nMODEL_FOR_{task}_MAPPING_NAMES = ")[2].partition("\n)\n")[0]
    return f'"{model_type}"' in table


def load_config(file: ModelFile) -> Any:
    """Returns transformers' configuration of the language model, which fills in what the file leaves out."""
    name = file.values["model_type"]
    unknown = UnknownCache(f"transformers does not know the model_type {name!r}")
    if not is_listed(name, _transformers_folder().parent):
        raise unknown

    from transformers import CONFIG_MAPPING

    spellings = {known.lower(): known for known in CONFIG_MAPPING}
    if name not in spellings:
        raise unknown
    values = file.values | {"model_type": spellings[name]}
    values.pop("time_step_limit", None)  # It shapes no cache, and its infinity has several spellings.
    try:
        config = CONFIG_MAPPING[spellings[name]](**values).get_text_config()
    except Exception as error:  # Each configuration class validates in its own way.
        cause = " ".join(str(error).split())
        raise file.refusal(cause.partition("field '")[2].partition("'")[0], cause) from error
    if not hasattr(config, "model_type"):
        raise file.refusal("text_config", f"a {name} model has no such nested configuration")
    return config
