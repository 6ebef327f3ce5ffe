"""Takes a failure from its first sighting to a diagnosis: it reduces, experiments and ranks."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from harness.cases.failure import Failure, Rounds, Symptom
from harness.cases.reduce import SHORT_HISTORY_ROUNDS, Reducer, fillers, smallest_on_a_fresh_engine
from harness.cases.trials import Budget, Outcome, Player, TrialRunner, plays_of
from harness.core.trace import Trace
from harness.diagnose.search.experiments import Experiment, Experimenter, PoolSize, Setup, needed
from harness.diagnose.search.rank import Suspect, fitting_kinds, signs_of
from harness.util.minimise import minimise
from harness.util.text import count

SMALL_POOL_BLOCKS = 8  # For each cache group.
SMALL_POOL_FILLS = 6


@dataclass(frozen=True)
class Provoked:
    """Holds a failure of the suspect's own settings. Only a tracer has a `trace`, which covers its whole check."""

    first: Failure
    guess: Failure | None = None  # What it has already been reduced to, maybe on a used engine.
    trace: Trace | None = None
    wrong_widths: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Stage:
    """Holds a failure that a fresh engine with this setup has shown."""

    setup: Setup
    failure: Failure


@dataclass(frozen=True)
class Diagnosis:
    """Holds the findings. Unless it is `repeatable`, the failure did not come again, and has no needs."""

    setup: Setup
    smallest: Failure
    signs: frozenset[str]
    experiments: tuple[Experiment, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    minimal: bool = False
    repeatable: bool = False


@dataclass
class Search:
    """Gets its engines from `start`. Reducing and experimenting each stop after `budget_s`."""

    start: Callable[[Setup, Rounds], AbstractContextManager[Player]]
    provoked: Provoked
    budget_s: float
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.budget = Budget(self.budget_s)

    def diagnose(self, setup: Setup) -> Diagnosis:
        provoked = self.provoked
        first = provoked.first
        self.say(f"Reproduced within {count(len(first.requests), 'request')}: {first.symptom}. Reducing.")
        stages = self._reduce(Stage(setup, first))
        was_cut_short = self.budget.cut_short

        self.say(f"Trying the smallest case again: {count(len(stages[-1].failure.requests), 'request')}")
        self.budget = Budget(self.budget_s)
        stage = self._smallest_that_repeats(stages)
        if stage is None:
            return Diagnosis(setup, first, signs_of(first, first, set(), provoked.trace, provoked.wrong_widths))

        smallest = stage.failure
        fault = None
        if provoked.trace and first.symptom is Symptom.WRONG:
            fault = provoked.trace.fault
        experimenter = Experimenter(stage.setup, smallest, fault, provoked.wrong_widths, self._outcome, self.say)
        experiments = experimenter.run_all()
        needs = needed(experiments)
        signs = signs_of(first, smallest, needs, provoked.trace, provoked.wrong_widths)
        suspects: tuple[Suspect, ...] = ()
        if first.symptom is not Symptom.CRASH:  # Every known kind is silent.
            suspects = fitting_kinds(needs | signs, traced=provoked.trace is not None)
        minimal = stage == stages[-1] and not was_cut_short
        return Diagnosis(stage.setup, smallest, signs, experiments, suspects, minimal, repeatable=True)

    def _runner(self, setup: Setup) -> TrialRunner:
        return TrialRunner(partial(self.start, setup), self.provoked.first.symptom, self.budget)

    def _outcome(self, setup: Setup, rounds: Rounds, plays: int) -> Outcome | None:
        return self._runner(setup).outcome(rounds, plays)

    def _trial(self, setup: Setup, rounds: Rounds) -> Stage | None:
        failure = self._runner(setup).on_fresh_engines([rounds])
        return Stage(setup, failure) if failure else None

    def _reduce(self, first: Stage) -> list[Stage]:
        """Returns the stages of the failure, from the first to the smallest."""
        start = partial(self.start, first.setup)
        half = Budget(self.budget_s / 2)  # The rest is for the settings.
        smallest = smallest_on_a_fresh_engine(start, first.failure, self.provoked.guess, half)
        stages = [first, Stage(first.setup, smallest)]
        if first.setup.kept:
            self.say("Trying fewer settings")
            stages.append(self._fewer_settings(stages[-1]))
        if len(stages[-1].failure.rounds) > SHORT_HISTORY_ROUNDS:
            self.say("Trying a smaller pool")
            stages.append(self._on_small_pool(stages[-1]) or stages[-1])

        setup = stages[-1].setup
        reducer = Reducer(self._runner(setup).on_fresh_engines, self.budget)
        self.say("Trying fewer requests")
        stages.append(Stage(setup, reducer.fewer_requests(stages[-1].failure)))
        if stages[-1].failure.is_lone and not (smallest.is_lone or setup.pool):
            stages.append(Stage(setup, reducer.shorter_request(stages[-1].failure)))
        return stages

    def _fewer_settings(self, stage: Stage) -> Stage:
        tried = set()

        def attempt(current: Stage, kept: list[int]) -> Stage | None:
            if tuple(kept) in tried:
                return None
            tried.add(tuple(kept))
            return self._trial(replace(current.setup, kept=tuple(kept)), current.failure.rounds)

        return attempt(stage, []) or minimise(stage, lambda current: current.setup.kept, attempt)

    def _on_small_pool(self, stage: Stage) -> Stage | None:
        """Tries a pool that one request fills, in place of a long history."""
        geometry = stage.failure.geometry
        if not (geometry.block_tokens and geometry.max_model_tokens):
            return None
        trace = self.provoked.trace
        context = trace.fault.contexts[0] if trace and trace.fault else stage.failure.context
        blocks = max(math.ceil(context / geometry.block_tokens) + 1, SMALL_POOL_BLOCKS)
        blocks = min(blocks, geometry.max_model_tokens // geometry.block_tokens)
        rounds = fillers(stage.failure.request, geometry.block_tokens, blocks, SMALL_POOL_FILLS)
        return self._trial(replace(stage.setup, pool=PoolSize.for_one_request(geometry, blocks)), rounds)

    def _smallest_that_repeats(self, stages: list[Stage]) -> Stage | None:
        """Falls back to a larger stage if the smallest failed only by luck of timing."""
        distinct = {(stage.setup, stage.failure.rounds): stage for stage in stages}
        for stage in reversed(distinct.values()):
            rounds = stage.failure.rounds
            outcome = self._outcome(stage.setup, rounds, plays_of(rounds))
            if outcome and stage.failure.symptom in outcome.failures:
                return stage
        return None
