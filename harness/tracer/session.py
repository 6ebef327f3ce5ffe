"""One check of one running server: rounds are drawn, sent and judged until the budget is spent."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from harness.core.evidence import Geometry
from harness.core.trace import Round, Trace, TracerRequest
from harness.tracer.feature_workload import FeatureWorkload
from harness.tracer.features import Features
from harness.tracer.limits import Effort
from harness.tracer.locate import locate
from harness.tracer.needle import is_long, needle_round
from harness.tracer.schedule import Piece, Schedule
from harness.tracer.sending import Answer, Sender
from harness.tracer.tally import CachedPrefixes, Tally
from harness.tracer.workload import Workload

KEPT_MESSAGES = 5
MAX_REFUSED_ROUNDS = 20
MIN_HISTORY_TOKENS = 500_000
CLOSE_UP_STEPS_IN_USUAL_ANSWERS = 12


@dataclass(frozen=True)
class Failure:
    """Rounds that end in a wrong step: of request `victim` of the last one, whose input is at `position`."""

    rounds: tuple[Round, ...]
    victim: int
    position: int
    answer: tuple[int, ...]

    @property
    def request(self) -> TracerRequest:
        return self.rounds[-1].requests[self.victim]

    @property
    def requests(self) -> int:
        return sum(len(each.requests) for each in self.rounds)


@dataclass(frozen=True)
class Served:
    """What became of one request."""

    answer: Answer
    pieces: list[Piece]
    false_hit: bool


def first_failure(rounds: tuple[Round, ...], answers: list[Answer], bound: float) -> Failure | None:
    """`answers` are the last round's. Of its wrong requests, the one that is furthest off."""
    checked = [(answer.errors.by_step, at) for at, answer in enumerate(answers) if answer.errors]
    errors, victim = max(checked, key=lambda each: each[0].max(), default=(None, 0))
    answer = answers[victim]
    if errors is None or answer.errors is None or errors.max() <= bound:
        return None
    return Failure(rounds, victim, int(answer.errors.positions[(errors > bound).argmax()]), answer.tokens)


