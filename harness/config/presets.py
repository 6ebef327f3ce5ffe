"""One file of a user's config folder, read as people save it. Whatever is wrong is refused with its line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.keys import ARGS, CELL_KEYS, GROUPS, checked, is_section, is_text, spelled, without_overlay
from harness.config.override_line import axis_lines, parse_axis, value_of
from harness.config.schema import SweepConfig
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, choose
from harness.util.yaml_file import as_typed, compose_yaml, entries, is_null, items, refusal

MAX_PRESET_VALUES = 2000
GLOBAL = "_global_"
AXES = "hydra.sweeper.params"


@contextmanager
def _line_of(path: Path, node: yaml.Node, key: str) -> Iterator[None]:
    """Adds the file and the node's line to an error that has none yet."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise refusal(path, node, f"{key}: {str(error).splitlines()[0]}") from error
    except UsageError as error:
        if str(error).startswith(f"{path}, line"):
            raise
        raise refusal(path, node, error) from error


def _yaml_scalar(node: yaml.Node) -> Any:
    """Null, a boolean or a number. Anything else, such as a date, stays text."""
    kind = node.tag.rpartition(":")[2]
    if kind not in ("null", "bool", "int", "float"):
        return node.value
    try:
        return yaml.constructor.SafeConstructor().construct_object(node)
    except (ValueError, LookupError) as error:
        raise UsageError(f"{node.value[:40]!r} is no {kind}") from error


_as_yaml = partial(as_typed, read_scalar=_yaml_scalar)


def _as_text(path: Path, key: str, node: yaml.Node) -> Any:
    """Among `engine.args`, a mapping or list is JSON that YAML has parsed, so it is written out again."""
    if is_null(node):
        return None
    if without_overlay(key.lower()) != ARGS or not isinstance(node, yaml.SequenceNode):
        return as_typed(path, node)
    return [
        item.value if isinstance(item, yaml.ScalarNode) else json.dumps(_as_yaml(path, item)) for item in node.value
    ]


def _settings(path: Path, node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Each dotted key, with its node and its value's node."""
    for key_node, value_node in entries(path, node):
        key = prefix + key_node.value
        if is_section(key) and (isinstance(value_node, yaml.MappingNode) or is_null(value_node)):
            yield from _settings(path, value_node, f"{key}.")
        else:
            yield key, key_node, value_node


def _axes(path: Path, node: yaml.Node, where: str) -> dict[str, Any]:
    """Each key's values as one text, which is all that Hydra takes here. An empty text is no axis."""
    axes = {}
    for typed_key, key_node, value_node in _settings(path, node):
        with _line_of(path, key_node, typed_key):
            key = spelled(typed_key)
            if key in axes:
                raise UsageError(f"{key} is set twice")
            values = _as_text(path, key, value_node)
            axes[key] = values or ""
            if isinstance(values, list) or (values is not None and "${" not in values):
                axis = parse_axis(key, values, where)
                for line in axis_lines(axis):
                    value_of(line)  # Refuses a bad value.
                if isinstance(values, list):
                    axes[key] = str(axis.input_line).partition("=")[2]
    return axes


def _default(path: Path, node: yaml.Node) -> Any:
    """An entry of the defaults list, in lower case like the shipped groups. A user's files match in any case."""
    entry = _as_yaml(path, node)
    if isinstance(entry, str):
        return entry.lower()
    if isinstance(entry, dict) and len(entry) == 1:
        group, option = entry.popitem()
        if isinstance(option, str) and "${" not in option:
            option = option.lower()
        if isinstance(option, str | list | None):
            return {group.lower(): option}
    raise refusal(path, node, "an entry of `defaults` looks like `- override /platform: cpu`")


def _value(path: Path, key: str, node: yaml.Node, schema: DictConfig) -> Any:
    if key == AXES:
        return _axes(path, node, AXES)
    if key == "parts" and isinstance(node, yaml.SequenceNode):
        return [_axes(path, part, key) for part in node.value]
    if key == "defaults":
        return [_default(path, item) for item in items(node)]
    if key.startswith("hydra."):
        return _as_yaml(path, node)
    if key in GROUPS and not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{key} is a group: choose its option under `defaults`, with `- override /{key}: NAME`")
    stays_text = is_text(key) or without_overlay(key) == ARGS
    value = _as_text(path, key, node) if stays_text else _as_yaml(path, node)
    refuse_secrets({key: value})
    OmegaConf.update(schema, without_overlay(key), value, merge=False)  # Refuses a wrong type.
    if "${" not in str(value):
        checked(key, value)
    return value


def _key(typed: str, prefix: str) -> str:
    """`spelled`, plus the keys that only a file can hold."""
    lower = typed.lower()
    if lower == f"{prefix}defaults":
        return "defaults"
    if lower.startswith("hydra.sweeper."):
        return choose("key", typed, (AXES, "hydra.sweeper.max_batch_size"))
    if lower.startswith("hydra."):
        return re.sub(r"^\w+\.\w*", lambda section: section[0].lower(), typed)
    return spelled(typed)


def read_preset(path: Path, package: str) -> dict[str, Any]:
    """The file's values. `package` is where Hydra puts them: `_global_`, or a section such as `accuracy`."""
    root = compose_yaml(path, MAX_PRESET_VALUES)
    if root is None:
        return {}
    if package != GLOBAL and not is_section(package):  # Such as a launcher's own settings.
        with _line_of(path, root, package):
            return {key.value: _as_yaml(path, value) for key, value in entries(path, root)}
    prefix = "" if package == GLOBAL else f"{package}."
    schema = OmegaConf.structured(SweepConfig)
    preset = OmegaConf.create()
    flat: dict[str, Any] = {}
    for typed_key, key_node, value_node in _settings(path, root, prefix):
        with _line_of(path, key_node, typed_key):
            key = _key(typed_key, prefix)
            if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in flat):
                raise UsageError(f"{key} is set twice")
            flat[key] = _value(path, key, value_node, schema)
            OmegaConf.update(preset, key.removeprefix(prefix), flat[key], merge=False)
    # A value set here replaces the platform's axis of that name, as one on the command line does.
    cleared_axes = {key: "" for key in flat if key in CELL_KEYS}
    if cleared_axes and package == GLOBAL:
        with _line_of(path, root, AXES):
            OmegaConf.update(preset, AXES, cleared_axes | flat.get(AXES, {}), merge=False)
    return cast(dict[str, Any], OmegaConf.to_container(preset))
