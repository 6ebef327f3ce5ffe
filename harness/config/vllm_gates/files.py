"""Reading a config file, and the lists that name several."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from harness.config.vllm_gates.formats import GateFile, Gsm8kFile, LmEvalFile
from harness.config.yaml_model import validation_refusal
from harness.util.errors import UsageError
from harness.util.files import read_text
from harness.util.yaml_file import (
    MAX_YAML_BYTES,
    NOT_A_MAPPING,
    YAML_SUFFIXES,
    as_typed,
    compose_yaml,
    is_null,
    refusal,
)

MAX_LISTED_FILES = 500
SECTION = re.compile(r"common|cuda|rocm|cpu|xpu|cdna\d+")
SECTIONS_RUN = ("common", "cuda")


def _root(path: Path) -> yaml.MappingNode:
    root = compose_yaml(path)
    if root is None or is_null(root):
        raise UsageError(f"{path}: the file sets nothing")
    if not isinstance(root, yaml.MappingNode):
        raise refusal(path, root, NOT_A_MAPPING)
    return root


def _scalar(node: yaml.Node) -> Any:
    """Numbers and switches keep their type: inside `gen_kwargs`, nothing else says what it is."""
    if node.tag.endswith((":null", ":bool", ":int", ":float")):
        return yaml.safe_load(node.value)
    return node.value


def _values(path: Path, root: yaml.Node) -> dict[str, Any]:
    return {key.lower(): value for key, value in as_typed(path, root, _scalar).items()}


def read_gate_file(path: Path) -> GateFile:
    root = _root(path)
    values = _values(path, root)
    kind = LmEvalFile if "tasks" in values else Gsm8kFile
    given = {key: value for key, value in values.items() if value is not None or key in ("seed", "limit")}
    try:
        gate_file = kind.model_validate(given)
        gate_file.protocol()
        gate_file.server_words()
        gate_file.minimums()
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except ValidationError as error:
        raise validation_refusal(path, root, error, tuple(kind.model_fields)) from error
    return gate_file


def _listed_names(path: Path) -> list[str] | None:
    if path.suffix.lower() not in YAML_SUFFIXES:
        lines = [line.strip() for line in read_text(path, MAX_YAML_BYTES).splitlines()]
        return [line for line in lines if line and not line.startswith("#")]
    sections = _values(path, _root(path))
    if not all(SECTION.fullmatch(name) for name in sections):
        return None
    listed = [sections.get(name) or [] for name in SECTIONS_RUN]
    if not all(isinstance(names, list) for names in listed):
        raise UsageError(f"{path}: expected a list of file names under {' and '.join(SECTIONS_RUN)}")
    return [str(name) for names in listed for name in names]


def listed_files(path: Path) -> list[Path] | None:
    """The files that a list names. None if `path` is a config file itself."""
    names = _listed_names(path)
    if names is None:
        return None
    if not 0 < len(names) <= MAX_LISTED_FILES:
        raise UsageError(f"{path} lists {len(names)} files to run; the limits are 1 and {MAX_LISTED_FILES}")
    return [path.parent / name for name in dict.fromkeys(names)]
