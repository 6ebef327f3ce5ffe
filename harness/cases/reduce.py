"""Takes requests and tokens away from a failure for as long as it stays."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer.sending import Sender
from harness.tracer.session import Failure, first_failure
from harness.util.minimise import minimise

STEPS_AT_EACH_LENGTH = 6
OTHER_PROMPTS = 4

Rounds = tuple[Round, ...]
F = TypeVar("F", bound=Failure)


async def play(sender: Sender, rounds: Rounds) -> Failure | None:
    """Up to the first round with a wrong step."""
    for count, each in enumerate(rounds, 1):
        if failure := first_failure(rounds[:count], await sender.play(each), sender.tracer.bound):
            return failure
    return None


def alone(request: TracerRequest, preempt_after: int | None = None) -> Rounds:
    return (Round((replace(request, after_tokens=0, cancel_after=None, abandon_at=None),), preempt_after),)


def is_lone(failure: Failure) -> bool:
    return failure.requests == 1 and not failure.rounds[0].preempt_after


def with_other_tokens(request: TracerRequest, prompt_tokens: int, steps: int, count: int = OTHER_PROMPTS) -> Rounds:
    """That many requests of this size, one after another. A small fault shows with only some prompts."""
    rounds: Rounds = ()
    for number in range(count):
        prompt = []
        for at in range(prompt_tokens):
            repeats, place = divmod(at, len(request.prompt))
            prompt.append((request.prompt[place] + 101 * number + 37 * repeats) % VOCABULARY_SIZE)
        echo = request.echo and prompt_tokens > 1
        rounds += alone(replace(request, prompt=tuple(prompt), max_tokens=steps, echo=echo))
    return rounds


def ending_at(request: TracerRequest, context: int) -> Rounds:
    """Requests like this one, whose last step has that many tokens of context."""
    steps = min(request.max_tokens, context)
    return with_other_tokens(request, context - steps + 1, steps)


def _keeping(rounds: Rounds, kept: Sequence[tuple[int, int]]) -> Rounds:
    smaller = []
    for at, each in enumerate(rounds):
        if requests := tuple(each.requests[index] for round_at, index in kept if round_at == at):
            smaller.append(replace(each, requests=requests))
    return tuple(smaller)


class Reducer(Generic[F]):
    """`trial` plays rounds on an engine whose prefix cache is empty. No trial starts once `budget_s` is spent."""

    def __init__(self, trial: Callable[[Rounds], F | None], budget_s: float) -> None:
        self._trial = trial
        self.deadline = time.monotonic() + budget_s
        self.cut_short = False
        self.passed: set[Rounds] = set()

    def trial(self, rounds: Rounds) -> F | None:
        if not rounds or rounds in self.passed:
            return None
        self.cut_short |= time.monotonic() > self.deadline
        if self.cut_short:
            return None
        failure = self._trial(rounds)
        if failure is None:
            self.passed.add(rounds)
        return failure

    def reduce(self, failure: F) -> F:
        failure = self.fewer_requests(self.isolate(failure))
        return self.shorter(failure) if is_lone(failure) else failure

    def isolate(self, failure: F) -> F:
        """The likely shortcuts: the wrong request alone, then its round, then the last two rounds."""
        last = failure.rounds[-1]
        shortcuts = [alone(failure.request), alone(failure.request, last.preempt_after), (last,), failure.rounds[-2:]]
        for rounds in shortcuts:
            if rounds == failure.rounds:
                break
            if smaller := self.trial(rounds):
                return smaller
        return failure

    def fewer_requests(self, failure: F) -> F:
        def places(current: F) -> list[tuple[int, int]]:
            if self.cut_short:
                return []
            return [(at, index) for at, each in enumerate(current.rounds) for index in range(len(each.requests))]

        return minimise(failure, places, lambda current, kept: self.trial(_keeping(current.rounds, kept)))

    def shorter(self, failure: F) -> F:
        """A lone request gets the shortest prompt that fails, and ends at its first wrong token."""
        failure = self._shortest_prompt(failure)
        while failure.position and (earlier := self.trial(ending_at(failure.request, failure.position))):
            if not (on_its_own := self.trial(alone(earlier.request))):
                break
            failure = on_its_own
        request = failure.request
        steps = max(failure.position + 2 - len(request.prompt), 1)
        cut = replace(request, prompt=request.prompt[: failure.position + 2], max_tokens=steps)
        if cut == request:
            return failure
        return self.trial(alone(cut)) or failure

    def _shortest_prompt(self, failure: F) -> F:
        """By bisection, which tries short prompts first."""
        request = failure.request
        tokens = (*request.prompt, *failure.answer)
        longest = len(request.prompt) + request.max_tokens
        passes = 0
        fails = failure.position + 1
        while fails - passes > 1 and not self.cut_short:
            length = (passes + fails) // 2
            if fails > 4 * passes:
                length = min(max(round(math.sqrt((passes + 1) * fails)), passes + 1), fails - 1)
            steps = min(STEPS_AT_EACH_LENGTH, longest - length)
            if smaller := self.trial(alone(replace(request, prompt=tokens[:length], max_tokens=steps))):
                failure = smaller
                fails = min(length, smaller.position + 1)
            else:
                passes = length
        return failure
