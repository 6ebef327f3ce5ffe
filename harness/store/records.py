"""Defines the index of a stored run. To change its meaning, raise FORMAT and add a migration and a fixture."""

from dataclasses import dataclass, field

from harness.core.cell import NONE, Cell
from harness.core.known_failure import KnownFailure
from harness.verdict.records import Rules, Status

FORMAT = 2
READABLE_FORMATS = (1, 2)  # Format 1 is format 2 without tracers.
NO_QUESTIONS = "tracer"  # The stored `exam_id` of an entry that has no evaluation.


@dataclass(frozen=True)
class Gate:
    """Holds the lowest passing score under each filter, for `model` asked as the file asks.

    `departures` are the keys in which a run left that protocol. `unchecked` are the file's other
    conditions.
    """

    file: str
    model: str
    minimums: dict[str, float]
    departures: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    min_acceptance_length: float | None = None


@dataclass(frozen=True)
class Checks:
    """Says which of the two checks a cell gets: the tracer, and the evaluation (lm-eval, probes and timings)."""

    tracer: bool
    evaluation: bool


@dataclass(frozen=True)
class Twin:
    """Names the cell with the same axes in the `against` or `anchor` run.

    A copy of it lies among the references, as do that run's baseline and noise-floor engine if it had them.
    """

    id: str
    passed: bool
    same_hardware: bool
    baseline_id: str | None = None
    floor_id: str | None = None
    restartable: bool = field(default=False, compare=False)  # Its build was unchanged when the sweep began.


@dataclass(frozen=True)
class EarlierOutcome:
    """Says what the `against` run made of a cell, broken or not. `id` names its copy among the references.

    It is `broken` if it regressed, crashed or failed requests. `failed_checks` are what raised an alarm:
    a reference, such as `baseline` or `tracer`, or the `probes`.
    """

    id: str
    command: str
    hardware: str
    status: Status
    reason: str
    questions: int
    broken: bool = False
    fault: str = NONE
    reused: bool = False
    traced: bool = False
    failed_checks: tuple[str, ...] = ()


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
    known_failure: KnownFailure | None = None  # Older runs hold only one.
    canary: bool = False
    traced: bool = False
    # Short digests of the code and files behind the hash in `id`, so that history can say which of them changed.
    fingerprints: dict[str, str] = field(default_factory=dict, compare=False)
    before: EarlierOutcome | None = None
    known_failures: tuple[KnownFailure, ...] = ()  # Every listed failure that matches the cell.

    @property
    def checks(self) -> Checks:
        evaluation = self.exam_id != NO_QUESTIONS
        return Checks(tracer=self.traced or not evaluation, evaluation=evaluation)

    @property
    def is_baseline(self) -> bool:
        return self.baseline_id is None and self.checks.evaluation

    @property
    def twins(self) -> dict[str, Twin]:
        twins = {"against": self.twin, "anchor": self.anchor}
        return {name: twin for name, twin in twins.items() if twin}

    @property
    def reference_ids(self) -> list[str]:
        """Lists the folders under `references/` that its verdict and its report read."""
        ids = [self.floor_id, self.transformers_id]
        for twin in self.twins.values():
            ids += [twin.id, twin.baseline_id, twin.floor_id]
        if self.before:
            ids.append(self.before.id)
        return [reference_id for reference_id in ids if reference_id is not None]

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
    untested: tuple[str, ...] = ()  # Sentences on the parts of a checkout's change that no cell ran.

    def baseline_of(self, entry: Entry) -> Entry:
        """Returns the entry's baseline, or the entry itself if it has none."""
        return next(other for other in self.entries if other.id == (entry.baseline_id or entry.id))
