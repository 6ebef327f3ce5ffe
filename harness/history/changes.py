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
        return f"{self.what} {self.before} -> {self.after}"


def changes_between(good: Point, bad: Point) -> tuple[Change, ...]:
    """Versions first. A fact that either run did not record is not a change."""
    old, new = good.figures.facts, bad.figures.facts
    names = dict.fromkeys(name for name in (*VERSIONS, *old) if name in old and name in new)
    found = [Change(name, old[name], new[name]) for name in names]
    old, new = _configuration(good), _configuration(bad)
    found += [Change(name, old.get(name, UNSET), new.get(name, UNSET)) for name in old | new]
    changed = tuple(change for change in found if change.before != change.after)
    before, after = (point.entry.id.rpartition("-")[2] for point in (good, bad))
    return changed if changed or before == after else (Change(FINGERPRINT, before, after),)


def _configuration(point: Point) -> dict[str, str]:
    cell = point.entry.cell
    axes = axes_of(cell)
    engine = {f"engine.{name}" if name in ("python", "args") else name: axes[name] for name in SETTINGS}
    engine.pop("env")
    env = {f"engine.env.{name}": value for name, value in cell.env.items()}
    protocol = dict(word.partition("=")[::2] for word in point.entry.overrides if word.startswith(PROTOCOL_KEYS))
    return {one_line(name): one_line(value) for name, value in (engine | env | protocol).items()}
