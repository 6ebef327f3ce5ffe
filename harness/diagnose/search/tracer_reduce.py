"""Reduces a tracer's failure on fresh engines, so that the smallest case owes nothing to an earlier request."""

import math
from collections.abc import Callable
from dataclasses import replace

from harness.cases.reduce import Reducer, Rounds, is_lone, with_other_tokens
from harness.diagnose.search.needs import USUAL_BLOCK_TOKENS
from harness.diagnose.search.reduce import LAPS_ON_SMALL_POOL
from harness.diagnose.search.tracer_trials import Sighting, Symptom, TracerLab, play
from harness.diagnose.search.trials import SmallPool
from harness.util.minimise import minimise

SMALL_POOL_BLOCKS = 8  # For each cache group.
SHORT_HISTORY_ROUNDS = 2
LAP_STEPS = 8
MAX_LAP_REQUESTS = 400
REPEATS = 3


def guess_on_used_engine(first: Sighting, budget_s: float) -> Sighting:
    """Its server must still run. Trials there need no start, but they may lean on what the pool has been through."""

    def trial(rounds: Rounds) -> Sighting | None:
        return play(first.server, rounds, first.symptom, emptied=True).sightings.get(first.symptom)

    if first.symptom is Symptom.CRASH:
        return first
    return Reducer(trial, budget_s).reduce(first)


def _repeated(rounds: Rounds) -> Rounds:
    """Each repeat has salts of its own, so that it hits nothing of the one before."""
    repeated = list(rounds)
    for number in range(1, REPEATS):
        for each in rounds:
            salted = (replace(request, salt=f"repeat{number}{request.salt or ''}") for request in each.requests)
            repeated.append(replace(each, requests=tuple(salted)))
    return tuple(repeated)


def _laps(failure: Sighting, blocks: int, count: int) -> Rounds:
    """Requests in turn, each of which takes that many blocks and decodes into the last of them."""
    block_tokens = failure.server.geometry.block_tokens or USUAL_BLOCK_TOKENS
    request = replace(failure.request, echo=False)
    return with_other_tokens(request, max((blocks - 1) * block_tokens - LAP_STEPS // 2, 1), LAP_STEPS, count)


def _on_small_pool(lab: TracerLab, failure: Sighting, context: int) -> Sighting | None:
    """A failure that needs a long history may need only a pool that one request fills."""
    server = failure.server
    geometry = server.geometry
    if not geometry.block_tokens:
        return None
    blocks = max(math.ceil(context / geometry.block_tokens) + 1, SMALL_POOL_BLOCKS)
    blocks = min(blocks, server.limits.max_tokens // geometry.block_tokens)
    pool = SmallPool.for_one_request(geometry, blocks)
    return lab.trial(replace(server.setup, pool=pool), _laps(failure, blocks, LAPS_ON_SMALL_POOL), failure.symptom)


def _on_filled_pool(lab: TracerLab, failure: Sighting) -> Sighting | None:
    """Or only its own pool, filled by a few long requests in place of many short ones."""
    server = failure.server
    geometry = server.geometry
    if not (geometry.block_tokens and geometry.blocks):
        return None
    blocks = server.limits.max_tokens // geometry.block_tokens
    count = 2 * geometry.blocks // max(blocks - 1, 1) + 1
    if count >= min(failure.requests, MAX_LAP_REQUESTS):
        return None
    return lab.trial(server.setup, _laps(failure, blocks, count), failure.symptom)


def _fewer_settings(lab: TracerLab, failure: Sighting) -> Sighting:
    tried = {failure.server.setup.kept}

    def attempt(current: Sighting, kept: list[int]) -> Sighting | None:
        if tuple(kept) in tried:
            return None
        tried.add(tuple(kept))
        return lab.trial(replace(current.server.setup, kept=tuple(kept)), current.rounds, current.symptom)

    return attempt(failure, []) or minimise(failure, lambda current: current.server.setup.kept, attempt)


def _on_fresh_engines(lab: TracerLab, failure: Sighting) -> Reducer[Sighting]:
    return Reducer(lambda rounds: lab.trial(failure.server.setup, rounds, failure.symptom), math.inf)


def _shorter_history(lab: TracerLab, failure: Sighting, context: int) -> Sighting:
    if len(failure.rounds) > SHORT_HISTORY_ROUNDS and (smaller := _on_small_pool(lab, failure, context)):
        return smaller
    failure = _on_fresh_engines(lab, failure).isolate(failure)
    if len(failure.rounds) > SHORT_HISTORY_ROUNDS:
        return _on_filled_pool(lab, failure) or failure
    return failure


def reduce_on_fresh_engines(
    lab: TracerLab, first: Sighting, guess: Sighting, shortest_context: int, say: Callable[[str], None]
) -> list[Sighting]:
    """The stages of the failure, from `first` to the smallest. Each failed on a fresh engine."""
    stages = [first]
    confirmed = None
    if guess is not first:
        say("Trying that on a fresh engine")
        rounds = guess.rounds if is_lone(guess) or len(guess.rounds) > SHORT_HISTORY_ROUNDS else _repeated(guess.rounds)
        confirmed = lab.trial(first.server.setup, rounds, first.symptom)
        stages.append(confirmed or first)
    if first.server.setup.kept:
        say("Trying fewer settings")
        stages.append(_fewer_settings(lab, stages[-1]))
    if not confirmed or len(confirmed.rounds) > REPEATS * SHORT_HISTORY_ROUNDS:
        say("Trying a shorter history")
        stages.append(_shorter_history(lab, stages[-1], shortest_context))
    if stages[-1].requests > 1:
        say("Trying fewer requests")
        stages.append(_on_fresh_engines(lab, stages[-1]).fewer_requests(stages[-1]))

    smallest = stages[-1]
    was_shortened = smallest.rounds == guess.rounds and guess is not first
    if is_lone(smallest) and not (was_shortened or smallest.server.setup.pool):
        say("Trying a shorter request")
        stages.append(_on_fresh_engines(lab, smallest).shorter(smallest))
    return stages
