"""Takes requests and tokens away from a failure for as long as it stays."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from harness.cases.failure import Failure, Rounds, blocks_taken
from harness.cases.trials import Budget, Start, TrialRunner
from harness.core.trace import Options, Round, TracerRequest
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.util.minimise import minimise

LENGTHS_AT_ONCE = 5
STEPS_AT_EACH_LENGTH = 6
OTHER_PROMPTS = 4
SHORT_HISTORY_ROUNDS = 2
REPEATS = 3
FILLER_STEPS = 8
MAX_FILLERS = 400

# Plays the candidates in turn, and returns the failure of the first that fails.
Trial = Callable[[Sequence[Rounds]], Failure | None]


def alone(request: TracerRequest, preempt_after: int | None = None) -> Rounds:
    request = replace(request, after_tokens=0, cancel_after=None, abandon_at=None)
    return (Round((request,), preempt_after),)


def resized(request: TracerRequest, length: int, steps: int, count: int = OTHER_PROMPTS) -> Rounds:
    """Returns requests of this size, one after another. Their prompts differ, since a small fault shows with few."""
    vocabulary_size = max(VOCABULARY_SIZE, max(request.prompt) + 1)
    rounds: Rounds = ()
    for number in range(count):
        prompt = []
        for at in range(7 * number, 7 * number + length):
            repeats, place = divmod(at, len(request.prompt))
            prompt.append((request.prompt[place] + 37 * repeats) % vocabulary_size)
        echo = request.echo and length > 1
        rounds += alone(replace(request, prompt=tuple(prompt), max_tokens=steps, echo=echo))
    return rounds


def ending_at(request: TracerRequest, context: int) -> Rounds:
    """Returns requests like this one, whose last step has that many tokens of context."""
    steps = min(request.max_tokens, context)
    return resized(request, context - steps + 1, steps)


def fillers(request: TracerRequest, block_tokens: int, blocks: int, count: int) -> Rounds:
    """Returns requests in turn, each of which takes that many new blocks and decodes into the last of them."""
    length = max((blocks - 1) * block_tokens - FILLER_STEPS // 2, 1)
    rounds = []
    for number, each in enumerate(
        resized(replace(request, echo=False, options=Options()), length, FILLER_STEPS, count)
    ):
        rounds.append(Round((replace(each.requests[0], salt=f"filler{number}"),)))
    return tuple(rounds)


def _repeated(rounds: Rounds) -> Rounds:
    """Repeats the rounds under new salts, so that no repeat hits the blocks of the one before."""
    repeated = list(rounds)
    for number in range(1, REPEATS):
        for each in rounds:
            salted = [replace(request, salt=f"repeat{number}{request.salt or ''}") for request in each.requests]
            repeated.append(replace(each, requests=tuple(salted)))
    return tuple(repeated)


def _keeping(rounds: Rounds, kept: Sequence[tuple[int, int]]) -> Rounds:
    smaller = []
    for at, each in enumerate(rounds):
        if requests := tuple(each.requests[index] for round_at, index in kept if round_at == at):
            smaller.append(replace(each, requests=requests))
    return tuple(smaller)


def _with_prompts_cut(rounds: Rounds, length: int) -> Rounds:
    shorter = []
    for each in rounds:
        requests = [replace(request, prompt=request.prompt[:length]) for request in each.requests]
        shorter.append(replace(each, requests=tuple(requests)))
    return tuple(shorter)


def _without_options(rounds: Rounds, names: Collection[str]) -> Rounds:
    """Leaves a request as it is where the rest would not be valid, or would be judged by logprobs that it alters."""

    def plainer(request: TracerRequest) -> TracerRequest:
        options = Options(**{name: value for name, value in request.options.changed().items() if name not in names})
        newly_asks = options.asks_for_logprobs and not request.options.asks_for_logprobs
        lacks_a_way_to_differ = options.n > 1 and not (options.temperature or options.use_beam_search)
        if (newly_asks and options.alters_logits) or lacks_a_way_to_differ:
            return request
        if options.use_beam_search and options != request.options:
            return request
        return replace(request, options=options)

    return tuple(replace(each, requests=tuple(map(plainer, each.requests))) for each in rounds)


def _lengths_between(passes: int, fails: int) -> list[int]:
    """Returns a few lengths between the two, ascending. While they are far apart, short ones are favoured."""
    spacing = np.geomspace if fails > 4 * (passes + 1) else np.linspace
    lengths = spacing(passes + 1, fails, LENGTHS_AT_ONCE, endpoint=False)
    return sorted({int(length + 1e-6) for length in lengths})


class Reducer:
    """Returns from each step a failure that its `trial` has shown, or the one that it was given."""

    def __init__(self, trial: Trial, budget: Budget) -> None:
        self.trial = trial
        self.budget = budget
        self.passed: set[Rounds] = set()

    def first_failing(self, *candidates: Rounds) -> Failure | None:
        untried = [rounds for rounds in dict.fromkeys(candidates) if rounds and rounds not in self.passed]
        if not untried or not self.budget.allows_trial():
            return None
        failure = self.trial(untried)
        if failure is None:
            self.passed.update(untried)
        else:
            self.passed.add(failure.rounds[:-1])
        return failure

    def reduce(self, failure: Failure) -> Failure:
        failure = self.fewer_options(self.fewer_requests(self.isolate(failure)))
        if failure.is_lone:
            return self.shorter_request(failure)
        return self._shorter_prompts(failure)

    def isolate(self, failure: Failure) -> Failure:
        """Tries the likely shortcuts: the wrong request alone, then its round, then the last two rounds."""
        last = failure.rounds[-1]
        shortcuts = [alone(failure.request), alone(failure.request, last.preempt_after), (last,), failure.rounds[-2:]]
        if failure.rounds in shortcuts:
            shortcuts = shortcuts[: shortcuts.index(failure.rounds)]
        return self.first_failing(*shortcuts) or failure

    def fewer_requests(self, failure: Failure) -> Failure:
        def places(current: Failure) -> list[tuple[int, int]]:
            found = []
            if self.budget.allows_trial():
                for at, each in enumerate(current.rounds):
                    found += [(at, index) for index in range(len(each.requests))]
            return found

        if len(failure.requests) == 1:
            return failure
        return minimise(failure, places, lambda current, kept: self.first_failing(_keeping(current.rounds, kept)))

    def fewer_options(self, failure: Failure) -> Failure:
        """Takes all options from the requests, or else as many as it can, one after another."""
        names = dict.fromkeys(name for request in failure.requests for name in request.options.changed())
        if not names:
            return failure
        if plain := self.first_failing(_without_options(failure.rounds, names)):
            return plain
        for name in names:
            failure = self.first_failing(_without_options(failure.rounds, [name])) or failure
        return failure

    def _shorter_prompts(self, failure: Failure) -> Failure:
        """Cuts all prompts of a short history to one length."""
        longest = max(len(request.prompt) for request in failure.requests)
        if len(failure.rounds) > SHORT_HISTORY_ROUNDS or longest <= 2:
            return failure
        candidates = [_with_prompts_cut(failure.rounds, length) for length in _lengths_between(1, longest)]
        return self.first_failing(*candidates) or failure

    def shorter_request(self, failure: Failure) -> Failure:
        """Gives a lone request the shortest prompt that fails, and ends it at its first wrong token."""
        failure = self._shortest_prompt(failure)
        while failure.position and (earlier := self.first_failing(ending_at(failure.request, failure.position))):
            on_its_own = earlier if earlier.is_lone else self.first_failing(alone(earlier.request))
            if on_its_own is None or on_its_own.position >= failure.position:
                break
            failure = on_its_own
        request = failure.request
        steps = max(failure.context + 1 - len(request.prompt), 1)
        cut = replace(request, prompt=request.prompt[: failure.context + 1], max_tokens=min(steps, request.max_tokens))
        if cut == request:
            return failure
        return self.first_failing(alone(cut)) or failure

    def _shortest_prompt(self, failure: Failure) -> Failure:
        request = failure.request
        tokens = (*request.prompt, *failure.answer)
        longest = len(request.prompt) + request.max_tokens
        passes = 0
        fails = failure.context
        while fails - passes > 1 and self.budget.allows_trial():
            lengths = _lengths_between(passes, fails)
            candidates = []
            for length in lengths:
                steps = min(STEPS_AT_EACH_LENGTH, longest - length)
                echo = request.echo and length > 1
                candidates.append(alone(replace(request, prompt=tokens[:length], max_tokens=steps, echo=echo)))
            if smaller := self.first_failing(*candidates):
                failure = smaller
                fails = min(len(smaller.request.prompt), smaller.context)
            passes = max([passes, *(length for length in lengths if length < fails)])
        return failure

    def on_filled_pool(self, failure: Failure) -> Failure | None:
        """Replaces a history of many requests by a few long ones, which take the pool as far."""
        geometry = failure.geometry
        if not (geometry.block_tokens and geometry.blocks and geometry.max_model_tokens):
            return None
        blocks = geometry.max_model_tokens // geometry.block_tokens
        used_blocks = blocks_taken(failure.rounds, geometry.block_tokens)
        count = math.ceil(min(used_blocks, 2 * geometry.blocks) / max(blocks - 2, 1)) + 1
        count = min(count, len(failure.requests) - 1, MAX_FILLERS)
        return self.first_failing(fillers(failure.request, geometry.block_tokens, blocks, count))


def smallest_on_a_fresh_engine(start: Start, first: Failure, guess: Failure | None, budget: Budget) -> Failure:
    """Returns the smallest failure that a fresh engine has shown. At worst, that is `first`.

    The `guess` is what a used engine has reduced it to. Confirming that takes one start beyond the budget.
    """
    if guess is None:
        with TrialRunner(start, first.symptom, budget) as runner:
            guess = Reducer(runner.on_any_engine, budget).reduce(first)
    confirmed: Failure | None = guess
    if not guess.fresh:
        rounds = guess.rounds
        if not guess.is_lone and len(rounds) <= SHORT_HISTORY_ROUNDS:  # A batch may need rows that it has used.
            rounds = _repeated(rounds)
        confirmed = TrialRunner(start, first.symptom, Budget()).on_fresh_engines([rounds])
    if confirmed and len(confirmed.rounds) <= REPEATS * SHORT_HISTORY_ROUNDS:
        return confirmed
    reducer = Reducer(TrialRunner(start, first.symptom, budget).on_fresh_engines, budget)
    return reducer.on_filled_pool(confirmed or first) or confirmed or reducer.isolate(first)
