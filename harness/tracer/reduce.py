"""Takes requests and tokens away from a failure for as long as it stays."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from harness.core.trace import Round, TracerRequest
from harness.tracer.sending import Sender
from harness.tracer.session import Failure, first_failure

STEPS_AT_EACH_LENGTH = 6

Rounds = tuple[Round, ...]
Trial = Callable[[Rounds], Awaitable[Failure | None]]


async def play(sender: Sender, rounds: Rounds) -> Failure | None:
    """Up to the first round with a wrong step."""
    for count, each in enumerate(rounds, 1):
        if failure := first_failure(rounds[:count], await sender.play(each), sender.tracer.bound):
            return failure
    return None


def alone(request: TracerRequest, preempt_after: int | None = None) -> Rounds:
    return (Round((replace(request, after_tokens=0, cancel_after=None),), preempt_after),)


def _keeping(rounds: Rounds, kept: Sequence[tuple[int, int]]) -> Rounds:
    smaller = []
    for at, each in enumerate(rounds):
        if requests := tuple(each.requests[index] for round_at, index in kept if round_at == at):
            smaller.append(replace(each, requests=requests))
    return tuple(smaller)


class Reducer:
    """`trial` plays rounds on an engine whose prefix cache is empty. No trial starts once `budget_s` is spent."""

    def __init__(self, trial: Trial, budget_s: float) -> None:
        self._trial = trial
        self.deadline = time.monotonic() + budget_s
        self.cut_short = False

    async def trial(self, rounds: Rounds) -> Failure | None:
        self.cut_short |= time.monotonic() > self.deadline
        return await self._trial(rounds) if rounds and not self.cut_short else None

    async def reduce(self, failure: Failure) -> Failure:
        failure = await self.fewer_requests(await self.isolate(failure))
        if failure.requests == 1 and not failure.rounds[0].preempt_after:
            failure = await self.shorter(failure)
        return failure

    async def isolate(self, failure: Failure) -> Failure:
        """The likely shortcuts: the wrong request alone, then its round, then the last two rounds."""
        last = failure.rounds[-1]
        shortcuts = [alone(failure.request), alone(failure.request, last.preempt_after), (last,), failure.rounds[-2:]]
        for rounds in dict.fromkeys(shortcuts):
            if rounds == failure.rounds:
                break
            if smaller := await self.trial(rounds):
                return smaller
        return failure

    async def fewer_requests(self, failure: Failure) -> Failure:
        """Delta debugging: drops halves, then quarters, and so on, until no single request can go."""
        size = failure.requests // 2
        while size and not self.cut_short:
            start = 0
            while start < failure.requests > 1 and not self.cut_short:
                places = [(at, index) for at, each in enumerate(failure.rounds) for index in range(len(each.requests))]
                if smaller := await self.trial(_keeping(failure.rounds, places[:start] + places[start + size :])):
                    failure = smaller
                else:
                    start += size
            size = min(size // 2, failure.requests)
        return failure

    async def shorter(self, failure: Failure) -> Failure:
        """Bisects the length of a lone request's prompt, and then ends its answer at the first wrong token."""
        request = failure.request
        tokens = (*request.prompt, *failure.answer)
        passes = 0
        fails = failure.position + 1
        while fails - passes > 1 and not self.cut_short:
            length = (
                max(round(math.sqrt((passes + 1) * fails)), passes + 1) if fails > 4 * passes else (passes + fails) // 2
            )
            length = min(length, fails - 1)
            steps = min(STEPS_AT_EACH_LENGTH, len(tokens) - length)
            smaller = await self.trial(alone(replace(request, prompt=tokens[:length], max_tokens=steps)))
            if smaller:
                failure = smaller
                fails = min(length, smaller.position + 1)
            else:
                passes = length
        request = failure.request
        steps = max(failure.position + 2 - len(request.prompt), 1)
        cut = replace(request, prompt=request.prompt[: failure.position + 2], max_tokens=steps)
        return (await self.trial(alone(cut)) if cut != request else None) or failure
