"""Caches what history needs of a run: each cell's figures, and the report's page. They outlive the cells' own files."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from harness.store.failures import FAILED
from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.util.errors import UsageError
from harness.util.files import digest, read_text, write_atomic
from harness.verdict.records import Rules, Status

# A run whose cells were deleted cannot be judged again: a new version has to keep reading the old ones.
VERSION = 1


@dataclass(frozen=True)
class Figures:
    """Sums up one cell. None was not measured, and `facts` holds the known versions and protocol."""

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
    diagnosable: bool = True  # A slow cell, for one, has no wrong answer to reduce.


@dataclass(frozen=True)
class _Cache:
    """Ties figures to a checksum of each result.json, which survives a copy as a time would not."""

    version: int
    grid: str
    rules: Rules
    checksums: dict[str, int | None]
    cells: dict[str, Figures]


_CACHE = TypeAdapter(_Cache)


def figures_path(run: RunFolder, manifest: Manifest) -> Path:
    """Names the cache as the index will be named under earlier/."""
    return run.path / "figures" / f"run-{re.sub(r'[^0-9A-Za-z+-]', '', manifest.started_at)}.json"


def page_path(run: RunFolder, manifest: Manifest) -> Path:
    return run.path / "pages" / f"{figures_path(run, manifest).stem}.html.gz"


def save_page(run: RunFolder, manifest: Manifest, page: bytes) -> None:
    write_atomic(page_path(run, manifest), gzip.compress(page, compresslevel=6, mtime=0))


def load_page(run: RunFolder, manifest: Manifest) -> bytes | None:
    """Returns the report's page, or None if it is missing or damaged."""
    try:
        return gzip.decompress(page_path(run, manifest).read_bytes()) or None
    except (OSError, EOFError, zlib.error):
        return None


def _grid(manifest: Manifest) -> str:
    cells = []
    for entry in manifest.entries:
        is_listed = bool(entry.known_failure or entry.known_failures)
        twin_ids = [twin.id for twin in entry.twins.values()]
        cells.append((entry.id, entry.hardware, is_listed, twin_ids))
    return digest([manifest.hardware, cells])


def _checksum(run: RunFolder, launch: str) -> int | None:
    """Sums the result of a launch, which is named by its folder relative to `cells/`."""
    try:
        return zlib.crc32(run.cell(launch).result_file.read_bytes())
    except FileNotFoundError:
        return None


def unfinished_cells(run: RunFolder, manifest: Manifest) -> list[str]:
    return [entry.id for entry in manifest.entries if not run.cell(entry.id).result_file.exists()]


def save_figures(run: RunFolder, manifest: Manifest, cells: Mapping[str, Figures]) -> None:
    checksums = {}
    for entry in manifest.entries:
        for folder in run.launches(entry):
            launch = os.path.relpath(folder.path, run.path / "cells")
            checksums[launch] = _checksum(run, launch)
    cache = _Cache(VERSION, _grid(manifest), manifest.rules, checksums, dict(cells))
    write_atomic(figures_path(run, manifest), _CACHE.dump_json(cache, exclude_defaults=True))


def load_figures(run: RunFolder, manifest: Manifest) -> dict[str, Figures] | None:
    """Returns the figures by cell id, or None if the cache is missing, damaged or stale.

    A deleted cell does not make it stale. Nor does a changed one under an earlier index: a later sweep
    measured that again, and these figures are what is left of it.
    """
    try:
        cache = _CACHE.validate_json(read_text(figures_path(run, manifest)))
    except (UsageError, ValidationError):
        return None
    if (cache.version, cache.grid, cache.rules) != (VERSION, _grid(manifest), manifest.rules):
        return None
    if run != RunFolder(run.path):
        return cache.cells
    for launch, checksum in cache.checksums.items():
        if _checksum(run, launch) not in (None, checksum):
            return None
    return cache.cells


def check_whole(run: RunFolder, manifest: Manifest) -> None:
    """Raises UsageError if a file behind the cached figures is damaged or gone, unless all are gone."""
    if not (run.path / "cells").exists():
        return
    for exam_id in {entry.exam_id for entry in manifest.entries}:
        run.question_set(exam_id)
    for entry in manifest.entries:
        folders = [run.reference(twin.id) for twin in entry.twins.values()]
        cell = run.cell(entry.id)
        for folder in run.launches(entry):
            # A baseline that failed has no noise floor, and a refused cell may have no tracer.
            if folder == cell or folder.result_file.exists() or cell.summary().state == "measured":
                folders.append(folder)
        for folder in folders:
            if not folder.result_file.exists():
                raise UsageError(f"unfinished: {folder.path} has no result")
            folder.load()


def recorded_start(run: RunFolder) -> str | None:
    """Finds the `started_at` of an unreadable run in what is left of its index or its night's record."""
    for name in (run.index, "night.json"):
        with suppress(OSError):
            if start := re.search(rb'"started_at":\s*"([\w:.+ -]+)"', (run.path / name).read_bytes()):
                return start[1].decode()
    return None


def _is_run(path: Path) -> bool:
    """Also recognises a run that has lost its index, and a night that never got as far as one."""
    if os.path.lexists(path / "run.json") or os.path.lexists(path / "night.json"):
        return True
    return any(path.glob("figures/run-*.json")) or any(path.glob("cells/*/cell.json"))


def find_runs(path: Path, depth: int = 2) -> Iterator[RunFolder]:
    """Yields each index, earlier ones first, of the run at `path` and of those up to `depth` below it."""
    own_folders: tuple[str, ...] = ()
    if _is_run(path):
        yield from RunFolder(path).earlier()
        yield RunFolder(path)
        own_folders = ("cells", "references", FAILED)
    if not depth:
        return
    for folder in sorted(path.glob("*/")):
        if not folder.name.startswith(".") and folder.name not in own_folders:
            yield from find_runs(folder, depth - 1)
