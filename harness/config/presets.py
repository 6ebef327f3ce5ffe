"""A user's own config folder, as a source for Hydra: files are read as people save them, and checked by line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.extensions import yaml_files
from harness.config.keys import ARGS, CELL_KEYS, GROUPS, TYPES, checked, is_text, spelled, without_overlay
from harness.config.override_line import axis_lines, parse_axis, value_of
from harness.config.schema import SweepConfig
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.files import find_file, read_text
from harness.util.yaml_file import MAX_YAML_BYTES, YAML_SUFFIXES, as_typed, compose_yaml, entries, is_null, refusal

MAX_PRESET_VALUES = 2000
GLOBAL = "_global_"
AXES = "hydra.sweeper.params"
OPEN_SECTIONS = ("baseline", "floor", "engine.env", "hydra", "hydra.sweeper")
HEADER = re.compile(r"\A(?:\s*(?:#.*|---)\n)*?\s*#\s*@package\s+(\S+)", re.IGNORECASE)


@contextmanager
def _at(path: Path, node: yaml.Node, key: str = "") -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise refusal(path, node, f"{key}: {str(error).splitlines()[0]}") from error
    except UsageError as error:
        if str(error).startswith(f"{path}, line"):
            raise
        raise refusal(path, node, error) from error


def _data(path: Path, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _data(path, value) for key, value in entries(path, node)}
    if isinstance(node, yaml.SequenceNode):
        return [_data(path, item) for item in node.value]
    if not node.tag.endswith((":null", ":bool", ":int", ":float")):
        return node.value
    try:
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, LookupError) as error:
        raise refusal(path, node, f"{node.value[:40]!r} is no {node.tag.rpartition(':')[2]}") from error


def _typed(path: Path, key: str, node: yaml.Node) -> Any:
    """As text. Among `engine.args`, a mapping or list is JSON that YAML has read as its own."""
    if without_overlay(key.lower()) != ARGS or not isinstance(node, yaml.SequenceNode):
        return as_typed(path, node)
    return [item.value if isinstance(item, yaml.ScalarNode) else json.dumps(_data(path, item)) for item in node.value]


def _is_section(key: str) -> bool:
    inner = without_overlay(key.lower())
    return inner in OPEN_SECTIONS or is_dataclass(TYPES.get(inner))


def _leaves(path: Path, node: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Each dotted key, its node and its value's node."""
    for name, value in entries(path, node):
        key = prefix + name.value
        if _is_section(key) and (isinstance(value, yaml.MappingNode) or is_null(value)):
            yield from _leaves(path, value, f"{key}.")
        else:
            yield key, name, value


def _axes(path: Path, node: yaml.Node, where: str) -> dict[str, Any]:
    """As text, which is all that Hydra takes here. An empty one is no axis."""
    axes = {}
    for key, name, inner in _leaves(path, node, ""):
        with _at(path, name):
            value = None if is_null(inner) else _typed(path, key, inner)
            if value is not None and (isinstance(value, list) or "${" not in value):
                axis = parse_axis(key, value, where)
                for line in axis_lines(axis):
                    value_of(line)
                value = str(axis.input_line).partition("=")[2] if isinstance(value, list) else value
            if (key := spelled(key)) in axes:
                raise UsageError(f"{key} is set twice")
            axes[key] = value or ""
    return axes


def _value(path: Path, key: str, node: yaml.Node, schema: DictConfig) -> Any:
    if key == AXES:
        return _axes(path, node, AXES)
    if key == "parts" and isinstance(node, yaml.SequenceNode):
        return [_axes(path, part, key) for part in node.value]
    if key == "defaults":
        return _defaults(path, node)
    if key.startswith("hydra."):
        return _data(path, node)
    if key in GROUPS and not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{key} is a group: choose its option under `defaults`, with `- override /{key}: NAME`")
    typed = (is_text(key) or without_overlay(key) == ARGS) and not is_null(node)
    value = _typed(path, key, node) if typed else _data(path, node)
    refuse_secrets({key: value})
    OmegaConf.update(schema, without_overlay(key), value, merge=False)
    if "${" not in str(value):
        checked(key, value)
    return value


