"""Says which cells run which of vLLM's functions and statements, as measured by `make cell-map`."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Self

from harness.checkout.changes import IMPORT, Statement, statements_by_scope
from harness.engine.build import Build
from harness.engine.lines import LinesByPhase
from harness.plugin.lines import CHECKED, IMPORTED, START_UP, WARM_UP

MAP_FILE = Path(__file__).with_name("cell_map.json.gz")
FOR_WARM_UP = re.compile("warm|captur|dummy|profil|graph", re.IGNORECASE)
CELLS_OF_FUNCTION = ""
IN_STEPS = "in steps"


def _key(statement: Statement) -> str:
    return f"{zlib.crc32(statement.text.encode(errors='replace')) % 2**20:x}"


def has_run(statement: Statement, file: str, path: Path, ran: LinesByPhase, in_steps: bool) -> bool:
    """Counts checked steps alone, unless the function is never part of a step: then also the phase that it is for."""
    if statement == IMPORT:
        return path in ran.get(IMPORTED, {}) or not path.exists()
    phases = [CHECKED]
    if not in_steps:
        phases.append(START_UP)
        if FOR_WARM_UP.search(f"{file} {statement.scope}"):
            phases.append(WARM_UP)
    return any(not ran.get(phase, {}).get(path, set()).isdisjoint(statement.lines) for phase in phases)


@cache
def _functions_of(path: Path) -> dict[str, list[Statement]]:
    scopes = statements_by_scope(path.read_bytes()) if path.is_file() else {}
    return {name: statements for name, statements in scopes.items() if statements[0].in_function}


@dataclass(frozen=True)
class MeasuredCell:
    name: str
    seconds: int
    known_failure: bool = False


@dataclass(frozen=True)
class CellMap:
    """Holds, by file and function, a set of cells as bits. A statement is listed only if its own set differs."""

    vllm_version: str
    cells: tuple[MeasuredCell, ...]
    files: dict[str, dict[str, dict[str, int]]]

    @classmethod
    def load(cls) -> Self:
        stored = json.loads(gzip.decompress(MAP_FILE.read_bytes()))
        return cls(stored["vllm_version"], tuple(MeasuredCell(**cell) for cell in stored["cells"]), stored["files"])

    def save(self) -> None:
        MAP_FILE.write_bytes(gzip.compress(json.dumps(asdict(self), sort_keys=True).encode(), mtime=0))

    @classmethod
    def measured(cls, build: Build, runs: dict[MeasuredCell, LinesByPhase]) -> Self:
        """Makes the map from the lines that ran in each cell."""
        paths: set[Path] = set()
        for ran in runs.values():
            paths.update(ran[CHECKED], ran[START_UP], ran[WARM_UP])
        files: dict[str, dict[str, dict[str, int]]] = {}
        for path in paths:
            file = path.relative_to(build.folder.resolve().parent).as_posix()
            for name, statements in _functions_of(path).items():
                in_steps = any(has_run(statements[0], file, path, ran, True) for ran in runs.values())
                bits: dict[str, int] = {}
                for statement in statements:
                    key = _key(statement) if statement.blocks else CELLS_OF_FUNCTION
                    bits.setdefault(key, 0)
                    for number, ran in enumerate(runs.values()):
                        bits[key] |= has_run(statement, file, path, ran, in_steps) << number
                if whole := bits[CELLS_OF_FUNCTION]:
                    entry = {key: cells for key, cells in bits.items() if cells != whole}
                    files.setdefault(file, {})[name] = entry | {CELLS_OF_FUNCTION: whole, IN_STEPS: int(in_steps)}
        return cls(build.version, tuple(runs), files)

    def _names(self, sets: Iterable[int]) -> set[str]:
        bits = 0
        for each in sets:
            bits |= each
        return {cell.name for number, cell in enumerate(self.cells) if bits >> number & 1}

    def _entry(self, file: str, statement: Statement) -> dict[str, int]:
        return self.files.get(file, {}).get(statement.scope, {})

    def runs_in_steps(self, file: str, statement: Statement) -> bool:
        return bool(self._entry(file, statement).get(IN_STEPS))

    def reaching(self, file: str, statements: Iterable[Statement]) -> set[str]:
        """Names the cells that ran any of the statements. For one that it has never seen, its function counts."""
        sets = []
        for statement in statements:
            if entry := self._entry(file, statement):
                sets.append(entry.get(_key(statement), entry[CELLS_OF_FUNCTION]))
        return self._names(sets)

    def nearest(self, file: str, scope: str, build: Build) -> set[str]:
        """Names the cells that ran the function, or else the nearest code around it: its class, file or folders.

        No cell is named if the whole class or file was measured, and never ran.
        """
        functions = self.files.get(file, {})
        measured = _functions_of(build.folder.parent / file) if build.version == self.vllm_version else {}
        if scope and measured and not functions:
            return set()
        is_measured_method = "." in scope and scope in measured
        while True:
            inside = [entry for name, entry in functions.items() if not scope or f"{name}.".startswith(f"{scope}.")]
            if inside:
                return self._names(entry[CELLS_OF_FUNCTION] for entry in inside)
            if is_measured_method and "." not in scope:
                return set()
            if not scope:
                break
            scope = scope.rpartition(".")[0]
        for folder in Path(file).parents[:-1]:
            sets = []
            for other, entries in self.files.items():
                if other.startswith(f"{folder}/"):
                    sets += [entry[CELLS_OF_FUNCTION] for entry in entries.values()]
            if sets:
                return self._names(sets)
        return {cell.name for cell in self.cells}
