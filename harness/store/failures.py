"""Copies failed cells out of the way of the next sweep. Each copy under `failed/` is a stored run of its own."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.util.files import digest

FAILED = "failed"


def _file_stamps(root: Path, folders: Sequence[str]) -> list[tuple[str, int, int]]:
    """Lists the name, size and time of each file. A copy has the same as its original."""
    stamps = []
    for folder in folders:
        for path in sorted((root / folder).rglob("*")):
            if path.is_file():
                stat = path.stat()
                stamps.append((str(path.relative_to(root)), stat.st_size, stat.st_mtime_ns))
    return stamps


def _is_kept(run: RunFolder, folders: Sequence[str]) -> bool:
    stamps = _file_stamps(run.path, folders)
    copies = run.path.glob(f"{FAILED}/[!.]*")
    return not stamps or any(_file_stamps(copy, folders) == stamps for copy in copies)


def _copy(run: RunFolder, folders: Sequence[str], manifest: Manifest | None) -> Path:
    """Makes the copy under a hidden name first, so that half of one never counts as kept."""
    date = manifest.started_at[:19].replace(":", "") if manifest else "damaged"
    name = f"{date}-{digest(_file_stamps(run.path, folders))[:6]}"
    partial = run.path / FAILED / f".{name}"
    for folder in (*folders, "exams"):
        if (run.path / folder).is_dir():
            shutil.copytree(run.path / folder, partial / folder, dirs_exist_ok=True)
    if manifest:
        RunFolder(partial).save_manifest(manifest)
    return partial.rename(partial.with_name(name))


def keep_cells(run: RunFolder, cell_ids: Collection[str]) -> Path | None:
    """Copies these cells, with all that they are judged against. Returns None if they are kept already."""
    manifest = run.manifest()
    wanted = set()
    for entry in manifest.entries:
        if entry.id not in cell_ids:
            continue
        launches = [str(folder.path.relative_to(run.path)) for folder in run.launches(entry)]
        if not _is_kept(run, launches):
            wanted |= {entry.id, entry.baseline_id}
    if not wanted:
        return None
    entries = tuple(entry for entry in manifest.entries if entry.id in wanted)
    folders = set()
    for entry in entries:
        folders.add(f"cells/{entry.id}")
        folders.update(f"references/{reference_id}" for reference_id in entry.reference_ids)
    return _copy(run, sorted(folders), replace(manifest, entries=entries))


def keep_all_cells(run: RunFolder) -> Path | None:
    """Copies every cell of a run that is too damaged to say which of them failed."""
    folders = ("cells", "references")
    if _is_kept(run, folders):
        return None
    return _copy(run, folders, None)
