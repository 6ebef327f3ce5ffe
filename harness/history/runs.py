"""Loads stored runs with their figures, oldest first."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from harness.analysis.judging import judge_run
from harness.report.figures import figures_of
from harness.store.figures import (
    Figures,
    check_whole,
    find_runs,
    load_figures,
    page_path,
    recorded_start,
    save_figures,
    unfinished_cells,
)
from harness.store.records import Entry, Manifest
from harness.store.run import RunFolder
from harness.util.errors import UsageError

Say = Callable[[str], None]


@dataclass(frozen=True, eq=False)
class Run:
    folder: RunFolder
    manifest: Manifest
    started: datetime
    figures: dict[str, Figures]

    @property
    def label(self) -> str:
        return f"{_name(self.folder)} ({self.started:%Y-%m-%d %H:%M} UTC)"

    @cached_property
    def pruned(self) -> bool:
        """Says whether its cells' folders were deleted, as `nightly` does to old nights."""
        return not any(self.folder.cell(entry.id).path.is_dir() for entry in self.manifest.entries)

    def cells(self) -> list[tuple[Entry, Figures]]:
        entries = self.manifest.entries
        return [(entry, self.figures[entry.id]) for entry in entries if entry.id in self.figures]

    def is_intact(self) -> bool:
        """Says whether no cell was deleted, or measured again by a later sweep."""
        if unfinished_cells(self.folder, self.manifest):
            return False
        for entry, figures in self.cells():
            if self.folder.cell(entry.id).summary().finished_at != figures.finished_at:
                return False
        return True

    def measured_at(self, figures: Figures) -> datetime:
        """Returns a time before the run's start for a result that it found in the store."""
        return _moment_or_none(figures.finished_at) or self.started

    @cached_property
    def as_of(self) -> datetime:
        """Returns its start. A run that only lists stored results is as old as the newest of them."""
        tried = [figures for figures in self.figures.values() if figures.status != "unsupported"]
        return min(self.started, max(map(self.measured_at, tried), default=self.started))


@dataclass(frozen=True)
class Loaded:
    runs: tuple[Run, ...]
    skipped: tuple[str, ...]  # Why each run that was left out could not be read.
    skipped_newest: tuple[str, ...] = ()  # Those that may be newer than any other run.


def moment(text: str) -> datetime:
    """Reads an ISO 8601 date or time. Without a zone it is UTC."""
    try:
        parsed = datetime.fromisoformat(text.strip().upper())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError) as error:
        raise UsageError(f"'{text}' is not a date such as 2026-03-01 or 2026-03-01T02:00") from error


def _moment_or_none(text: str | None) -> datetime | None:
    try:
        return moment(text or "")
    except UsageError:
        return None


def load_runs(paths: Sequence[Path], since: datetime | None = None, say: Say = lambda _: None) -> Loaded:
    folders = {}
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path}: {'not a folder' if path.exists() else 'no such folder'}")
        for run in find_runs(path):
            folders[run.path.resolve(), run.index] = run
    runs: list[Run] = []
    skipped: dict[str, datetime | None] = {}

    def skip(folder: RunFolder, error: Exception) -> None:
        started = _moment_or_none(recorded_start(folder))
        if since and started and started < since:
            return
        reason = f"{_name(folder)}: {error}"
        skipped[reason] = started
        say(f"skipped {reason}")

    for folder in folders.values():
        try:
            manifest = folder.unlinked_manifest()
            started = moment(manifest.started_at)
            if since is None or started >= since:
                runs.append(Run(folder, manifest, started, _figures(folder, manifest, say)))
        except (UsageError, OSError) as error:
            skip(folder, error)
    runs.sort(key=lambda run: (run.as_of, run.started))
    if runs:
        try:  # The exit code speaks for the latest run, so its cache is not enough.
            check_whole(runs[-1].folder, runs[-1].manifest)
        except (UsageError, OSError) as error:
            skip(runs.pop().folder, error)
    if not runs:
        wanted = "readable run" if skipped else "stored run"
        if since:
            wanted += f" since {since:%Y-%m-%d %H:%M}"
        raise UsageError(f"no {wanted} in {', '.join(map(str, paths))}; `kvharness sweep` makes one")
    newest = [reason for reason, started in skipped.items() if started is None or started >= runs[-1].as_of]
    return Loaded(tuple(runs), tuple(skipped), tuple(newest))


def _name(folder: RunFolder) -> str:
    return str(folder.path if folder == RunFolder(folder.path) else folder.path / folder.index)


def _figures(folder: RunFolder, manifest: Manifest, say: Say) -> dict[str, Figures]:
    if (cached := load_figures(folder, manifest)) is not None:
        return cached
    if missing := unfinished_cells(folder, manifest):
        share = f"{len(missing)} of its {len(manifest.entries)} cells"
        raise UsageError(f"unfinished, or deleted before its figures were cached: no result for {share}")
    say(f"judging {_name(folder)}, which has no cached figures")
    try:
        figures = figures_of(judge_run(folder))
    except (LookupError, ValueError, ArithmeticError) as error:  # Files that parse but contradict one another.
        raise UsageError(f"damaged ({error!r})") from error
    with suppress(OSError):  # A read-only run is judged every time.
        page_path(folder, manifest).unlink(missing_ok=True)  # It may be as stale as the figures were.
        save_figures(folder, manifest, figures)
    return figures
