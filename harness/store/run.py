"""A run's folder. `result.json` is written last, so a cell without it has no result."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from harness.core.cell import Cell, Result
from harness.core.evidence import Evidence, Geometry, ProbeBatchResult, QuestionSet, Sample, TimedBatch
from harness.store.records import FORMAT, NO_QUESTIONS, READABLE_FORMATS, Entry, Manifest
from harness.store.released import ReleasableEvidence
from harness.store.validation import baseline_flaw, evidence_flaw, exam_flaw, manifest_flaw
from harness.util.credentials import blank
from harness.util.errors import UsageError
from harness.util.files import read_text, write_atomic
from harness.util.gc_pause import collector_paused
from harness.util.lock import locked_folder
from harness.util.text import last_lines

T = TypeVar("T")
NOT_RUN = Result("error", "not run: the sweep ended first. The same command carries on")
# Evidence's long lists: the field, its file, and the type of one line.
LISTS: dict[str, tuple[str, Any]] = {
    "samples": ("samples.jsonl", Sample),
    "waves": ("probes.jsonl", ProbeBatchResult),
    "timings": ("timings.jsonl", TimedBatch),
}
REWRITE_INDEX = "The sweep command that made it writes it again, and keeps the finished cells"


class NewerFormat(UsageError):
    """Unlike a damaged index, this one must not be replaced."""


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _parse(kind: Any, text: str, where: object) -> Any:
    try:
        return _adapter(kind).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{where}: damaged ({'.'.join(map(str, first['loc']))} {first['msg']})") from error


def _read(kind: Any, path: Path) -> Any:
    return _parse(kind, read_text(path), path)


def _refuse(flaw: str | None, where: Path) -> None:
    if flaw:
        raise UsageError(f"{where}: damaged ({flaw})")


def _write(path: Path, record: Any) -> None:
    write_atomic(path, _adapter(type(record)).dump_json(record, indent=1))


def _write_lines(path: Path, records: tuple[Any, ...]) -> None:
    write_atomic(path, b"".join(_adapter(type(record)).dump_json(record) + b"\n" for record in records))


def _read_lines(path: Path, kind: type[T], expected: int) -> tuple[T, ...]:
    lines = enumerate(read_text(path).split("\n"), 1)
    with collector_paused():  # A cell is 100,000 new objects, and no cycle.
        records = tuple(_parse(kind, line, f"{path}, line {number}") for number, line in lines if line.strip())
    if len(records) != expected:
        raise UsageError(f"{path}: damaged (holds {len(records)} of {expected} records)")
    return records


def _stamp(path: Path) -> tuple[int, int] | None:
    """The file's size and time of change."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns
    return None


@lru_cache(maxsize=2 * len(LISTS))  # A cell and its reference.
def _read_again(path: Path, kind: type[T], expected: int, stamp: tuple[int, int] | None) -> tuple[T, ...]:
    if _stamp(path) != stamp:
        raise UsageError(f"{path} was changed or removed after its run was judged; judge the run again")
    return _read_lines(path, kind, expected)


@dataclass(frozen=True)
class _Summary:
    """result.json: the result without its long lists, and their lengths."""

    result: Result
    samples: int
    waves: int
    timings: int


@dataclass(frozen=True)
class CellFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "server.log"

    @property
    def tracer(self) -> "CellFolder":
        return CellFolder(self.path / "tracer")

    @property
    def replay(self) -> Path:
        """The bundle of a failed tracer."""
        return self.path / "replay"

    @property
    def _result_file(self) -> Path:
        return self.path / "result.json"

    def begin(self, cell: Cell) -> None:
        self._result_file.unlink(missing_ok=True)
        self.log.unlink(missing_ok=True)
        shutil.rmtree(self.replay, ignore_errors=True)
        _write(self.path / "cell.json", cell)

    def configuration(self) -> Cell:
        return _read(Cell, self.path / "cell.json")

    def save(self, result: Result) -> None:
        evidence = result.evidence
        _write(self.path / "geometry.json", evidence.geometry)
        for name, (file, _) in LISTS.items():
            _write_lines(self.path / file, getattr(evidence, name))
        rest = replace(result, evidence=Evidence(conditions=evidence.conditions, stopped_early=evidence.stopped_early))
        _write(self._result_file, _Summary(rest, len(evidence.samples), len(evidence.waves), len(evidence.timings)))

    def summary(self) -> Result:
        """The result without its geometry and its long lists."""
        return _read(_Summary, self._result_file).result if self._result_file.exists() else NOT_RUN

    def load(self) -> Result:
        if not self._result_file.exists():  # A sweep that was killed leaves just the log.
            log = self.log.read_text(errors="replace") if self.log.exists() else ""
            return replace(NOT_RUN, log_tail=blank(last_lines(log))) if log else NOT_RUN
        summary: _Summary = _read(_Summary, self._result_file)
        parts = {"geometry": _read(Geometry | None, self.path / "geometry.json")}
        for name, (file, kind) in LISTS.items():
            parts[name] = _read_lines(self.path / file, kind, expected=getattr(summary, name))
        evidence = replace(summary.result.evidence, **parts)
        _refuse(evidence_flaw(evidence), self.path)
        return replace(summary.result, evidence=evidence)

    @property
    def evidence_bytes(self) -> int:
        paths = [self.path / file for file, _ in LISTS.values()]
        return sum(path.stat().st_size for path in paths if path.exists())

    @contextmanager
    def borrowed(self) -> Iterator[Result]:
        """The result, whose long lists leave memory on exit. Whoever asks for one later has it read again."""
        folder = self.path.absolute()
        stamps = {file: _stamp(folder / file) for file, _ in LISTS.values()}
        result = self.load()
        evidence = ReleasableEvidence(**vars(result.evidence))
        yield replace(result, evidence=evidence)
        if result.reason == NOT_RUN.reason:
            return
        readers = {}
        for name, (file, kind) in LISTS.items():
            readers[name] = partial(_read_again, folder / file, kind, len(getattr(evidence, name)), stamps[file])
        evidence.release(readers)

    def copy_from(self, other: "CellFolder") -> None:
        self._result_file.unlink(missing_ok=True)
        for source in sorted(other.path.iterdir(), key=lambda path: path == other._result_file):  # That one last.
            if source.is_file() and not source.name.startswith("."):
                write_atomic(self.path / source.name, source.read_bytes())


