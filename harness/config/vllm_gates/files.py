"""Reads one of vLLM's config files, and the lists that name several."""

import re
from pathlib import Path
from typing import Any

from harness.config.vllm_gates.formats import GateFile, Gsm8kFile, LmEvalFile
from harness.config.yaml_model import validated
from harness.util.errors import UsageError
from harness.util.files import lower_keys, read_text
from harness.util.yaml_file import MAX_YAML_BYTES, NOT_A_MAPPING, YAML_SUFFIXES, read_yaml, refusal

MAX_LISTED_FILES = 500
SECTION = re.compile(r"common|cuda|rocm|cpu|xpu|cdna\d+")
SECTIONS_RUN = ("common", "cuda")


def _read_mapping(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not values:
        raise UsageError(f"{path}: the file sets nothing")
    if not isinstance(values, dict):
        raise refusal(path, values, NOT_A_MAPPING)
    return values


def read_gate_file(path: Path) -> GateFile:
    values = _read_mapping(path)
    kind = LmEvalFile if "tasks" in lower_keys(values) else Gsm8kFile
    return validated(path, values, kind, tuple(kind.model_fields))


def _listed_names(path: Path) -> list[str] | None:
    if path.suffix.lower() not in YAML_SUFFIXES:
        lines = [line.strip() for line in read_text(path, MAX_YAML_BYTES).splitlines()]
        return [line for line in lines if line and not line.startswith("#")]
    sections = lower_keys(_read_mapping(path))
    if not all(SECTION.fullmatch(name) for name in sections):
        return None
    listed = [sections.get(name) or [] for name in SECTIONS_RUN]
    if not all(isinstance(names, list) for names in listed):
        raise UsageError(f"{path}: expected a list of file names under {' and '.join(SECTIONS_RUN)}")
    return [str(name) for names in listed for name in names]


def listed_files(path: Path) -> list[Path] | None:
    """Returns the files that a list names, or None if `path` is a config file itself."""
    names = _listed_names(path)
    if names is None:
        return None
    if not 0 < len(names) <= MAX_LISTED_FILES:
        raise UsageError(f"{path} lists {len(names)} files to run; the limits are 1 and {MAX_LISTED_FILES}")
    return [path.parent / name for name in dict.fromkeys(names)]
