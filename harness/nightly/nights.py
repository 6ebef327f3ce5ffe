"""Keeps the nights. Each is a run with a night.json, from which the references follow."""

import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from harness.config.grid import Grid
from harness.core.cell import AUTO
from harness.core.settings import AccuracySettings
from harness.nightly.notice import Outcome
from harness.util.errors import UsageError
from harness.util.files import digest, read_text, write_atomic
from harness.util.lock import locked_folder

RECORD = "night.json"
TRIALS = ".trials"  # History passes over hidden folders.
RESUME_WITHIN = timedelta(hours=12)
# Stored nights hold digests of these, so the lists are fixed.
BASELINE_KEYS = ("model", "platform", "dataset", "dtype", "kv_cache_dtype", "tp", "window", "window_layers")
ACCURACY_KEYS = ("shots", "shared_shots", "seed", "min_tokens", "max_tokens", "concurrency", "logprob_questions")
PROBE_KEYS = ("enabled", "copy_tokens", "max_tour_tokens")


def _values(settings: Any, always: Sequence[str]) -> dict[str, object]:
    """Leaves out other settings while they are at their defaults, so a new one ends no series."""
    defaults = asdict(type(settings)())
    return {key: value for key, value in asdict(settings).items() if key in always or value != defaults[key]}


def series_of(grid: Grid, hardware: str) -> tuple[str, ...]:
    """Returns a digest for each baseline and tracer. Nights that share one can be compared."""
    config = grid.config
    cells = [group.baseline.cell for group in grid.groups]
    for entry in grid.entries:
        if not entry.checks.evaluation:
            cells.append(replace(entry.cell, kv_cache_dtype=AUTO))
    probes = replace(config.probes, enabled=config.probes.enabled is not False)
    accuracy = replace(
        config.accuracy,
        max_tokens=config.accuracy.max_tokens or config.accuracy.default_max_tokens,
        default_max_tokens=AccuracySettings.default_max_tokens,
    )
    conditions = (hardware, config.limit, _values(accuracy, ACCURACY_KEYS), _values(probes, PROBE_KEYS))
    digests = [digest([conditions, attrgetter(*BASELINE_KEYS)(cell)]) for cell in cells]
    return tuple(dict.fromkeys(digests))


@dataclass(frozen=True)
class Night:
    """Records a night. `request` is a digest of its command."""

    name: str
    started_at: AwareDatetime
    request: str
    series: tuple[str, ...] = ()
    trial: bool = False
    outcome: Outcome | None = None
    anchor: bool = False


@dataclass(frozen=True)
class References:
    last_good: Night | None = None
    anchor: Night | None = None


_NIGHT = TypeAdapter(Night)


def _references(nights: Sequence[Night], series: Sequence[str]) -> References:
    good = [night for night in reversed(nights) if night.outcome == "good" and set(series) & set(night.series)]
    anchors = [night for night in good if night.anchor]
    return References(last_good=next(iter(good), None), anchor=next(iter(anchors), None))


@dataclass(frozen=True)
class Nights:
    path: Path

    def folder(self, night: Night) -> Path:
        return self._parent(night.trial) / night.name

    def _parent(self, trial: bool) -> Path:
        return self.path / TRIALS if trial else self.path

    def locked(self) -> AbstractContextManager[None]:
        return locked_folder(self.path, f"another night is running in {self.path}")

    def stored(self, trial: bool = False) -> list[Night]:
        """Lists the nights, oldest first. A damaged record is refused: it may be the anchor's."""
        nights = []
        for path in self._parent(trial).glob(f"*/{RECORD}"):
            try:
                night = _NIGHT.validate_json(read_text(path))
            except ValidationError as error:
                raise UsageError(f"{path}: damaged; restore it, or delete that night's folder") from error
            nights.append(replace(night, name=path.parent.name, trial=trial))
        return sorted(nights, key=lambda night: night.started_at)

    def save(self, night: Night) -> None:
        write_atomic(self.folder(night) / RECORD, _NIGHT.dump_json(night, indent=1))

    def begin(self, request: str, trial: bool, now: datetime) -> Night:
        """Starts a night, or resumes the one in which this very command was just interrupted."""
        if stored := self.stored(trial):
            last = stored[-1]
            if last.outcome is None and last.request == request and now - last.started_at < RESUME_WITHIN:
                return last
        name = f"{now:%Y-%m-%d}"
        number = 1
        while (self._parent(trial) / name).exists():
            number += 1
            name = f"{now:%Y-%m-%d}.{number}"
        night = Night(name, now, request, trial=trial)
        self.save(night)
        return night

    def references(self, series: Sequence[str]) -> References:
        return _references(self.stored(), series)

    def prune(self, keep: int) -> None:
        """Shrinks the nights before the latest `keep` to their figures, except references."""
        for trial in self.stored(trial=True)[:-keep]:
            shutil.rmtree(self.folder(trial), ignore_errors=True)
        nights = self.stored()
        in_use = set()
        for series in {name for night in nights for name in night.series}:
            references = _references(nights, [series])
            in_use |= {references.last_good, references.anchor}
        for night in nights[:-keep]:
            if night not in in_use:
                for subfolder in ("cells", "references", "exams"):
                    shutil.rmtree(self.folder(night) / subfolder, ignore_errors=True)
