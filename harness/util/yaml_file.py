"""Users' YAML files, within stated limits, and with the line of whatever is wrong."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from harness.util.errors import UsageError
from harness.util.files import read_text

MAX_YAML_BYTES = 256 * 2**10
MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 20_000
YAML_SUFFIXES = (".yaml", ".yml")


def refusal(path: Path, node: yaml.Node, cause: object) -> UsageError:
    return UsageError(f"{path}, line {node.start_mark.line + 1}: {cause}")


class _Bounded(yaml.SafeLoader):
    """Counts an alias as all that it stands for, so that the limits hold for whoever walks the result."""

    def __init__(self, text: str, max_values: int) -> None:
        super().__init__(text)
        self.max_values = max_values
        self.depth = self.deepest = self.values = self.chars = 0
        self.sizes: dict[int, tuple[int, int, int]] = {}

    def _refuse(self, cause: str, mark: Any) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)

    def _count(self, values: int, chars: int, levels: int, mark: Any) -> None:
        self.values, self.chars = self.values + values, self.chars + chars
        self.deepest = max(self.deepest, self.depth + levels)
        if self.deepest > MAX_YAML_DEPTH:
            raise self._refuse(f"nested deeper than the limit of {MAX_YAML_DEPTH} levels", mark)
        if self.values > self.max_values or self.chars > MAX_YAML_BYTES:
            limits = f"{self.max_values:,} values or {MAX_YAML_BYTES // 2**10} KiB"
            raise self._refuse(f"more than the limit of {limits}, with aliases written out", mark)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if id(node) not in self.sizes:
                raise self._refuse("an alias inside its own anchor", event.start_mark)
            self._count(*self.sizes[id(node)], event.start_mark)
            return node
        values, chars, deepest, self.deepest = self.values, self.chars, self.deepest, 0
        text = getattr(event, "value", "")
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in text):
            raise self._refuse("an escape that stands for no character", event.start_mark)
        self._count(1, len(text), 1, event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        self.sizes[id(node)] = (self.values - values, self.chars - chars, self.deepest - self.depth)
        self.deepest = max(self.deepest, deepest)
        return node


def compose_yaml(path: Path, max_values: int = MAX_YAML_VALUES) -> yaml.Node | None:
    """The file's one document, as nodes that know their lines. None if it is empty."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        return _Bounded(text, max_values).get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise UsageError(f"{path}, line {line}: {error.problem}{begun}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: {error.reason}") from error
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{path}: an escape that stands for no character") from error


def entries(path: Path, node: yaml.Node) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    """A mapping's keys and values, with those that `<<` brings in. No key is there twice."""
    if is_null(node):
        return []
    if not isinstance(node, yaml.MappingNode):
        raise refusal(path, node, "expected lines of the form `key: value`")
    merged: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    own: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise refusal(path, key, "a key must be plain text")
        if key.tag.endswith(":merge"):
            for source in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                merged |= {pair[0].value: pair for pair in entries(path, source)}
        elif (first := own.setdefault(key.value, (key, value))[0]) is not key:
            raise refusal(path, key, f"{key.value} is already set on line {first.start_mark.line + 1}")
    return list((merged | own).values())


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")


def as_typed(path: Path, node: yaml.Node) -> Any:
    """Lists and mappings of text: `010` and `on` stay what they are."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: as_typed(path, value) for key, value in entries(path, node)}
    return [as_typed(path, item) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value


def node_at(node: yaml.Node, place: Sequence[str | int]) -> yaml.Node:
    """The innermost node on the way to `place`, whatever the letter case of its keys."""
    found = node
    for step in place:
        if isinstance(node, yaml.MappingNode):
            pairs = (pair for pair in node.value if str(pair[0].value).lower() == str(step).lower())
            found, node = next(pairs, (found, node))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            found = node = node.value[step]
    return found
