"""Allocators and backends described in YAML."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from harness.cell import Extension
from harness.errors import UsageError
from harness.files import read_text


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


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
    return {path.stem: path for folder in reversed(folders) for path in sorted((folder / f"{kind}s").glob("*.yaml"))}


@cache
def read_extension(kind: str, path: Path) -> Extension:
    try:
        file = _File.model_validate(yaml.load(read_text(path), yaml.BaseLoader) or {})  # Values stay text, as typed.
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"{path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}. "
            "Valid keys: env, args, python_path, class, needs_cuda, packages, "
            "proof.log, proof.modules, proof.worker, proof.absent"
        ) from error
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
