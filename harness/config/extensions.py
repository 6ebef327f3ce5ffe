"""Finds the YAML files of the config folders, and reads those that describe an allocator or a backend."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field

from harness.config.yaml_model import Section, read_model
from harness.core.cell import Extension
from harness.util.credentials import refuse_secrets
from harness.util.errors import UsageError
from harness.util.files import find_file
from harness.util.installation import CONF
from harness.util.yaml_file import YAML_SUFFIXES


class _Proof(Section):
    log: list[re.Pattern[str]] = Field([])
    modules: list[str] = Field([])
    worker: list[Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]] = Field([])
    absent: list[re.Pattern[str]] = Field([])


class _ExtensionFile(Section):
    env: dict[str, str] = Field({})
    args: list[str] = Field([])
    python_path: list[str] = Field([])
    class_path: str | None = Field(None, alias="class")
    needs_cuda: bool = False
    packages: list[str] = Field([])
    proof: _Proof = _Proof.model_construct()


KEYS = (
    *(field.alias or name for name, field in _ExtensionFile.model_fields.items()),
    *(f"proof.{name}" for name in _Proof.model_fields),
)


def config_folders(config_dir: Path | None) -> list[Path]:
    return [config_dir, CONF] if config_dir else [CONF]


def yaml_files(group: str, folders: Sequence[Path]) -> dict[str, Path]:
    """Returns the YAML files in each folder's subfolder `group`, by name. The first folder wins."""
    files = {}
    for folder in reversed(folders):
        subfolder = find_file(folder, group)
        for path in sorted(subfolder.glob("[!.]*")):
            if path.suffix.lower() in YAML_SUFFIXES:
                files[path.stem.lower()] = find_file(subfolder, *(path.stem + suffix for suffix in YAML_SUFFIXES))
    return {path.stem: path for path in files.values()}


@cache
def read_extension(kind: str, path: Path) -> Extension:
    try:
        file = read_model(path, _ExtensionFile, KEYS)
    except (OverflowError, RecursionError) as error:
        raise UsageError(f"{path}: a regular expression of its proof is too large") from error
    refuse_secrets(file.model_dump(mode="json"), f"{path}: ")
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
