"""Plays rounds of requests on engines, and starts no more of them than it has to."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Protocol, Self

from harness.cases.failure import Failure, Rounds, Symptom
from harness.core.evidence import Geometry

PLAYS_OF_A_BATCH = 3  # Which requests meet in a step depends on timing.


class NoEngine(Exception):
    """The engine that was asked for does not start."""


@dataclass(frozen=True)
class Outcome:
    """Says what came of playing some rounds. With a `failed_request`, a lack of failures proves nothing."""

    geometry: Geometry
    failures: dict[Symptom, Failure]
    failed_request: str | None = None
    conditions: frozenset[str] = frozenset()

    def ends_the_play(self, symptom: Symptom | None) -> bool:
        if symptom is None:
            return bool(self.failed_request or self.failures)
        return bool(self.failed_request) or symptom in self.failures

    @property
    def first_failure(self) -> Failure | None:
        return next((self.failures[symptom] for symptom in Symptom if symptom in self.failures), None)


class Player(Protocol):
    """Sends rounds to one running engine, and judges its answers."""

    def can_judge(self, rounds: Rounds) -> bool:
        """Says whether the right answers to these rounds are known."""

    def play(self, rounds: Rounds, symptom: Symptom | None, used: bool) -> Outcome:
        """Plays until the symptom shows, or any if it is None. A `used` engine has its prefix cache emptied first."""


# Starts an engine whose player can judge the given rounds, or raises NoEngine.
Start = Callable[[Rounds], AbstractContextManager[Player]]


def plays_of(rounds: Rounds) -> int:
    """Returns how often these rounds have to pass before their failure counts as gone."""
    depends_on_timing = any(len(each.requests) > 1 or each.preempt_after for each in rounds)
    return PLAYS_OF_A_BATCH if depends_on_timing else 1


class Budget:
    """Limits a search in time and in engine starts. A trial that has begun is never interrupted."""

    def __init__(self, seconds: float = math.inf, starts: float = math.inf) -> None:
        self.deadline = time.monotonic() + seconds
        self.starts_left = starts
        self.cut_short = False

    def allows_trial(self) -> bool:
        self.cut_short |= time.monotonic() > self.deadline
        return not self.cut_short

    def take_start(self) -> bool:
        self.starts_left -= 1
        self.cut_short |= self.starts_left < 0
        return self.allows_trial()


class TrialRunner:
    """Looks for one symptom. It begins with the `running` engine, if there is one, and stops what it has started."""

    def __init__(self, start: Start | None, symptom: Symptom, budget: Budget, running: Player | None = None) -> None:
        self.start = start
        self.symptom = symptom
        self.budget = budget
        self.player = running
        self.is_used = running is not None
        self.engine = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        self.player = None
        self.engine.close()

    def _restart(self, rounds: Rounds) -> None:
        self._stop()
        if self.start is None:
            self.budget.cut_short = True
        elif self.budget.take_start():
            self.is_used = False
            try:
                self.player = self.engine.enter_context(self.start(rounds))
            except NoEngine:
                return

    def _play(self, rounds: Rounds) -> Outcome | None:
        if self.player is None:
            return None
        outcome = self.player.play(rounds, self.symptom, self.is_used)
        if self.is_used:
            failures = {symptom: replace(failure, fresh=False) for symptom, failure in outcome.failures.items()}
            outcome = replace(outcome, failures=failures)
        self.is_used = True
        if outcome.failed_request:
            self._stop()
        return outcome

    def on_any_engine(self, candidates: Sequence[Rounds]) -> Failure | None:
        """Returns the failure of the first candidate that fails. An engine is used for as long as it lives.

        That is quick, but the failure may lean on what the engine has been through.
        """
        for number, rounds in enumerate(candidates):
            if not self.budget.allows_trial():
                break
            if self.player is None or not self.player.can_judge(rounds):
                self._restart(sum(candidates[number:], ()))
            outcome = self._play(rounds)
            if outcome and self.symptom in outcome.failures:
                return outcome.failures[self.symptom]
        return None

    def on_fresh_engines(self, candidates: Sequence[Rounds]) -> Failure | None:
        """Returns the failure of the first candidate that fails on an engine of its own."""
        for rounds in candidates:
            outcome = self.outcome(rounds)
            if outcome and self.symptom in outcome.failures:
                return outcome.failures[self.symptom]
        return None

    def outcome(self, rounds: Rounds, plays: int = 1) -> Outcome | None:
        """Plays on a fresh engine, again and again until something goes wrong. Returns None without an engine."""
        with self:
            self._restart(rounds)
            outcome = self._play(rounds)
            for _ in range(plays - 1):
                if outcome and not (outcome.failures or outcome.failed_request):
                    outcome = self._play(rounds)
        return outcome
