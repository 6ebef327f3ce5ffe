"""Reads and writes a run's folder. `result.json` is written last, so a cell without it has no result."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from harness.core.cell import Cell, Result
from harness.core.evidence import Geometry, ProbeBatchResult, QuestionSet, Sample, TimedBatch
from harness.store.records import FORMAT, NO_QUESTIONS, READABLE_FORMATS, Entry, Manifest
from harness.store.validation import baseline_flaw, evidence_flaw, manifest_flaw, question_set_flaw
from harness.util.credentials import blank
from harness.util.errors import UsageError
from harness.util.files import read_text, write_atomic
from harness.util.gc_pause import collector_paused
from harness.util.lock import locked_folder
from harness.util.text import last_lines

T = TypeVar("T")
NOT_RUN = Result("error", "not run: the sweep ended first. The same command carries on")
# Each long list of Evidence has a file of its own, with one record on a line.
LISTS: dict[str, tuple[str, Any]] = {
    "samples": ("samples.jsonl", Sample),
    "waves": ("probes.jsonl", ProbeBatchResult),
    "timings": ("timings.jsonl", TimedBatch),
    "reference_timings": ("reference-timings.jsonl", TimedBatch),
}
REWRITE_INDEX = "The sweep command that made it writes it again, and keeps the finished cells"


class NewerFormat(UsageError):
    """Refuses an index that, unlike a damaged one, must not be replaced."""


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _parse(kind: Any, text: str, where: object) -> Any:
    try:
        return _adapter(kind).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise UsageError(f"{where}: damaged ({place} {first['msg']})") from error


def _read(kind: Any, path: Path) -> Any:
    return _parse(kind, read_text(path), path)


def _refuse(flaw: str | None, where: Path) -> None:
    if flaw:
        raise UsageError(f"{where}: damaged ({flaw})")


def _write(path: Path, record: Any) -> None:
    write_atomic(path, _adapter(type(record)).dump_json(record, indent=1))


def _write_lines(path: Path, kind: type[T], records: tuple[T, ...]) -> None:
    write_atomic(path, b"".join(_adapter(kind).dump_json(record) + b"\n" for record in records))


def _read_lines(path: Path, kind: type[T], expected: int) -> tuple[T, ...]:
    records = []
    with collector_paused():  # A cell is 100,000 new objects, and no cycle.
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if line.strip():
                records.append(_parse(kind, line, f"{path}, line {number}"))
    if len(records) != expected:
        raise UsageError(f"{path}: damaged (holds {len(records)} of {expected} records)")
    return tuple(records)


@dataclass(frozen=True)
class _ResultFile:
    """Holds a result without its long lists, and the length of each."""

    result: Result
    samples: int
    waves: int
    timings: int
    reference_timings: int | None = None  # None: stored before cells were timed in turns, without that file.


@dataclass(frozen=True)
class CellFolder:
    """Holds what one launch of an engine came to."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "server.log"

    @property
    def tracer(self) -> "CellFolder":
        return CellFolder(self.path / "tracer")

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    def begin(self, cell: Cell) -> None:
        """Clears the folder for a new launch. A failure in it has to be kept first: see `store.failures`."""
        self.result_file.unlink(missing_ok=True)
        for log in self.path.glob("*.log"):
            log.unlink()
        shutil.rmtree(self.replay, ignore_errors=True)
        _write(self.path / "cell.json", cell)

    def configuration(self) -> Cell:
        return _read(Cell, self.path / "cell.json")

    def save(self, result: Result) -> None:
        evidence = result.evidence
        _write(self.path / "geometry.json", evidence.geometry)
        lengths = {}
        for name, (file, kind) in LISTS.items():
            records = getattr(evidence, name)
            _write_lines(self.path / file, kind, records)
            lengths[name] = len(records)
        rest = replace(evidence, geometry=None, samples=(), waves=(), timings=(), reference_timings=())
        _write(self.result_file, _ResultFile(replace(result, evidence=rest), **lengths))

    def summary(self) -> Result:
        """Reads the result without its geometry and its long lists."""
        if not self.result_file.exists():
            return NOT_RUN
        return _read(_ResultFile, self.result_file).result

    def load(self) -> Result:
        if not self.result_file.exists():
            if self.log.exists():  # A sweep that was killed leaves just the log.
                log_tail = last_lines(self.log.read_text(errors="replace"))
                return replace(NOT_RUN, log_tail=blank(log_tail))
            return NOT_RUN
        stored: _ResultFile = _read(_ResultFile, self.result_file)
        parts = {"geometry": _read(Geometry | None, self.path / "geometry.json")}
        for name, (file, kind) in LISTS.items():
            if (expected := getattr(stored, name)) is not None:
                parts[name] = _read_lines(self.path / file, kind, expected)
        evidence = replace(stored.result.evidence, **parts)
        _refuse(evidence_flaw(evidence), self.path)
        return replace(stored.result, evidence=evidence)

    def copy_from(self, other: "CellFolder") -> None:
        """Copies the other folder's own files, its result last."""
        self.result_file.unlink(missing_ok=True)
        for source in sorted(other.path.iterdir(), key=lambda path: path == other.result_file):
            if source.is_file() and not source.name.startswith("."):
                write_atomic(self.path / source.name, source.read_bytes())


