"""Stored runs with their figures, oldest first."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from harness.errors import UsageError
from harness.history.figures import figures_of
from harness.store.figures import Figures, find_runs, load_figures, save_figures, unfinished_cells
from harness.store.records import Manifest
from harness.store.run import RunFolder
from harness.sweep.judging import judge_run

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


@dataclass(frozen=True)
class Loaded:
    """`skipped` says of each run that was left out why."""

    runs: tuple[Run, ...]
    skipped: tuple[str, ...]


def moment(text: str) -> datetime:
    """An ISO 8601 date or time. Without a zone it is UTC."""
    try:
        parsed = datetime.fromisoformat(text.strip().upper())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError) as error:
        raise UsageError(f"'{text}' is not a date such as 2026-03-01 or 2026-03-01T02:00") from error


def load_runs(paths: Sequence[Path], since: datetime | None = None, say: Say = lambda _: None) -> Loaded:
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path}: {'not a folder' if path.exists() else 'no such folder'}")
    folders = {(run.path.resolve(), run.index): run for path in paths for run in find_runs(path)}
    runs, skipped = [], []
    for folder in folders.values():
        try:
            manifest = folder.unlinked_manifest()
            started = moment(manifest.started_at)
            if since is None or started >= since:
                runs.append(Run(folder, manifest, started, _figures(folder, manifest, say)))
        except (UsageError, OSError) as error:
            skipped.append(f"{_name(folder)}: {error}")
            say(f"skipped {skipped[-1]}")
    if not runs:
        wanted = f"{'readable' if skipped else 'stored'} run{f' since {since:%Y-%m-%d %H:%M}' if since else ''}"
        raise UsageError(f"no {wanted} in {', '.join(map(str, paths))}; `kvharness sweep` makes one")
    return Loaded(tuple(sorted(runs, key=lambda run: run.started)), tuple(skipped))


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
        save_figures(folder, manifest, figures)
    return figures