class Session:
    """`geometry` is that of an engine whose worker has our probe. Without it, the scheduler's steps are not known."""

    def __init__(self, sender: Sender, geometry: Geometry | None, seed: int, effort: Effort) -> None:
        self.sender = sender
        self.seed = seed
        self.effort = effort
        features = Features.of(geometry, sender.tracer)
        self.workload = Workload(seed, sender.limits, effort)
        if features != Features():
            self.workload = FeatureWorkload(seed, sender.limits, effort, features, sender.tracer)
        if features.connector:  # It may still hold what an earlier server stored.
            sender.salt = sender.salt or uuid.uuid4().hex
        self.tally = Tally(sender.tracer, sender.limits, features.conditions)
        self.schedule = Schedule(sender.limits, geometry, features.connector) if geometry else None
        self.prefixes = CachedPrefixes()
        self.history: deque[Round] = deque()
        self.history_tokens = 0
        self.last_block_holder: TracerRequest | None = None  # The first prompt that ends with the pool's last block.
        self.longest_searched = 0
        self.failure: Failure | None = None
        self.failed_requests: list[str] = []
        self.false_hits: list[str] = []
        self.started = time.monotonic()
        self.seconds_to_alarm: float | None = None
        self.on_round: Callable[[Round, list[Served]], None] = lambda drawn, served: None

    async def begin(self) -> None:
        """Starts the worker's recording."""
        await self._steps()

    async def run(self, minutes: float = 0) -> Trace:
        """With `minutes`, drawing goes on for that long, or until something is wrong."""
        await self.begin()
        for drawn in self._with_last_block_read(self._rounds(minutes)):
            was_right = self.failure is None
            served = await self.play(drawn)
            if needle := self._needle(drawn, served):
                await self.play(needle)
            if was_right and self.failure and not self.failed_requests:
                await self.play(self._close_up(self.failure))
            if self.failed_requests:
                break
        return self.trace()

    def _rounds(self, minutes: float) -> Iterator[Round]:
        yield from self.workload.opening()
        yield from self._lap()
        yield from self.workload.after_the_lap()
        yield from self._drawn(self.effort.drawn_cost)
        while time.monotonic() < self.started + 60 * minutes and self.seconds_to_alarm is None:
            yield self.workload.draw(self.tally.unmet())

    def _with_last_block_read(self, rounds: Iterator[Round]) -> Iterator[Round]:
        """One sequence alone gets the pool's last block, and may end before it has read much of it."""
        for drawn in rounds:
            was_held = self.last_block_holder is not None
            yield drawn
            if self.last_block_holder and not was_held:
                yield self.workload.read_again(self.last_block_holder)

    def _drawn(self, budget: float) -> Iterator[Round]:
        """A round that would go far over the budget gives way to another."""
        refusals = 0
        while budget > 0 and refusals < MAX_REFUSED_ROUNDS:
            drawn = self.workload.draw(self.tally.unmet())
            cost = self.workload.cost(drawn)
            if cost > min(budget + self.effort.drawn_cost / 8, self.effort.drawn_cost * 3 / 4):
                refusals += 1
            else:
                budget -= cost
                yield drawn

    def _lap(self) -> Iterator[Round]:
        """Fills what is left of the pool, and evicts its oldest blocks with one round more."""
        for drawn in self.workload.lap():
            is_full = self.schedule and self.schedule.went_round
            yield drawn
            if is_full:
                return

    def _needle(self, drawn: Round, served: list[Served]) -> Round | None:
        """While nothing is wrong, each long context that is the longest so far is searched for a lost token."""
        if self.failure or self.failed_requests:
            return None
        for request, each in zip(drawn.requests, served, strict=True):
            errors = each.answer.errors
            if errors and is_long(errors) and len(errors.sequence) > self.longest_searched:
                self.longest_searched = len(errors.sequence)
                return needle_round(self.sender.tracer, request, errors, self.sender.limits.block)
        return None

    def _close_up(self, failure: Failure) -> Round:
        """Many more steps over the blocks that a wrong request has left in the cache, to tell which one is at fault."""
        request = failure.request
        prompt = (*request.prompt, *failure.answer)[: max(failure.position + 1, len(request.prompt))]
        room = self.sender.limits.max_tokens - len(prompt)
        steps = min(CLOSE_UP_STEPS_IN_USUAL_ANSWERS * self.effort.decode_steps, room)
        return Round((TracerRequest(prompt, steps, salt=request.salt, adapter=request.adapter),))

    async def _steps(self) -> list[object] | None:
        return await self.sender.client.call_worker("kvharness_steps") if self.schedule else None

    async def play(self, drawn: Round) -> list[Served]:
        answers = await self.sender.play(drawn)
        self.failed_requests += [answer.failure for answer in answers if answer.failure]
        steps = None if self.failed_requests else await self._steps()
        pieces: list[list[Piece]] = [[] for _ in answers]
        tokens = [answer.tokens for answer in answers]
        if self.schedule and steps:
            pieces = self.schedule.read(steps, drawn, tokens, self.sender.last_round_name)

        sequences = list(map(self.prefixes.add, drawn.requests, tokens, pieces))
        served = []
        for request, answer, own_pieces, sequence in zip(drawn.requests, answers, pieces, sequences, strict=True):
            if answer.errors:
                self.tally.add(request, answer.errors, own_pieces)
            if self.schedule and not self.last_block_holder:
                held = self.schedule.through_last_block((*request.prompt, *answer.tokens), own_pieces)
                self.last_block_holder = replace(request, prompt=held) if held else None
            false_hit = bool(own_pieces) and not self.prefixes.explains(sequence, own_pieces[0].start)
            served.append(Served(answer, own_pieces, false_hit))
            if false_hit:
                kind = request.reuse or "new prompt"
                self.false_hits.append(
                    f"{own_pieces[0].start} tokens came from the cache that no request had put there ({kind})"
                )
        self.workload.remember(drawn.requests, tokens)

        self._remember(drawn)
        self.failure = self.failure or first_failure(tuple(self.history), answers, self.sender.tracer.bound)
        if self.seconds_to_alarm is None and (self.failure or self.false_hits):
            self.seconds_to_alarm = time.monotonic() - self.started
        self.on_round(drawn, served)
        return served

    def _remember(self, drawn: Round) -> None:
        """Enough rounds to fill the pool three times, which bounds the memory of a long run."""
        self.history.append(drawn)
        self.history_tokens += sum(len(request.prompt) for request in drawn.requests)
        while (
            self.history_tokens > max(MIN_HISTORY_TOKENS, 3 * (self.sender.limits.pool_tokens or 0))
            and len(self.history) > 1
        ):
            self.history_tokens -= sum(len(request.prompt) for request in self.history.popleft().requests)

    def trace(self) -> Trace:
        tally = self.tally
        tracer = self.sender.tracer
        fault = locate(tally)
        return Trace(
            spec=tracer.spec.to_json(),
            seed=self.seed,
            bound=tracer.bound,
            shrunk=tracer.spec.shrunk,
            requests=tally.requests,
            prefill_steps=tally.prefill_steps,
            decode_steps=tally.decode_steps,
            wrong_steps=tally.wrong_steps,
            largest_error=tally.largest_error,
            longest_context=tally.longest_context,
            widest_batch=tally.widest_batch,
            seconds=time.monotonic() - self.started,
            seconds_to_alarm=self.seconds_to_alarm,
            complete=not self.failed_requests,
            failures=tuple(self.failed_requests[:KEPT_MESSAGES]),
            false_hits=tuple(self.false_hits[:KEPT_MESSAGES]),
            coverage=tally.coverage(),
            error_map=tally.error_map(),
            fault=fault,
        )
