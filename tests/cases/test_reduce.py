"""Properties of the reducer, on made-up engines whose faults are rules about the requests."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from hypothesis import assume, given
from hypothesis import strategies as st

from harness.cases.failure import Failure, Symptom
from harness.cases.reduce import Reducer, smallest_on_a_fresh_engine
from harness.cases.trials import Budget, Outcome, TrialRunner
from harness.cases.verification import MAX_RESTARTS
from harness.core.evidence import Geometry, GroupGeometry
from harness.core.trace import Round, TracerRequest
from harness.util.minimise import minimise

GEOMETRY = Geometry(blocks=4000, max_model_tokens=512, groups=(GroupGeometry("FullAttentionSpec", 1, block_tokens=16),))


@st.composite
def histories(draw):
    """Draws rounds whose requests can be told apart by their adapters."""
    sizes = st.tuples(st.integers(1, 400), st.integers(1, 20))
    rounds = []
    for at, drawn in enumerate(draw(st.lists(st.lists(sizes, min_size=1, max_size=5), min_size=1, max_size=8))):
        requests = []
        for index, (length, steps) in enumerate(drawn):
            requests.append(TracerRequest(tuple(range(length)), steps, adapter=f"{at}.{index}"))
        rounds.append(Round(tuple(requests)))
    return tuple(rounds)


@dataclass
class Engine:
    """`rule(request, served)` gives the first wrong position of a request that comes after those served, or None."""

    rule: object
    symptom: Symptom
    served: list = field(default_factory=list)
    is_dead: bool = False

    def can_judge(self, rounds):
        return True

    def play(self, rounds, symptom, used):
        assert not self.is_dead
        assert used == bool(self.served)
        for count, each in enumerate(rounds, 1):
            self.served += each.requests
            for victim, request in enumerate(each.requests):
                assert request.prompt and 0 < request.max_tokens <= GEOMETRY.max_model_tokens - len(request.prompt)
                position = self.rule(request, self.served)
                if position is not None:
                    self.is_dead = self.symptom is Symptom.CRASH
                    answer = (1,) * request.max_tokens
                    failure = Failure(self.symptom, rounds[:count], victim, position, answer, GEOMETRY)
                    return Outcome(GEOMETRY, {self.symptom: failure}, "dead" if self.is_dead else None)
        return Outcome(GEOMETRY, {})


@dataclass
class Engines:
    rule: object
    symptom: Symptom = Symptom.WRONG
    starts: int = 0
    running: int = 0

    @contextmanager
    def start(self, rounds):
        assert not self.running
        self.starts += 1
        self.running += 1
        yield Engine(self.rule, self.symptom)
        self.running -= 1

    def failure_of(self, rounds):
        return Engine(self.rule, self.symptom).play(rounds, None, False).first_failure

    def as_in_a_check(self, rounds):
        """Returns the first failure and the smallest."""
        engine = Engine(self.rule, self.symptom)
        first = engine.play(rounds, None, False).first_failure
        assume(first)
        guess = None
        if not engine.is_dead:
            runner = TrialRunner(None, self.symptom, Budget(), engine)
            guess = Reducer(runner.on_any_engine, runner.budget).reduce(first)
        return first, smallest_on_a_fresh_engine(self.start, first, guess, Budget(starts=MAX_RESTARTS - 1))


def last_context(request):
    return len(request.prompt) + request.max_tokens - 1


def past_a_context(tokens):
    def rule(request, served):
        return max(tokens, len(request.prompt) - 1) if last_context(request) > tokens else None

    return rule


def past_a_pool_of(tokens):
    def rule(request, served):
        return len(request.prompt) - 1 if sum(len(each.prompt) for each in served) > tokens else None

    return rule


@given(
    st.integers(1, 40), st.lists(st.sets(st.integers(0, 39), min_size=1, max_size=4), min_size=1, max_size=3), st.data()
)
def test_no_single_part_of_a_minimised_failure_can_go(size, causes, data):
    masking = data.draw(st.integers(0, 39))

    def fails(parts):
        """Not monotonic: a cause is hidden while one part is there without its neighbour."""
        is_masked = masking in parts and masking + 1 not in parts
        return any(cause <= set(parts) for cause in causes) and not is_masked

    whole = tuple(range(size))
    assume(fails(whole))
    smallest = minimise(whole, list, lambda _, kept: tuple(kept) if fails(kept) else None)
    assert fails(smallest)
    assert not any(fails([other for other in smallest if other != part]) for part in smallest)


@given(histories(), st.integers(1, 300))
def test_a_fault_past_some_context_ends_at_that_very_step_after_one_restart(rounds, tokens):
    engines = Engines(past_a_context(tokens))
    _, smallest = engines.as_in_a_check(rounds)
    assert smallest.is_lone and smallest.fresh
    assert smallest.context == last_context(smallest.request) == tokens + 1
    assert engines.starts <= 1


@given(histories(), st.data())
def test_requests_that_only_fail_in_company_are_all_that_stays(rounds, data):
    names = [request.adapter for each in rounds for request in each.requests]
    needed = data.draw(st.sets(st.sampled_from(names), min_size=1, max_size=3))

    def rule(request, served):
        return 0 if request.adapter in needed and needed <= {each.adapter for each in served} else None

    engines = Engines(rule)
    runner = TrialRunner(engines.start, Symptom.WRONG, Budget())
    smallest = Reducer(runner.on_fresh_engines, runner.budget).fewer_requests(engines.failure_of(rounds))
    assert sorted(request.adapter for request in smallest.requests) == sorted(needed)


@given(histories(), st.integers(1, 3000), st.sampled_from(list(Symptom)))
def test_the_smallest_case_fails_on_a_fresh_engine_though_a_used_one_fails_on_anything(rounds, tokens, symptom):
    engines = Engines(past_a_pool_of(tokens), symptom)
    first, smallest = engines.as_in_a_check(rounds)
    assert smallest.fresh and engines.failure_of(smallest.rounds)
    assert len(smallest.requests) <= 3 * len(first.requests)
    assert engines.starts <= MAX_RESTARTS and not engines.running


@given(histories(), st.integers(1, 300))
def test_a_crash_costs_a_restart_only_when_it_comes(rounds, tokens):
    crashes = []

    def rule(request, served):
        if last_context(request) > tokens:
            crashes.append(request)
        return past_a_context(tokens)(request, served)

    engines = Engines(rule, Symptom.CRASH)
    first = engines.failure_of(rounds)
    assume(first)
    smallest = smallest_on_a_fresh_engine(engines.start, first, None, Budget())
    assert (smallest.is_lone, last_context(smallest.request)) == (True, tokens + 1)
    assert engines.starts <= len(crashes)


@given(histories(), st.integers(0, 3))
def test_a_spent_budget_stops_the_search(rounds, starts):
    engines = Engines(past_a_context(0), Symptom.CRASH)
    first = engines.failure_of(rounds)
    no_time = Budget(seconds=-1)
    assert smallest_on_a_fresh_engine(engines.start, first, None, no_time) == first
    assert engines.starts == 0
    assert engines.failure_of(smallest_on_a_fresh_engine(engines.start, first, None, Budget(starts=starts)).rounds)
    assert engines.starts <= starts + 1
