"""The records that index a stored run. Bump FORMAT, and add a migration and a fixture, to change their meaning."""

from dataclasses import dataclass, field

from harness.core.cell import Cell
from harness.core.gate import Gate
from harness.core.known_failure import KnownFailure
from harness.store.snapshot import Snapshot
from harness.verdict.records import Rules

FORMAT = 2
READABLE_FORMATS = (1, 2)  # Format 1 is format 2 without tracers.
NO_QUESTIONS = "tracer"  # The stored `exam_id` of an entry that has no evaluation.


@dataclass(frozen=True)
class Checks:
    """Says which of the two checks a cell gets: the tracer, and the evaluation (lm-eval, probes and timings)."""

    tracer: bool
    evaluation: bool


@dataclass(frozen=True)
class Twin:
    """The cell with the same axes in the `against` or `anchor` run. A copy of it lies among the references.

    So do that run's baseline and noise-floor engine, unless the run was stored without them.
    """

    id: str
    passed: bool
    same_hardware: bool
    baseline_id: str | None = None
    floor_id: str | None = None


@dataclass(frozen=True)
class Entry:
    """Describes one cell of a run, and what it is compared with.

    An entry without an `exam_id` has the tracer alone, and no baseline. One with an `exam_id` has the evaluation, and
    the tracer too if it is `traced`. Only a baseline has `floor_id` and `transformers_id`.
    """

    id: str
    cell: Cell
    exam_id: str = NO_QUESTIONS
    overrides: tuple[str, ...] = ()
    baseline_id: str | None = None
    floor_id: str | None = None
    transformers_id: str | None = None
    twin: Twin | None = None
    anchor: Twin | None = None
    hardware: str | None = None  # None: the manifest's.
    known_failure: KnownFailure | None = None
    canary: bool = False
    traced: bool = False
    # Short digests of the code and files behind the hash in `id`, so that history can say which of them changed.
    fingerprints: dict[str, str] = field(default_factory=dict, compare=False)
    before: Snapshot | None = None  # The same cell in the `against` run, even if it is no reference.

    @property
    def checks(self) -> Checks:
        evaluation = self.exam_id != NO_QUESTIONS
        return Checks(tracer=self.traced or not evaluation, evaluation=evaluation)

    @property
    def tracer_only(self) -> bool:
        return not self.checks.evaluation

    @property
    def is_baseline(self) -> bool:
        return self.baseline_id is None and self.checks.evaluation

    @property
    def twins(self) -> dict[str, Twin]:
        return {name: twin for name, twin in (("against", self.twin), ("anchor", self.anchor)) if twin}

    @property
    def passed_before(self) -> bool:
        return any(twin.passed for twin in self.twins.values())


@dataclass(frozen=True)
class Manifest:
    name: str
    started_at: str
    hardware: str
    command: str
    rules: Rules
    entries: tuple[Entry, ...]
    against: str | None = None
    notes: tuple[str, ...] = ()
    reports_dir: str = "reports"
    format: int = FORMAT
    anchor: str | None = None
    gate: Gate | None = None

    def baseline_of(self, entry: Entry) -> Entry:
        """A baseline is its own."""
        return next(other for other in self.entries if other.id == (entry.baseline_id or entry.id))
