"""Lists what differs between two points of a series."""

from dataclasses import asdict, dataclass

from harness.history.series import SETTINGS, Point
from harness.report.axes import PREFILL, axes_of
from harness.util.files import digest
from harness.util.text import one_line

CODE_VERSIONS = ("vLLM", "torch")
PROTOCOL_KEYS = ("probes.", "tracer.", "baseline.", "floor.", "accuracy.concurrency", "accuracy.logprob_")
FINGERPRINT = "fingerprint of the code, packages, model files and VLLM_* variables"
OTHER_INPUT = "its baseline, or a setting of its preset"


@dataclass(frozen=True)
class ChangedPart:
    what: str
    before: str
    after: str
    summary: str = ""  # Stands for hashes that differ from cell to cell, and say nothing.

    def __str__(self) -> str:
        what = "question set" if self.what == "exam" else self.what  # A stored key.
        return self.summary or one_line(f"{what} {self.before} -> {self.after}")


def changes_between(good: Point, bad: Point) -> list[ChangedPart]:
    """Lists versions and code, then settings. A fact that a run did not record is no change."""
    own = _differences(good.figures.facts | good.entry.fingerprints, bad.figures.facts | bad.entry.fingerprints)
    changes = list(own)
    for change in _differences(_baseline_fingerprints(good), _baseline_fingerprints(bad)):
        if not any(change.what == listed.what for listed in own):
            changes.append(ChangedPart(f"in its baseline, {change.what}", change.before, change.after))
    old = _configuration(good)
    new = _configuration(bad)
    unset = dict.fromkeys(old | new, "unset")
    changes += _differences(unset | old, unset | new)

    old_hash = good.entry.id.rpartition("-")[2]
    new_hash = bad.entry.id.rpartition("-")[2]
    if old_hash == new_hash:
        return changes
    is_itemised = good.entry.fingerprints and bad.entry.fingerprints
    if not is_itemised and not any(change.what in CODE_VERSIONS for change in changes):
        summary = "possibly code, packages, model files or VLLM_* variables (only one hash was stored)"
        return [*changes, ChangedPart(FINGERPRINT, old_hash, new_hash, summary)]
    return changes or [ChangedPart(OTHER_INPUT, old_hash, new_hash, OTHER_INPUT)]


def _differences(old: dict[str, str], new: dict[str, str]) -> list[ChangedPart]:
    return [ChangedPart(name, old[name], new[name]) for name in old if new.get(name, old[name]) != old[name]]


def _baseline_fingerprints(point: Point) -> dict[str, str]:
    entries = point.run.manifest.entries
    return next((entry.fingerprints for entry in entries if entry.id == point.entry.baseline_id), {})


def _configuration(point: Point) -> dict[str, str]:
    """Returns the settings that can change within a series, by their config keys."""
    cell = point.entry.cell
    settings = {}
    for name, value in axes_of(cell).items():
        if name in ("python", "args"):
            settings[f"engine.{name}"] = value
        elif name != "env" and name.removeprefix(PREFILL) in SETTINGS:
            settings[name] = value
    for name, value in cell.env.items():
        settings[f"engine.env.{name}"] = value
    for extension in cell.extensions:
        settings[f"definition of {extension.name}"] = digest(asdict(extension))[:8]
    for override in point.entry.overrides:
        key, _, value = override.partition("=")
        if key.startswith(PROTOCOL_KEYS):
            settings[key] = value
    return settings
