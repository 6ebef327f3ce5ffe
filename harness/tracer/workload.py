"""Orders the rounds of a check: first the scenarios, and then whatever has not yet occurred.

To test something new, name its conditions in conditions.py, write a scenario that brings them about,
list that in `feature_scenarios`, and count the conditions in schedule.py or tally.py.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from harness.core.trace import Round
from harness.kinds.attention import AFTER_A_RUN
from harness.tracer import clients, features, scenarios
from harness.tracer import conditions as c
from harness.tracer.draws import Draws, Recipe
from harness.tracer.limits import Limits

CANDIDATES = 24
FEATURES_SHARE = 0.2  # Of the draws.
MAX_REFUSED_DRAWS = 20
MAX_ATTEMPTS = 3
# A pool fill ends at either of these.
MAX_FILL_TOKENS = 50_000_000
MAX_FILL_REQUESTS = 20_000

Wanted = set[frozenset[str]]


@dataclass(frozen=True)
class Scenario:
    """Pairs rounds with the conditions that they aim at. They are repeated while a required one is missing."""

    rounds: Callable[[Draws], Iterator[Round]]
    conditions: Sequence[str]


def feature_scenarios(limits: Limits) -> list[Scenario]:
    """Lists the scenarios of the features that the server has switched on."""
    table = [
        (limits.draft_tokens, Scenario(features.drafts, (*c.OF_SPECULATION, c.FULL_GRAPH))),
        (limits.draft_model, Scenario(features.drafts_after_a_cut, c.OF_A_DRAFT_MODEL)),
        (limits.adapters, Scenario(features.adapters, c.OF_ADAPTERS)),
        (limits.connector, Scenario(features.loads, c.OF_A_CONNECTOR)),
        (limits.pair, Scenario(features.transfers, c.OF_A_PAIR)),
        (AFTER_A_RUN in limits.of_layers, Scenario(features.long_runs, ())),
        (limits.match_tokens, Scenario(features.partial_hits, ())),
        (limits.cascade, Scenario(features.cascade, (c.ONE_PREFIX,))),
        (limits.graphs != "off", Scenario(features.graphs, c.of_graphs(limits))),
    ]
    return [scenario for is_on, scenario in table if is_on]


USUAL_SCENARIOS = (
    Scenario(scenarios.preemption, (c.PREEMPTED,)),
    Scenario(scenarios.chunked_prompt, (c.LATER_CHUNK,)),
    Scenario(scenarios.every_reuse, (c.AFTER_HIT,)),
)


class Workload:
    def __init__(self, draws: Draws) -> None:
        self.draws = draws
        self.limits = draws.limits
        self.features = feature_scenarios(draws.limits)
        self.tries: Counter[frozenset[str]] = Counter()
        self.pool_filled = False
        self.pool_too_large = False

    def fixed_rounds(self, used_last_block: Callable[[], bool]) -> Iterator[Round]:
        """Yields the scenarios that every check begins with."""
        draws = self.draws
        for scenario in self.features:
            yield from scenario.rounds(draws)

        # Nothing empties the prefix cache from here until these return, so theirs are the first to be evicted.
        oldest = [draws.request(draws.tokens(blocks * self.limits.block + 1), 2) for blocks in (1, 3)]
        yield Round(tuple(oldest))
        yield from scenarios.long_answer(draws)
        yield from scenarios.leaving_blocks_behind(draws)
        yield from clients.without_logprobs(draws)
        yield from clients.every_option(draws)
        yield from clients.options_over_drafts(draws)
        yield from clients.delicate_options(draws)
        yield from clients.all_sampling(draws)
        yield from clients.chosen_logprobs(draws)
        yield from scenarios.longest_context(draws)
        yield from scenarios.every_reuse(draws)
        yield from self._pool_fill(used_last_block)
        yield Round(tuple(replace(request, reuse=c.EVICTED) for request in oldest))
        yield from scenarios.abandoned_prefills(draws)
        yield from scenarios.preemption(draws)
        yield from clients.out_of_blocks(draws)

    def closing_rounds(self) -> Iterator[Round]:
        """Yields the last scenarios. Those that go by the clock are among them, so they change no other's schedule."""
        yield from clients.short_queries(self.draws)
        yield from clients.idle(self.draws)
        yield from clients.beam_search(self.draws)
        yield from clients.pause_and_sleep(self.draws)

    def _pool_fill(self, used_last_block: Callable[[], bool]) -> Iterator[Round]:
        """Fills what is left of the pool, and evicts its oldest blocks with one round more."""
        limits = self.limits
        if not (limits.pool_tokens and limits.caches_prefixes):
            return
        needed = limits.pool_tokens * 5 // 4
        most = min(MAX_FILL_TOKENS, MAX_FILL_REQUESTS * limits.max_tokens // 2)
        if needed > most and not limits.is_ours:  # The pool of our own engine is narrowed.
            self.pool_too_large = True
            return
        sent = 0
        for drawn in scenarios.pool_fill(self.draws):
            is_full = used_last_block()
            yield drawn
            sent += sum(len(request.prompt) for request in drawn.requests)
            self.pool_filled = is_full or sent >= needed
            if self.pool_filled or sent >= most:
                return

    def repeated_rounds(self, missing: Callable[[], Collection[str]]) -> Iterator[Round]:
        """Repeats the scenarios of the required conditions that have not occurred."""
        for attempt in range(1, MAX_ATTEMPTS + 1):
            self.draws.attempt = attempt
            for scenario in (*self.features, *USUAL_SCENARIOS):
                if set(scenario.conditions).intersection(missing()):
                    yield from scenario.rounds(self.draws)
        self.draws.attempt = 0

    def drawn_rounds(self, wanted: Callable[[], Wanted]) -> Iterator[Round]:
        """Draws until the effort is spent. A round that would go far over it gives way to another."""
        effort = self.draws.effort.drawn_cost
        left = effort
        refusals = 0
        while left > 0 and refusals < MAX_REFUSED_DRAWS:
            for drawn in self.draw(wanted()):
                cost = self.cost(drawn)
                if cost > min(left + effort / 8, effort * 3 / 4):
                    refusals += 1
                    break
                left -= cost
                yield drawn

    def draw(self, wanted: Wanted) -> Iterator[Round]:
        """Yields a feature's scenario, or the random round that promises most of `wanted` for its cost."""
        draws = self.draws
        if self.features and draws.rng.random() < FEATURES_SHARE:
            yield from draws.rng.choice(self.features).rounds(draws)
            return
        candidates = [self._recipe() for _ in range(CANDIDATES)]
        recipe = max(candidates, key=lambda each: self._promise(each, wanted))
        self.tries.update(self._intended(recipe))
        yield clients.varied(draws, features.varied(draws, draws.round_of(recipe)))

    def cost(self, drawn: Round) -> float:
        effort = self.draws.effort
        cost = effort.step_cost * max(request.after_tokens + request.max_tokens for request in drawn.requests)
        for index, request in enumerate(drawn.requests):
            per_token = 1.0
            if request.echo:
                per_token = effort.echo_cost
            elif index and request.reuse and self.limits.caches_prefixes:
                per_token = 0.1
            cost += per_token * len(request.prompt)
            cost += effort.decode_cost * (request.cancel_after or request.max_tokens)
        return cost

    def _recipe(self) -> Recipe:
        rng = self.draws.rng
        limits = self.limits
        width = 1
        if rng.random() >= 0.15:
            width = round(math.exp(rng.uniform(math.log(2), math.log(limits.widest + 1))))
        context = round(math.exp(rng.uniform(math.log(8), math.log(max(limits.max_tokens, 8) * 1.5))))
        return Recipe(
            width=min(width, limits.widest),
            context=min(context, limits.max_tokens - 2),
            reuse=rng.choice([None, None, None, c.SHARED, *c.REUSES]),
            echo=rng.random() < 0.4,
            staggered=rng.random() < 0.6,
            cancel=rng.random() < 0.2,
            preempt=rng.random() < 0.3,
        )

    def _promise(self, recipe: Recipe, wanted: Wanted) -> float:
        """Weighs what a recipe may gain against its cost. What was tried before counts less."""
        gain = math.fsum(0.5 ** self.tries[each] for each in self._intended(recipe) & wanted)
        if gain <= 0.1:
            return 0.0
        return gain / math.sqrt(recipe.context * min(recipe.width, 3) + recipe.width * 100 + 1000)

    def _intended(self, recipe: Recipe) -> Wanted:
        """Returns the conditions, and the pairs of them, that a recipe may bring about."""
        limits = self.limits
        conditions = {c.DECODE, c.FIRST_CHUNK, c.RECYCLED, c.BLOCK_END, c.BLOCK_START}
        conditions.update((c.band(c.WIDTHS, recipe.width), c.band(c.CONTEXTS, recipe.context)))
        holds = {
            c.MIXED: recipe.width > 1,
            c.LATER_CHUNK: recipe.context * min(recipe.width, 4) > (limits.chunk_tokens or 0),
            c.AFTER_HIT: recipe.reuse,
            c.SHARED: recipe.reuse and recipe.width > 1,
            c.PREEMPTED: recipe.preempt,
            c.AFTER_CANCEL: recipe.cancel,
            c.BEYOND_WINDOW: limits.window and recipe.context > limits.window,
            c.INSIDE_CHUNK: recipe.echo and not recipe.preempt,
        }
        conditions.update(c.holding(holds))
        if recipe.reuse:
            conditions.add(recipe.reuse)
        return set(map(frozenset, [*combinations(conditions, 1), *combinations(conditions, 2)]))
