"""Gives Hydra the files of `--config-dir`, read as people save them and checked line by line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.extensions import yaml_files
from harness.config.keys import ARGS, CELL_KEYS, GROUPS, checked, is_section, is_text, spelled, without_overlay
from harness.config.override_line import axis_values, parse_axis
from harness.config.schema import SweepConfig
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.files import find_file, read_text
from harness.util.yaml_file import MAX_YAML_BYTES, NOT_A_MAPPING, YAML_SUFFIXES, plain, read_yaml, refusal

MAX_PRESET_VALUES = 2000
GLOBAL = "_global_"
AXES = "hydra.sweeper.params"
HEADER = re.compile(r"\A(?:\s*(?:#.*|---)\n)*?\s*#\s*@package\s+(\S+)", re.IGNORECASE)


def _as_text(key: str, data: Any) -> Any:
    """Keeps values as they were typed. A mapping or list among `engine.args` is written out as JSON again."""
    if without_overlay(key) == ARGS and isinstance(data, list):
        return [str(item) if isinstance(item, str) else json.dumps(plain(item)) for item in data]
    return plain(data, as_text=True)


def _default(entry: Any) -> Any:
    """Puts an entry of Hydra's defaults list in lower case, like the shipped groups."""
    if isinstance(entry, str):
        return entry.lower()
    if isinstance(entry, dict) and len(entry) == 1:
        group, option = entry.popitem()
        if isinstance(option, str) and "${" not in option:
            option = option.lower()
        if isinstance(option, str | list | None):
            return {group.lower(): option}
    raise UsageError("an entry of `defaults` looks like `- override /platform: cpu`")


class _PresetReader:
    """Checks a file against the schema. `place` is the key being read, whose line an error names."""

    def __init__(self) -> None:
        self.schema = OmegaConf.structured(SweepConfig)
        self.place: object = None

    def settings(self, data: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        if not isinstance(data, dict | None):
            raise UsageError(NOT_A_MAPPING)
        for self.place, value in (data or {}).items():
            key = f"{prefix}{self.place}"
            holds_keys = is_section(key) or key.lower() in ("hydra", "hydra.sweeper")
            if holds_keys and isinstance(value, dict | None):
                yield from self.settings(value, f"{key}.")
            else:
                yield key, value

    def axes(self, data: Any, where: str) -> dict[str, str]:
        """Returns each key's values as one text, which is all that Hydra takes here. An empty text is no axis."""
        axes: dict[str, str] = {}
        for typed_key, value in self.settings(data):
            key = spelled(typed_key)
            if key in axes:
                raise UsageError(f"{key} is set twice")
            values = _as_text(key, value)
            axes[key] = values or ""
            if isinstance(values, list) or (values is not None and "${" not in values):
                axis = parse_axis(key, values, where)
                axes[key] = str(axis.input_line).partition("=")[2]
                for line, each in axis_values(axis).items():
                    if "${" not in line:
                        checked(key, each)
        return axes

    def value(self, key: str, data: Any) -> Any:
        if key == AXES:
            return self.axes(data, AXES)
        if key in ("parts", "verify_parts") and isinstance(data, list):
            return [self.axes(part, key) for part in data]
        if key == "defaults":
            entries = plain(data) or []
            return list(map(_default, entries if isinstance(entries, list) else [entries]))
        if key.startswith("hydra."):
            return plain(data)
        if key in GROUPS:
            raise UsageError(f"{key} is a group: choose its option under `defaults`, with `- override /{key}: NAME`")
        stays_text = is_text(key) or without_overlay(key) == ARGS
        value = _as_text(key, data) if stays_text else plain(data)
        refuse_secrets({key: value})
        OmegaConf.update(self.schema, without_overlay(key), value, merge=False)  # Refuses a wrong type.
        if "${" not in str(value):
            checked(key, value)
        return value

    def preset(self, data: Any, prefix: str) -> DictConfig:
        preset = OmegaConf.create()
        values: dict[str, Any] = {}
        for typed_key, value in self.settings(data, prefix):
            key = _file_key(typed_key, prefix)
            if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in values):
                raise UsageError(f"{key} is set twice")
            values[key] = self.value(key, value)
            OmegaConf.update(preset, key.removeprefix(prefix), values[key], merge=False)
        # A value set here replaces the platform's axis of that name, as one on the command line does.
        cleared_axes = {key: "" for key in values if key in CELL_KEYS}
        if cleared_axes and not prefix:
            OmegaConf.update(preset, AXES, cleared_axes | values.get(AXES, {}), merge=False)
        return preset


def _file_key(typed: str, prefix: str) -> str:
    """Spells a key, which may be one that only a file can hold."""
    lower = typed.lower()
    if lower == f"{prefix}defaults":
        return "defaults"
    if lower.startswith("hydra.sweeper."):
        return choose("key", typed, (AXES, "hydra.sweeper.max_batch_size"))
    if lower.startswith("hydra."):
        return re.sub(r"^\w+\.\w*", lambda section: section[0].lower(), typed)
    return spelled(typed)


def read_preset(path: Path, package: str) -> DictConfig:
    """Reads one file. `package` is where Hydra puts its values: `_global_`, or a section such as `accuracy`."""
    data = read_yaml(path, MAX_PRESET_VALUES)
    reader = _PresetReader()
    try:
        if package == GLOBAL or is_section(package):
            preset = reader.preset(data, "" if package == GLOBAL else f"{package}.")
        else:  # Such as a launcher's own settings.
            preset = DictConfig(plain(data) or {})
    except OmegaConfBaseException as error:
        raise refusal(path, reader.place, f"{reader.place}: {str(error).splitlines()[0]}") from error
    except UsageError as error:
        raise refusal(path, reader.place, error) from error
    if not preset:
        raise UsageError(f"{path}: the file sets nothing")
    return preset


def _package(path: Path, group: str) -> str | None:
    """Reads Hydra's `# @package` header. An experiment, a platform and a launcher are global without one."""
    header = HEADER.match(read_text(path, MAX_YAML_BYTES))
    if not header:
        return GLOBAL if group in GROUPS and not is_section(group) else None
    package = header[1].lower()
    if group in GROUPS and package != GLOBAL and not is_section(package):
        raise UsageError(f"{path}, line 1: its header should be `# @package {GLOBAL}`")
    return package


class _UserFolder(ConfigSource):
    """Finds files whatever their letter case and suffix, which Hydra's own source does not."""

    @staticmethod
    def scheme() -> str:
        return "kvharness"

    def _folder(self, group: str) -> Path:
        folder = Path(unquote(self.path, errors="surrogateescape"))
        for name in filter(None, group.split("/")):
            folder = find_file(folder, name)
        return folder

    def _file(self, config_path: str) -> Path:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return find_file(self._folder(group), *(name + suffix for suffix in YAML_SUFFIXES))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        *groups, _ = config_path.split("/")
        package = _package(path, groups[0])
        preset = read_preset(path, package or ".".join(groups))
        return ConfigResult(self.provider, self.full_path(), preset, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._folder(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        """Counts only the files in a group: config.yaml and the schema are ours."""
        return "/" in config_path.lstrip("/") and self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return []
        return sorted(yaml_files(config_path, [self._folder("")]))


class SearchFirst(SearchPathPlugin):
    """Lets a file in `folder` hide a shipped one of the same name, whenever Hydra is initialised."""

    folder: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            Plugins.instance().register(_UserFolder)
            address = quote(str(self.folder), errors="surrogateescape")
            search_path.prepend("--config-dir", f"{_UserFolder.scheme()}://{address}", anchor="main")
