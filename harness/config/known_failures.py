"""The list of cells that are known to fail, each with a reason and a link."""

from dataclasses import dataclass, fields
from pathlib import Path

from harness.core.cell import AUTO, Cell, KnownFailure
from harness.util.errors import UsageError, choose
from harness.util.yaml_file import as_typed, compose_yaml

MAX_LISTED = 1000
FORM = "each entry has `cell` (keys and their values), `reason` and `link`"
KEYS = tuple(field.name for field in fields(Cell) if field.name not in ("args", "env", "extensions", "fault", "layers"))


@dataclass(frozen=True)
class Listed:
    """`values` maps keys of a cell to the values that they may have, in lower case."""

    values: dict[str, list[str]]
    failure: KnownFailure

    def matches(self, cell: Cell) -> bool:
        alike = all(str(getattr(cell, key) or AUTO).lower() in allowed for key, allowed in self.values.items())
        return alike and not cell.faulty


def _listed(entry: object) -> Listed:
    found = {str(key).lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    cell, reason, link = (found.pop(key, None) for key in ("cell", "reason", "link"))
    if found or not (cell and isinstance(cell, dict) and isinstance(reason, str) and reason and isinstance(link, str)):
        raise UsageError(FORM)
    if not link.startswith(("https://", "http://")):
        raise UsageError("its link must start with https:// or http://")
    values = {choose("key of a cell", key, KEYS): v if isinstance(v, list) else [v] for key, v in cell.items()}
    if not all(isinstance(value, str) for allowed in values.values() for value in allowed):
        raise UsageError("a key of `cell` takes a value or a list of values")
    lowered = {key: [value.lower() for value in allowed] for key, allowed in values.items()}
    return Listed(lowered, KnownFailure(" ".join(reason.split()), link.strip()))


def read_known_failures(path: Path) -> list[Listed]:
    root = compose_yaml(path)
    entries = (as_typed(path, root) if root else None) or []
    if not isinstance(entries, list) or len(entries) > MAX_LISTED:
        raise UsageError(f"{path}: expected a list of at most {MAX_LISTED} entries; {FORM}")
    listed = []
    for number, entry in enumerate(entries, 1):
        try:
            listed.append(_listed(entry))
        except UsageError as error:
            raise UsageError(f"{path}, entry {number}: {error}") from error
    return listed
