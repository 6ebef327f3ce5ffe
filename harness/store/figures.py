"""The few figures of each cell that history needs, cached in the run's folder. They outlive the cells' own files."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.store.records import Manifest
from harness.store.run import NOT_RUN, RunFolder
from harness.util.errors import UsageError
from harness.util.files import digest, read_text, write_atomic
from harness.verdict.records import Rules, Status

# A run whose cells were deleted cannot be judged again: a new version has to keep reading the old ones.
VERSION = 1


@dataclass(frozen=True)
class Figures:
    """None is a figure that was not measured. `facts` holds the versions and the protocol that are known."""

    status: Status
    hardware: str
    reason: str = ""
    finished_at: str = ""
    excused: bool = False
    stopped_early: bool = False
    questions: int = 0
    accuracy: float | None = None
    divergence_nats: float | None = None
    floor_nats: float | None = None
    ttft_p50_ms: float | None = None
    output_tokens_per_s: float | None = None
    facts: dict[str, str] = field(default_factory=dict)
    tracer_times_bound: float | None = None


@dataclass(frozen=True)
class _Cache:
    """`checksums` are those of each result.json. Unlike modification times, they survive a copy."""

    version: int
    grid: str
    rules: Rules
    checksums: dict[str, int | None]
    cells: dict[str, Figures]


_CACHE = TypeAdapter(_Cache)


def figures_path(run: RunFolder, manifest: Manifest) -> Path:
    """Named as the index will be under earlier/."""
    return run.path / "figures" / f"run-{re.sub(r'[^0-9A-Za-z+-]', '', manifest.started_at)}.json"


def _grid(manifest: Manifest) -> str:
    cells = [
        (entry.id, entry.hardware, bool(entry.known_failure), [twin.id for twin in entry.twins.values()])
        for entry in manifest.entries
    ]
    return digest([manifest.hardware, cells])


def _checksum(run: RunFolder, cell_id: str) -> int | None:
    try:
        with open(f"{run.path}/cells/{cell_id}/result.json", "rb", buffering=0) as file:  # noqa: PTH123
            return zlib.crc32(file.read())
    except FileNotFoundError:
        return None


def unfinished_cells(run: RunFolder, manifest: Manifest) -> list[str]:
    return [entry.id for entry in manifest.entries if _checksum(run, entry.id) is None]


def save_figures(run: RunFolder, manifest: Manifest, cells: Mapping[str, Figures]) -> None:
    checksums = {cell_id: _checksum(run, cell_id) for cell_id in cells}
    cache = _Cache(VERSION, _grid(manifest), manifest.rules, checksums, dict(cells))
    write_atomic(figures_path(run, manifest), _CACHE.dump_json(cache, exclude_defaults=True))


def load_figures(run: RunFolder, manifest: Manifest) -> dict[str, Figures] | None:
    """By cell id, or None if the cache is missing, damaged or stale. A deleted cell does not make it stale.

    Nor does a changed one under an earlier index: a later sweep measured it again, and these figures are what is left.
    """
    try:
        cache = _CACHE.validate_json(read_text(figures_path(run, manifest)))
    except (UsageError, ValidationError):
        return None
    if (cache.version, cache.grid, cache.rules) != (VERSION, _grid(manifest), manifest.rules):
        return None
    if run != RunFolder(run.path):
        return cache.cells
    fresh = all(_checksum(run, cell_id) in (None, cache.checksums.get(cell_id)) for cell_id in cache.cells)
    return cache.cells if fresh else None


def check_whole(run: RunFolder, manifest: Manifest) -> None:
    """Raises UsageError if a file that the cached figures came from is damaged or gone, unless all of them are gone."""
    if not (run.path / "cells").exists():
        return
    for exam_id in {entry.exam_id for entry in manifest.entries}:
        run.exam(exam_id)
    for entry in manifest.entries:
        folders = [run.cell(entry.id), *(run.reference(twin.id) for twin in entry.twins.values())]
        if folders[0].summary().state == "measured":
            folders += [run.reference(name) for name in (entry.floor_id, entry.transformers_id) if name]
        for folder in folders:
            if folder.load().reason == NOT_RUN.reason:
                raise UsageError(f"unfinished: {folder.path} has no result")


def recorded_start(run: RunFolder) -> str | None:
    """The `started_at` of a run that cannot be read, if that much is left of its index or its night's record."""
    for name in (run.index, "night.json"):
        with suppress(OSError):
            if start := re.search(rb'"started_at":\s*"([\w:.+ -]+)"', (run.path / name).read_bytes()):
                return start[1].decode()
    return None


def _is_run(path: Path) -> bool:
    """Also one that has lost its index, or a night that never got as far as one."""
    if os.path.lexists(path / "run.json") or os.path.lexists(path / "night.json"):
        return True
    return any(path.glob("figures/run-*.json")) or any(path.glob("cells/*/cell.json"))


def find_runs(path: Path, depth: int = 2) -> Iterator[RunFolder]:
    """Each index, earlier ones first, of the run at `path` and of those up to `depth` folders below it."""
    if _is_run(path):
        yield from RunFolder(path).earlier()
        yield RunFolder(path)
        folders = [folder for folder in path.glob("*/") if folder.name not in ("cells", "references")]
    else:
        folders = list(path.glob("*/"))
    for folder in sorted(folders) if depth else ():
        if not folder.name.startswith("."):
            yield from find_runs(folder, depth - 1)
