"""Users' YAML files, within stated limits, as PyYAML's nodes: each node knows its line."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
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


def refusal(path: Path, node: yaml.Node, cause: object) -> UsageError:
    return UsageError(f"{path}, line {node.start_mark.line + 1}: {cause}")


def _check_limits(path: Path, root: yaml.Node, max_values: int) -> None:
    """An alias counts as all that it stands for, so the limits hold for whoever walks the nodes next."""
    values = chars = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        values += 1
        if depth > MAX_YAML_DEPTH:
            raise refusal(path, node, f"{TOO_DEEP}, or an alias inside its own anchor")
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for child in chain(*node.value)]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif is_c_string(node.value):
            chars += len(node.value)
        else:
            raise refusal(path, node, BAD_ESCAPE)
        if values > max_values or chars > MAX_YAML_BYTES:
            limits = f"{max_values:,} values or {MAX_YAML_BYTES // 2**10} KiB"
            raise UsageError(f"{path}: more than the limit of {limits}, with aliases written out")


def compose_yaml(path: Path, max_values: int = MAX_YAML_VALUES) -> yaml.Node | None:
    """The file's one document. None if it is empty."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise UsageError(f"{path}, line {line}: {error.problem}{context}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: {error.reason}") from error
    except RecursionError as error:
        raise UsageError(f"{path}: {TOO_DEEP}") from error
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{path}: {BAD_ESCAPE}") from error
    if root:
        _check_limits(path, root, max_values)
    return root


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")


def items(node: yaml.Node) -> list[yaml.Node]:
    """A list's items. Any other value counts as a list of one."""
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [] if is_null(node) else [node]


def entries(path: Path, node: yaml.Node) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    """A mapping's keys and values, with those that `<<` brings in. A repeated key is refused."""
    if is_null(node):
        return []
    if not isinstance(node, yaml.MappingNode):
        raise refusal(path, node, NOT_A_MAPPING)
    merged: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    own: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise refusal(path, key, "a key must be plain text")
        if key.value in own:
            earlier, _ = own[key.value]
            raise refusal(path, key, f"{key.value} is already set on line {earlier.start_mark.line + 1}")
        if key.tag.endswith(":merge"):
            for source in reversed(items(value)):
                merged |= {name.value: (name, inner) for name, inner in entries(path, source)}
        else:
            own[key.value] = (key, value)
    return list((merged | own).values())


def as_typed(path: Path, node: yaml.Node, read_scalar: Callable[[yaml.Node], Any] = attrgetter("value")) -> Any:
    """Plain lists and mappings. By default a scalar is the text that was typed: `010` and `on` stay what they are."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: as_typed(path, value, read_scalar) for key, value in entries(path, node)}
    if isinstance(node, yaml.SequenceNode):
        return [as_typed(path, item, read_scalar) for item in node.value]
    return read_scalar(node)


def node_at(node: yaml.Node, place: Sequence[str | int]) -> yaml.Node:
    """The innermost key or item on the way to `place`, whatever the letter case of its keys."""
    innermost = node
    for step in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            innermost = node = node.value[step]
        elif isinstance(node, yaml.MappingNode):
            by_name = {str(key.value).lower(): (key, value) for key, value in node.value}
            innermost, node = by_name.get(str(step).lower(), (innermost, node))
    return innermost
