"""Reads a user's YAML file within stated limits, and keeps the line of each key and value."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from harness.util.errors import UsageError
from harness.util.files import read_text
from harness.util.text import is_c_string

MAX_YAML_BYTES = 256 * 2**10
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000
YAML_SUFFIXES = (".yaml", ".yml")
TOO_DEEP = f"nested deeper than the limit of {MAX_YAML_DEPTH} levels"
BAD_ESCAPE = "an escape that stands for no character"
NOT_A_MAPPING = "expected lines of the form `key: value`"


class Scalar(str):
    """Holds a key or value as it was typed, so `010` and `on` stay what they are. `value` is YAML's reading."""

    line: int
    value: Any


def refusal(path: Path, place: object, cause: object) -> UsageError:
    """Names the line of `place` if that is a Scalar, and else the first line."""
    return UsageError(f"{path}, line {getattr(place, 'line', 1)}: {cause}")


def plain(data: Any, as_text: bool = False) -> Any:
    """Replaces each Scalar by YAML's reading of it, or by its text."""
    if isinstance(data, dict):
        return {str(key): plain(value, as_text) for key, value in data.items()}
    if isinstance(data, list):
        return [plain(item, as_text) for item in data]
    if isinstance(data, Scalar):
        return str(data) if as_text else data.value
    return data


class _Reader:
    """Turns PyYAML's nodes into data. An alias counts as all that it stands for."""

    def __init__(self, path: Path, max_values: int) -> None:
        self.path = path
        self.max_values = max_values
        self.values = 0
        self.chars = 0

    def read(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > self.max_values or self.chars > MAX_YAML_BYTES:
            limits = f"{self.max_values:,} values or {MAX_YAML_BYTES // 2**10} KiB"
            raise UsageError(f"{self.path}: more than the limit of {limits}, with aliases written out")
        if depth > MAX_YAML_DEPTH:
            raise self._error(node, f"{TOO_DEEP}, or an alias inside its own anchor")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        return None if node.tag.endswith(":null") else self._scalar(node)

    def _scalar(self, node: yaml.Node) -> Scalar:
        if not is_c_string(node.value):
            raise self._error(node, BAD_ESCAPE)
        self.chars += len(node.value)
        scalar = Scalar(node.value)
        scalar.line = node.start_mark.line + 1
        scalar.value = node.value
        if node.tag.endswith((":bool", ":int", ":float")):
            with suppress(ValueError, LookupError):
                scalar.value = yaml.constructor.SafeConstructor().construct_object(node)
        return scalar

    def _mapping(self, node: yaml.Node, depth: int) -> dict[Scalar, Any]:
        merged: dict[Scalar, Any] = {}
        own: dict[Scalar, Any] = {}
        for key_node, value_node in node.value:
            key = self.read(key_node, depth)
            value = self.read(value_node, depth)
            if not isinstance(key, Scalar):
                raise self._error(key_node, "a key must be plain text")
            if key in own:
                raise self._error(key_node, f"{key} is set twice")
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._error(value_node, NOT_A_MAPPING)
                merged = source | merged
        return merged | own

    def _error(self, node: yaml.Node, cause: str) -> UsageError:
        return UsageError(f"{self.path}, line {node.start_mark.line + 1}: {cause}")


def read_yaml(path: Path, max_values: int = MAX_YAML_VALUES) -> Any:
    """Returns the file's one document as dicts, lists and Scalars. An empty file or value is None."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        if "\N{NO-BREAK SPACE}" in text:
            context += "; the file holds a no-break space, which YAML does not take for a space"
        raise UsageError(f"{path}, line {line}: {error.problem}{context}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: {error.reason}") from error
    except RecursionError as error:
        raise UsageError(f"{path}: {TOO_DEEP}") from error
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{path}: {BAD_ESCAPE}") from error
    return root and _Reader(path, max_values).read(root, 1)
