"""Defines a verdict and its rules. Scores and drops are fractions unless named `points`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

Status = Literal["pass", "regression", "inconclusive", "unsupported", "error"]
Detector = Literal["accuracy", "divergence", "probes", "speed", "crash", "text", "noise floor", "tracer", "threshold"]
# What an inconclusive comparison lacks: logprobs of enough prompts, a noise floor, enough questions, logprobs where
# the texts differ, a usable reference, or a third computation that says which of two engines is broken.
# A tracer may lack enough checked steps, a condition that its settings call for, or the worker's counters.
Lack = Literal["logprobs", "floor", "questions", "text", "reference", "tiebreak", "steps", "conditions", "counters"]

SEVERITY: tuple[Status, ...] = ("regression", "error", "inconclusive", "pass", "unsupported")
# How one comparison's false alarms are shared out. By Bonferroni the shares hold under any dependence.
SHARES = {"accuracy": 0.83, "early accuracy": 0.10, "peak": 0.03, "shift": 0.01, "text": 0.01, "speed": 0.02}


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=SEVERITY.index)


@dataclass(frozen=True)
class Rules:
    margin_points: float = 4.0
    require_accuracy: bool = False
    false_alarm_rate: float = 0.01
    speed_margin_percent: float = 10.0
    comparisons: int = 1


def alpha(rules: Rules, test: str, tests: int = 1) -> float:
    """Returns the level of each of `tests` tests of one kind within one comparison."""
    return rules.false_alarm_rate * SHARES[test] / rules.comparisons / max(tests, 1)


@dataclass(frozen=True)
class PairedScore:
    """Compares one lm-eval filter, over the questions that both sides answered from the same prompt."""

    filter: str
    n: int
    reference_score: float
    score: float
    lost: int
    gained: int
    drop_interval: tuple[float, float]
    drop_bound: float
    p_value: float
    detectable_drop: float | None
    has_power: bool
    alarm: bool
    called_after: int | None

    @property
    def drop(self) -> float:
        return self.reference_score - self.score


@dataclass(frozen=True)
class Outlier:
    """Describes the first request whose logprobs left the noise bound.

    Both answers start with `shared_text`. Then come the tokens `expected` and `actual`, and the
    rest of each answer. Only a probe has `prompt_end`.
    """

    request: str
    step: int
    nats: float
    tokens_seen: int
    expected: str
    actual: str
    shared_text: str = ""
    expected_rest: str = ""
    actual_rest: str = ""
    prompt_end: str = ""


@dataclass(frozen=True)
class Divergence:
    requests: int
    tokens: int
    mean_nats: float
    peak_nats: float
    floor_mean_nats: float | None
    peak_bound_nats: float
    ratio_to_floor: float | None
    ratio_bound: float | None
    outlier: Outlier | None
    alarm: bool
    within_bound: bool


@dataclass(frozen=True)
class TextAgreement:
    """Counts the answers that part from the reference's at a place that no logprobs cover."""

    unexplained: int
    first: str
    p_value: float
    doubtful: bool
    alarm: bool


@dataclass(frozen=True)
class SpeedChange:
    """Compares one metric. A `slowdown` above 1 is worse, for latency and throughput alike."""

    metric: Literal["ttft", "throughput"]
    concurrency: int
    slowdown: float
    interval: tuple[float, float] | None
    alarm: bool
    paired: bool = True  # Or the two were timed apart, and the interval leaves out drift and starts.

    @property
    def direction(self) -> str:
        """Returns `slower` or `faster` if a paired interval shows that."""
        if self.paired and self.interval and self.interval[0] > 1:
            return "slower"
        if self.paired and self.interval and self.interval[1] < 1:
            return "faster"
        return ""

    @property
    def ratio(self) -> float:
        """Returns the cell's figure over the reference's."""
        if self.metric == "throughput":
            return 1 / self.slowdown
        return self.slowdown

    @property
    def ratio_interval(self) -> tuple[float, float] | None:
        if self.interval and self.metric == "throughput":
            return 1 / self.interval[1], 1 / self.interval[0]
        return self.interval


@dataclass(frozen=True)
class Comparison:
    reference: str
    status: Status
    reason: str
    detectors: tuple[Detector, ...] = ()
    accuracy_tested: bool = False
    scores: tuple[PairedScore, ...] = ()
    divergence: Divergence | None = None
    speed: tuple[SpeedChange, ...] = ()
    text: TextAgreement | None = None
    lacks: Lack | None = None

    def inconclusive(self, reason: str) -> "Comparison":
        """Withdraws a pass, and keeps its figures."""
        return replace(self, status="inconclusive", reason=reason, detectors=(), accuracy_tested=False)


@dataclass(frozen=True)
class Verdict:
    """Gives a cell's status. `detectors` raised the alarm, or gave the evidence for a pass."""

    status: Status
    reason: str
    detectors: tuple[Detector, ...] = ()
    accuracy_tested: bool = False
    comparisons: tuple[Comparison, ...] = ()

    @property
    def scores(self) -> tuple[PairedScore, ...]:
        """Returns those of the first comparison that has any. A tracer's has none."""
        return next((each.scores for each in self.comparisons if each.scores), ())