@dataclass(frozen=True)
class _ReportPlace:
    reports_dir: str = Manifest.reports_dir


def _repeats(new: Manifest, old: Manifest) -> bool:
    """Tells whether `new` is a later sweep of the same grid."""
    if manifest_flaw(new):
        return False
    is_same_grid = (new.name, new.entries) == (old.name, old.entries)
    return is_same_grid and new.started_at >= old.started_at


@dataclass(frozen=True)
class RunFolder:
    """Holds a run. `index` names the manifest to read: the latest grid's, or an earlier one's."""

    path: Path
    index: str = "run.json"

    def cell(self, cell_id: str) -> CellFolder:
        return CellFolder(self.path / "cells" / cell_id)

    def tracer(self, entry: Entry) -> CellFolder:
        """Returns the folder of the entry's tracer, which is the cell's own if there is no evaluation."""
        if entry.checks.evaluation:
            return self.cell(entry.id).tracer
        return self.cell(entry.id)

    def reference(self, reference_id: str) -> CellFolder:
        return CellFolder(self.path / "references" / reference_id)

    def launches(self, entry: Entry) -> list[CellFolder]:
        """Lists the folder of every engine that a sweep starts for this entry."""
        folders = [self.cell(entry.id)]
        if entry.checks.tracer and entry.checks.evaluation:
            folders.append(self.tracer(entry))
        for reference_id in (entry.floor_id, entry.transformers_id):
            if reference_id:
                folders.append(self.reference(reference_id))
        return folders

    def locked(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, f"another sweep is writing to {self.path}; choose another name=")

    def earlier(self) -> list["RunFolder"]:
        """Lists the indices of this folder's other sweeps, oldest first."""
        indices = sorted(self.path.glob("earlier/run-*.json"))
        return [RunFolder(self.path, f"earlier/{index.name}") for index in indices]

    def save_manifest(self, manifest: Manifest, *, amend: bool = False, remeasure: bool = False) -> None:
        """Writes the index, and moves the one that it replaces to earlier/.

        A grid that was swept here before keeps its `started_at`, unless it is to be measured again.
        `amend` updates the index of the sweep that is running.
        """
        path = self.path / "run.json"
        stored = self._replaceable_manifest()
        if stored and (amend or (stored.entries == manifest.entries and not remeasure)):
            if amend or _repeats(manifest, stored):
                manifest = replace(manifest, started_at=stored.started_at)
            _write(path, manifest)
            return
        same_grid = None if remeasure else self._earlier_sweep_of(manifest)
        if same_grid:
            manifest = replace(manifest, started_at=same_grid.unlinked_manifest().started_at)
        if stored:
            _write(self.path / "earlier" / f"run-{stored.started_at.replace(':', '')}.json", stored)
        _write(path, manifest)
        # That index is the latest again. Its file is read anew, since `stored` may just have taken its name.
        if same_grid and _repeats(manifest, same_grid.unlinked_manifest()):
            (self.path / same_grid.index).unlink()

    def _replaceable_manifest(self) -> Manifest | None:
        """Reads the latest index. A damaged one is set aside, so that a sweep can carry on."""
        path = self.path / "run.json"
        if not path.exists():
            return None
        try:
            return RunFolder(self.path).unlinked_manifest()
        except NewerFormat:
            raise
        except UsageError:
            path.replace(self.path / "run.json.damaged")
            return None

    def _earlier_sweep_of(self, manifest: Manifest) -> "RunFolder | None":
        for run in reversed(self.earlier()):
            with suppress(UsageError):
                if _repeats(manifest, run.unlinked_manifest()):
                    return run
        return None

    def redate(self, started_at: str) -> None:
        """Gives the run this start if one of its cells was measured since."""
        manifest = self.manifest()
        if manifest.started_at == started_at:
            return
        for entry in manifest.entries:
            result = self.cell(entry.id).summary()
            refused_without_launch = result.state == "unsupported" and not result.seconds
            if result.finished_at >= started_at and not refused_without_launch:
                _write(self.path / self.index, replace(manifest, started_at=started_at))
                return

    def manifest(self) -> Manifest:
        manifest = self.unlinked_manifest()
        if flaw := baseline_flaw(manifest):
            raise UsageError(f"{self.path / self.index}: damaged ({flaw}). {REWRITE_INDEX}")
        return manifest

    def unlinked_manifest(self) -> Manifest:
        """Reads the index for a caller that follows no entry to its baseline, which may be missing."""
        path = self.path / self.index
        if not path.is_file():
            raise UsageError(f"{self.path} is not a stored run: it has no run.json")
        try:
            text = read_text(path)
            version = _parse(dict[str, Any], text, path).get("format")
            if isinstance(version, int) and version > FORMAT:
                raise NewerFormat(f"{path}: format {version} is not known to this kvharness; upgrade it")
            if version not in READABLE_FORMATS:
                _refuse("it names no known format", path)
            manifest = _parse(Manifest, text, path)
            _refuse(manifest_flaw(manifest), path)
        except NewerFormat:
            raise
        except UsageError as error:
            raise UsageError(f"{error}. {REWRITE_INDEX}") from error
        return manifest

    def reports_dir(self) -> str:
        """Reads the folder that the sweep was given for reports. The rest of the index may be damaged."""
        return _read(_ReportPlace, self.path / self.index).reports_dir

    def save_question_set(self, exam_id: str, question_set: QuestionSet) -> None:
        _write(self.path / "exams" / f"{exam_id}.json", question_set)

    def question_set(self, exam_id: str) -> QuestionSet:
        """Reads a question set. That of an entry without an evaluation is empty, and has no file."""
        if exam_id == NO_QUESTIONS:
            return QuestionSet(NO_QUESTIONS, NO_QUESTIONS, 0, False, 0, 0, 0, (), ())
        path = self.path / "exams" / f"{exam_id}.json"
        question_set = _read(QuestionSet, path)
        _refuse(question_set_flaw(question_set), path)
        return question_set


def is_cell(path: Path) -> bool:
    return (path / "cell.json").is_file()


def locate_cell(path: Path) -> tuple[RunFolder, Entry]:
    """Finds the run and the entry of a folder under `cells/`."""
    path = path.resolve()
    if not is_cell(path):
        raise UsageError(f"{path} is not a stored cell; those lie in runs/<name>/cells/")
    latest = RunFolder(path.parent.parent)
    for run in (latest, *reversed(latest.earlier())):
        for entry in run.manifest().entries:
            if entry.id == path.name:
                return run, entry
    raise UsageError(f"no index in {latest.path} lists the cell {path.name}")


def require_stored(path: Path) -> None:
    """Refuses a path that is neither a run with a sound index nor one of its cells."""
    if is_cell(path):
        locate_cell(path)
    else:
        RunFolder(path).manifest()