@dataclass(frozen=True)
class _ReportPlace:
    reports_dir: str = Manifest.reports_dir


def _repeats(new: Manifest, old: Manifest) -> bool:
    """Whether `new` is a later sweep of the same grid."""
    if manifest_flaw(new):
        return False
    return (new.name, new.entries) == (old.name, old.entries) and new.started_at >= old.started_at


@dataclass(frozen=True)
class RunFolder:
    """`index` names the manifest to read: the latest grid's, or an earlier one's."""

    path: Path
    index: str = "run.json"

    def cell(self, cell_id: str) -> CellFolder:
        return CellFolder(self.path / "cells" / cell_id)

    def tracer(self, entry: Entry) -> CellFolder:
        """Returns the folder of the entry's tracer. It is the cell's own folder if there is no evaluation."""
        folder = self.cell(entry.id)
        return folder.tracer if entry.checks.evaluation else folder

    def reference(self, reference_id: str) -> CellFolder:
        return CellFolder(self.path / "references" / reference_id)

    def locked(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, f"another sweep is writing to {self.path}; choose another name=")

    def earlier(self) -> list["RunFolder"]:
        """The indices of this folder's other sweeps, oldest first."""
        return [RunFolder(self.path, f"earlier/{old.name}") for old in sorted(self.path.glob("earlier/run-*.json"))]

    def save_manifest(self, manifest: Manifest, *, amend: bool = False, remeasure: bool = False) -> None:
        """A grid that was swept here before keeps its `started_at`, unless it is to be measured again.

        The index that is replaced moves to earlier/. `amend` updates the index of the sweep that is running.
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
        # That index is the latest again. Its file is read anew, because `stored` may just have taken its name.
        if same_grid and _repeats(manifest, same_grid.unlinked_manifest()):
            (self.path / same_grid.index).unlink()

    def _replaceable_manifest(self) -> Manifest | None:
        """A damaged index is set aside, so that a sweep can carry on with the cells that it finds."""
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
        """Gives the run this start if a cell of it was measured since: a run is as new as its last measurement."""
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
        """For readers that follow no entry to its baseline: it may be missing."""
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
        """As the sweep was given it. The rest of the index may be damaged."""
        return _read(_ReportPlace, self.path / self.index).reports_dir

    def save_exam(self, exam_id: str, exam: QuestionSet) -> None:
        _write(self.path / "exams" / f"{exam_id}.json", exam)

    def exam(self, exam_id: str) -> QuestionSet:
        if exam_id == NO_QUESTIONS:
            return QuestionSet(NO_QUESTIONS, NO_QUESTIONS, 0, False, 0, 0, 0, (), ())
        path = self.path / "exams" / f"{exam_id}.json"
        exam = _read(QuestionSet, path)
        _refuse(exam_flaw(exam), path)
        return exam


def locate_cell(path: Path) -> tuple[RunFolder, Entry]:
    """The run and the entry of a folder under `cells/`."""
    path = path.resolve()
    if not (path / "cell.json").is_file():
        raise UsageError(f"{path} is not a stored cell; those lie in runs/<name>/cells/")
    root = path.parent.parent
    latest = RunFolder(root)
    for run in (latest, *reversed(latest.earlier())):
        for entry in run.manifest().entries:
            if entry.id == path.name:
                return run, entry
    raise UsageError(f"no index in {root} lists the cell {path.name}")
