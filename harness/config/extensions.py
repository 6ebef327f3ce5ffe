"""Allocators and backends described in YAML."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from harness.core.cell import Extension
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError, unknown
from harness.util.files import find_file
from harness.util.yaml_file import YAML_SUFFIXES, as_typed, compose_yaml, is_null, node_at, refusal

KEYS = (
    *("env", "args", "python_path", "class", "needs_cuda", "packages"),
    *("proof.log", "proof.modules", "proof.worker", "proof.absent"),
)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _any_case(cls, values: Any) -> Any:
        """A key without a value is as good as absent."""
        if not isinstance(values, dict):
            return values
        if len({key.lower() for key in values}) < len(values):
            raise ValueError("a key is there twice, in different letter case")
        return {key.lower(): value for key, value in values.items() if value != ""}


class _Proof(_Strict):
    log: list[re.Pattern[str]] = []
    modules: list[str] = []
    worker: list[Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]] = []
    absent: list[re.Pattern[str]] = []


class _File(_Strict):
    env: dict[str, str] = {}
    args: list[str] = []
    python_path: list[str] = []
    class_path: str | None = Field(None, alias="class")
    needs_cuda: bool = False
    packages: list[str] = []
    proof: _Proof = _Proof()


def named_files(kind: str, folders: Sequence[Path]) -> dict[str, Path]:
    """The YAML files under `allocators/` or `backends/`. The first folder wins."""
    return yaml_files(f"{kind}s", folders)


def yaml_files(group: str, folders: Sequence[Path]) -> dict[str, Path]:
    """By name, the YAML files in each folder's subfolder `group`, whatever their letter case. The first folder wins."""
    found = {}
    for place in (find_file(folder, group) for folder in reversed(folders)):
        paths = sorted(place.iterdir()) if place.is_dir() else []
        for name in (path.stem for path in paths if path.suffix.lower() in YAML_SUFFIXES):
            if not name.startswith("."):
                found[name.lower()] = find_file(place, *(name + suffix for suffix in YAML_SUFFIXES))
    return {path.stem: path for path in found.values()}


def _read_file(path: Path) -> _File:
    root = compose_yaml(path)
    if root is None or is_null(root):
        return _File.model_validate({})
    values = as_typed(path, root)
    refuse_secrets(values, f"{path}: ")
    try:
        return _File.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = ".".join(map(str, first["loc"])), first["msg"]
        if first["type"] == "model_type":
            cause = "expected lines of the form `key: value`"
        said = unknown("key", key, KEYS) if first["type"] == "extra_forbidden" else f"{key or 'the file'}: {cause}"
        raise refusal(path, node_at(root, first["loc"]), said) from error
    except (OverflowError, RecursionError) as error:
        raise UsageError(f"{path}: a regular expression of its proof is too large") from error


@cache
def read_extension(kind: str, path: Path) -> Extension:
    file = _read_file(path)
    if kind == "backend" and not file.class_path:
        raise UsageError(f"{path}: a backend needs `class`, the path of its AttentionBackend")
    if kind == "allocator" and not (file.proof.log or file.proof.modules or file.proof.worker):
        raise UsageError(f"{path}: an allocator needs proof.log or proof.modules, to show that it is really active")
    return Extension(
        name=path.stem,
        env=file.env,
        args=tuple(file.args),
        python_path=tuple(str((path.parent / folder).resolve()) for folder in file.python_path),
        class_path=file.class_path,
        needs_cuda=file.needs_cuda,
        proof_log=tuple(pattern.pattern for pattern in file.proof.log),
        proof_modules=tuple(file.proof.modules),
        proof_worker=tuple(file.proof.worker),
        proof_absent=tuple(pattern.pattern for pattern in file.proof.absent),
        packages=tuple(name.lower() for name in file.packages),
    )
