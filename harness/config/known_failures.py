"""The list of cells that are known to fail, each with a reason and a link."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import Field, RootModel, field_validator

from harness.config.yaml_model import Section, read_model
from harness.core.cell import AUTO, Cell, KnownFailure
from harness.util.errors import unknown_key

MAX_LISTED = 1000
NOT_LISTED = ("args", "env", "extensions", "fault", "flags", "layers")
KEYS = tuple(field.name for field in fields(Cell) if field.name not in NOT_LISTED)


@dataclass(frozen=True)
class Listed:
    """`values` maps keys of a cell to the values that they may have, in lower case."""

    values: dict[str, list[str]]
    failure: KnownFailure

    def matches(self, cell: Cell) -> bool:
        if cell.faulty:
            return False
        return all(str(getattr(cell, key) or AUTO).lower() in allowed for key, allowed in self.values.items())


class _Entry(Section, str_strip_whitespace=True):
    cell: dict[str, Any] = Field(min_length=1)
    reason: str
    link: str = Field(pattern="^https?://")

    @field_validator("cell")
    @classmethod
    def _lower_case_lists(cls, cell: dict[str, Any]) -> dict[str, list[str]]:
        lowered = {}
        for key, allowed in cell.items():
            if key.lower() not in KEYS:
                raise ValueError(unknown_key(key, KEYS))
            values = allowed if isinstance(allowed, list) else [allowed]
            if not all(isinstance(value, str) for value in values):
                raise ValueError(f"{key} takes a value or a list of values")
            lowered[key.lower()] = [value.lower() for value in values]
        return lowered


class _File(RootModel[list[_Entry]]):
    root: list[_Entry] = Field([], max_length=MAX_LISTED)


def read_known_failures(path: Path) -> list[Listed]:
    listed = []
    for entry in read_model(path, _File, tuple(_Entry.model_fields)).root:
        reason = " ".join(entry.reason.split())
        listed.append(Listed(entry.cell, KnownFailure(reason, entry.link)))
    return listed
