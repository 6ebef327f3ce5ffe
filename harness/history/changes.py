"""What differs between two points of a series."""

from dataclasses import dataclass

from harness.history.series import SETTINGS, Point
from harness.report.axes import axes_of
from harness.util.text import one_line

VERSIONS = ("vLLM", "torch", "driver", "model revision")
PROTOCOL_KEYS = ("probes.", "accuracy.concurrency", "accuracy.logprob_questions")
FINGERPRINT = "fingerprint of the code, packages, model files and VLLM_* variables"
UNSET = "unset"


@dataclass(frozen=True)
class Change:
    what: str
    before: str
    after: str

    def __str__(self) -> str:
        what = "question set" if self.what == "exam" else self.what  # The key in stored figures and in JSON.
        return f"{what} {self.before} -> {self.after}"


def changes_between(good: Point, bad: Point) -> tuple[Change, ...]:
    """Versions first. A fact that either run did not record is not a change."""
    changes = []
    old = good.figures.facts
    new = bad.figures.facts
    for name in dict.fromkeys([*VERSIONS, *old]):
        if name in old and name in new and old[name] != new[name]:
            changes.append(Change(name, old[name], new[name]))

    old = _configuration(good)
    new = _configuration(bad)
    for name in old | new:
        if old.get(name, UNSET) != new.get(name, UNSET):
            changes.append(Change(name, old.get(name, UNSET), new.get(name, UNSET)))

    old_hash = good.entry.id.rpartition("-")[2]
    new_hash = bad.entry.id.rpartition("-")[2]
    if not changes and old_hash != new_hash:
        changes.append(Change(FINGERPRINT, old_hash, new_hash))
    return tuple(changes)


def _configuration(point: Point) -> dict[str, str]:
    """The settings that can change within a series, by their config keys."""
    cell = point.entry.cell
    axes = axes_of(cell)
    settings = {}
    for name in SETTINGS:
        if name != "env":
            key = f"engine.{name}" if name in ("python", "args") else name
            settings[key] = axes[name]
    for name, value in cell.env.items():
        settings[f"engine.env.{name}"] = value
    for override in point.entry.overrides:
        if override.startswith(PROTOCOL_KEYS):
            key, _, value = override.partition("=")
            settings[key] = value
    return {one_line(key): one_line(value) for key, value in settings.items()}