def _defaults(path: Path, node: yaml.Node) -> list[Any]:
    """In lower case, which is how the shipped groups are spelled, and as good as any for a user's files."""
    found: list[Any] = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [] if is_null(node) else [node]:
        entry = _data(path, item)
        pairs = entry.items() if isinstance(entry, dict) and len(entry) == 1 else ()
        if isinstance(entry, str):
            found.append(entry.lower())
        elif not pairs or not all(isinstance(option, str | list | None) for _, option in pairs):
            raise refusal(path, item, "an entry of `defaults` looks like `- override /platform: cpu`")
        for group, option in pairs:
            plain = isinstance(option, str) and "${" not in option
            found.append({group.lower(): option.lower() if plain else option})
    return found


def _key(typed: str) -> str:
    if not typed.lower().startswith("hydra."):
        return "defaults" if typed.lower() == "defaults" else spelled(typed)
    if typed.lower().startswith("hydra.sweeper."):
        return choose("key", typed, (AXES, "hydra.sweeper.max_batch_size"))
    return "hydra." + re.sub(r"^\w+", lambda section: section[0].lower(), typed[len("hydra.") :])


def read_preset(path: Path, package: str) -> dict[str, Any]:
    """The file's values. `package` is where Hydra puts them: `_global_`, or a section such as `accuracy`."""
    root = compose_yaml(path, MAX_PRESET_VALUES)
    if root is None or is_null(root):
        return {}
    if package != GLOBAL and not _is_section(package):
        entries(path, root)
        return _data(path, root)
    prefix = "" if package == GLOBAL else f"{package}."
    schema, flat = OmegaConf.structured(SweepConfig), dict[str, Any]()
    for typed, name, node in _leaves(path, root, prefix):
        with _at(path, name, typed):
            key = _key("defaults" if typed.lower() == f"{prefix}defaults" else typed)
            if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in flat):
                raise UsageError(f"{key} is set twice")
            flat[key] = _value(path, key, node, schema)
    # A value set here replaces the platform's axis of that name, as one on the command line does.
    if not prefix and (single := [key for key in flat if key in CELL_KEYS]):
        flat[AXES] = dict.fromkeys(single, "") | flat.get(AXES, {})
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, last = key.removeprefix(prefix).split(".")
        place = values
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return values


class UserSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "kvharness"

    def _folder(self, group: str) -> Path:
        folder = Path(unquote(self.path, errors="surrogateescape"))
        for name in filter(None, group.split("/")):
            folder = find_file(folder, name)
        return folder

    def _file(self, config_path: str) -> Path | None:
        """The top level is left out: config.yaml and the schema are ours."""
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        path = find_file(self._folder(group), *(name + suffix for suffix in YAML_SUFFIXES))
        return path if group and path.is_file() else None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path
        header, group = HEADER.match(read_text(path, MAX_YAML_BYTES)), config_path.split("/")[0]
        package = header[1].lower() if header else GLOBAL if group in GROUPS and not _is_section(group) else None
        if group in GROUPS and package not in (None, GLOBAL) and not _is_section(str(package)):
            raise UsageError(f"{path}, line 1: its header should be `# @package {GLOBAL}`")
        values = read_preset(path, package or config_path.rpartition("/")[0].replace("/", "."))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._folder(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [] if results_filter is ObjectType.GROUP else sorted(yaml_files(config_path, [self._folder("")]))


class _SearchFirst(SearchPathPlugin):
    folder: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            place = quote(str(self.folder), errors="surrogateescape")
            search_path.prepend("--config-dir", f"{UserSource.scheme()}://{place}", anchor="main")


@contextmanager
def searched_first(folder: Path | None) -> Iterator[None]:
    """While Hydra is initialised inside, a file in `folder` hides a shipped one of the same name."""
    if folder:
        for plugin in (UserSource, _SearchFirst):
            Plugins.instance().register(plugin)
    _SearchFirst.folder = folder
    try:
        yield
    finally:
        _SearchFirst.folder = None
