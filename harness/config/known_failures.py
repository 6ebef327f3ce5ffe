"""Reads the list of cells that are known to fail, and of how each failure shows."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, RootModel, field_validator, model_validator

from harness.config.extensions import config_folders, yaml_files
from harness.config.keys import checked
from harness.config.yaml_model import Section, read_model
from harness.core.cell import AUTO, Cell, Speculation
from harness.core.known_failure import KnownFailure, LayerKind, Signature
from harness.engine.build import find_build
from harness.kv.planner import POLICIES
from harness.plugin.settings import CPU_BACKENDS
from harness.util.errors import UsageError, choose, unknown_key
from harness.util.installation import CONF

BUILTIN = "builtin"  # As the value of `known_failures`, it names the shipped list.
MAX_LISTED = 1000
NOT_LISTED = ("args", "env", "extensions", "fault", "flags", "layers", "prefill")
KEYS = tuple(field.name for field in fields(Cell) if field.name not in NOT_LISTED)
CONFIG_KEYS = {
    "platform": "device_kind",
    "max_model_len": "engine.max_model_len",
    "chunk_tokens": "engine.chunk_tokens",
    "pool_tokens": "engine.pool_tokens",
}


@dataclass(frozen=True)
class ListedFailure:
    """Maps keys of a cell to the values that they may have, in lower case."""

    values: dict[str, list[str]]
    failure: KnownFailure

    def matches(self, cell: Cell) -> bool:
        if cell.faulty:
            return False
        return all(_names_of(cell, key) & set(allowed) for key, allowed in self.values.items())


def _names_of(cell: Cell, key: str) -> set[str]:
    """Returns the values that match the cell's. A method of speculation matches with any tokens and draft model."""
    names = {str(getattr(cell, key) or AUTO).lower()}
    if key == "speculation" and (asked := Speculation.parse(cell.speculation)):
        names.add(asked.method.lower())
    return names


def _values(key: str, given: Any) -> list[str]:
    """Reads one value, a list, or values with commas between them as on the command line."""
    items = given if isinstance(given, list) else [given]
    if not items or not all(isinstance(item, str) for item in items):
        raise UsageError(f"{key} takes a value or a list of values")
    values = []
    for text in ",".join(items).split(","):
        value = text.strip()
        if not value:
            raise UsageError(f"{key} has an empty value")
        if value.lower() != AUTO or key == "padding":
            value = checked(CONFIG_KEYS.get(key, key), value)
        values.append(str(value).lower())
    return values


class _Signature(Section, str_strip_whitespace=True):
    log: str | None = Field(None, min_length=1)
    phase: Literal["prefill", "decode"] | None = None
    layers: LayerKind | None = None
    first_context: PositiveInt | None = None
    nan: bool | None = None
    conditions: tuple[str, ...] = ()

    @field_validator("phase", "layers", mode="before")
    @classmethod
    def _any_letter_case(cls, value: object) -> str | None:
        return None if value is None else str(value).lower()

    @field_validator("conditions", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> list[str]:
        items = value if isinstance(value, list) else [value]
        return [str(item).lower() for item in items]

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if Signature(**self.model_dump()) == Signature():
            raise ValueError("a signature needs at least one key")
        return self


class _Entry(Section, str_strip_whitespace=True):
    cell: dict[str, Any] = Field(min_length=1)
    reason: str
    link: str = Field(pattern="^https?://")
    signature: _Signature | None = None

    @field_validator("cell")
    @classmethod
    def _lists_of_valid_values(cls, cell: dict[str, Any]) -> dict[str, list[str]]:
        lists = {}
        for key, given in cell.items():
            if key.lower() not in KEYS:
                raise ValueError(unknown_key(key, KEYS))
            try:
                lists[key.lower()] = _values(key.lower(), given)
            except UsageError as error:
                raise ValueError(error) from error
        return lists


class _FailureList(RootModel[list[_Entry]]):
    root: list[_Entry] = Field([], max_length=MAX_LISTED)


def _check_names(listed: Sequence[ListedFailure], cells: Sequence[Cell], config_dir: Path | None) -> None:
    """Refuses a name that neither the engine, a YAML file nor a cell of the grid has."""
    folders = config_folders(config_dir)
    build = find_build(cells[0].python if cells else None)
    valid_names = {
        "backend": [AUTO, *CPU_BACKENDS, *build.backend_names(), *yaml_files("backends", folders)],
        "allocator": ["integrated", "stock", *yaml_files("allocators", folders)],
        "kv_cache_dtype": [AUTO, *build.cache_dtypes()],
        "block_policy": list(POLICIES),
    }
    for key, valid in valid_names.items():
        valid += [getattr(cell, key) for cell in cells]
        for known in listed:
            for name in known.values.get(key, ()):
                if "." not in name:  # Only importing it could check a class path.
                    choose(key, name, valid)


def read_known_failures(
    place: str | None, cells: Sequence[Cell] = (), config_dir: Path | None = None
) -> list[ListedFailure]:
    """Reads the file that the key `known_failures` names."""
    if not place:
        return []
    is_builtin = place.lower() == BUILTIN
    path = CONF / "known_failures.yaml" if is_builtin else Path(place).expanduser()
    listed = []
    for entry in read_model(path, _FailureList, (*_Entry.model_fields, *_Signature.model_fields)).root:
        reason = " ".join(entry.reason.split())
        signature = Signature(**entry.signature.model_dump()) if entry.signature else None
        listed.append(ListedFailure(entry.cell, KnownFailure(reason, entry.link, signature)))
    if not is_builtin:  # The shipped list may name what another vLLM lacks.
        try:
            _check_names(listed, cells, config_dir)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from error
    return listed
