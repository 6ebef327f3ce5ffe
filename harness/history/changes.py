"""What differs between two points of a series."""

from dataclasses import asdict, dataclass

from harness.history.series import SETTINGS, Point
from harness.report.axes import axes_of
from harness.util.files import digest
from harness.util.text import one_line

CODE_VERSIONS = ("vLLM", "torch")
VERSIONS = (*CODE_VERSIONS, "driver", "model revision")
PROTOCOL_KEYS = ("probes.", "accuracy.concurrency", "accuracy.logprob_questions", "tracer.", "baseline.", "floor.")
FINGERPRINT = "fingerprint of the code, packages, model files and VLLM_* variables"
OTHER_INPUT = "its baseline, or a setting of its preset"
UNSET = "unset"


@dataclass(frozen=True)
class Change:
    what: str
    before: str
    after: str

    def __str__(self) -> str:
        if self.what == FINGERPRINT:  # Its hashes differ from cell to cell, and say nothing.
            return "possibly code, packages, model files or VLLM_* variables (only one hash of all was stored)"
        if self.what == OTHER_INPUT:
            return OTHER_INPUT
        what = "question set" if self.what == "exam" else self.what  # The key in stored figures and in JSON.
        return f"{what} {self.before} -> {self.after}"


def changes_between(good: Point, bad: Point) -> tuple[Change, ...]:
    """Versions and code first, then settings. A fact that either run did not record is not a change."""
    old_facts = good.figures.facts | good.entry.fingerprints
    new_facts = bad.figures.facts | bad.entry.fingerprints
    changes = []
    for name in dict.fromkeys([*VERSIONS, *good.entry.fingerprints, *old_facts]):
        if name in old_facts and name in new_facts and old_facts[name] != new_facts[name]:
            changes.append(Change(one_line(name), one_line(old_facts[name]), one_line(new_facts[name])))

    changes += _baseline_changes(good, bad)

    old = _configuration(good)
    new = _configuration(bad)
    for name in old | new:
        if old.get(name, UNSET) != new.get(name, UNSET):
            changes.append(Change(name, old.get(name, UNSET), new.get(name, UNSET)))

    old_hash = good.entry.id.rpartition("-")[2]
    new_hash = bad.entry.id.rpartition("-")[2]
    if old_hash == new_hash:
        return tuple(changes)
    is_itemised = good.entry.fingerprints and bad.entry.fingerprints
    names_code = any(change.what in CODE_VERSIONS for change in changes)
    if not is_itemised and not names_code:  # A change of settings may hide one of code.
        changes.append(Change(FINGERPRINT, old_hash, new_hash))
    elif not changes:
        changes.append(Change(OTHER_INPUT, old_hash, new_hash))
    return tuple(changes)


def _baseline_changes(good: Point, bad: Point) -> list[Change]:
    """A baseline may run on other code than its cell. What changed for both is listed once, for the cell."""
    old = _baseline_fingerprints(good)
    new = _baseline_fingerprints(bad)
    changes = []
    for name in old:
        is_listed = good.entry.fingerprints.get(name) != bad.entry.fingerprints.get(name)
        if name in new and old[name] != new[name] and not is_listed:
            changes.append(Change(one_line(f"in its baseline, {name}"), one_line(old[name]), one_line(new[name])))
    return changes


def _baseline_fingerprints(point: Point) -> dict[str, str]:
    entries = point.run.manifest.entries
    return next((entry.fingerprints for entry in entries if entry.id == point.entry.baseline_id), {})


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
    for extension in cell.extensions:
        settings[f"definition of {extension.name}"] = digest(asdict(extension))[:8]
    for override in point.entry.overrides:
        if override.startswith(PROTOCOL_KEYS):
            key, _, value = override.partition("=")
            settings[key] = value
    return {one_line(key): one_line(value) for key, value in settings.items()}
