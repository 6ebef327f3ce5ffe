"""Checks one running server: rounds are drawn, sent and judged until the effort is spent."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness.core.evidence import Geometry
from harness.core.trace import Round, Trace, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.drafts import DraftCheck
from harness.tracer.draws import Draws
from harness.tracer.limits import Effort
from harness.tracer.locate import locate
from harness.tracer.model.draft import Drafter
from harness.tracer.needle import is_long, needle_round
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.scenarios import read_again
from harness.tracer.schedule import Piece, Schedule, Step, first_hits
from harness.tracer.sending import Answer, Sender, echo_stride
from harness.tracer.tally import Tally
from harness.tracer.workload import Workload

KEPT_MESSAGES = 5
CLOSE_UP_STEPS_IN_USUAL_ANSWERS = 12


@dataclass(frozen=True)
class Served:
    """Says what became of one request."""

    answer: Answer
    pieces: list[Piece]
    false_hit: bool


class Session:
    """Runs a workload against a server. With a geometry, the server is ours and reports its steps."""

    def __init__(
        self,
        sender: Sender,
        geometry: Geometry | None,
        seed: int,
        effort: Effort,
        answered: Sequence[tuple[Round, list[Answer]]] = (),
    ) -> None:
        """`answered` are rounds that the server got before the session. They are judged first."""
        self.sender = sender
        self.limits = sender.limits
        self.geometry = geometry
        self.seed = seed
        self.answered = answered
        if self.limits.connector:  # It may still hold what an earlier server stored.
            sender.salt = sender.salt or uuid.uuid4().hex
        self.draws = Draws(seed, self.limits, effort, sender.tracer)
        self.workload = Workload(self.draws)
        self.tally = Tally(sender.tracer, self.limits)
        self.schedule = Schedule(self.limits, geometry or Geometry())
        self.prefixes = CachedPrefixes(self.limits.max_tokens)
        self.drafts: DraftCheck | None = None
        if sender.tracer.draft and self.limits.draft_model:
            self.drafts = DraftCheck(Drafter(sender.tracer, sender.tracer.draft), self.limits, self.prefixes)
        self.on_round: Callable[[Round, list[Served]], None] = lambda drawn, served: None
        self.is_excused: Callable[[Trace], bool] | None = None  # An alarm that it excuses does not end the run.
        self.max_requests = float("inf")  # The run ends after so many.

        self.last_block_holder: TracerRequest | None = None  # The first prompt to fill the pool's last block.
        self.longest_searched = 0
        self.longest_echo = 0
        self.cancelled_loads = 0
        self.steps_lost = False
        self.stopped_early = False
        self.failed_requests: list[str] = []
        self.false_hits: list[str] = []
        self.started = time.monotonic()
        self.seconds_to_alarm: float | None = None

    async def begin(self) -> None:
        """Starts the workers' recording."""
        if self.geometry:
            for server in self.sender.client.servers:
                await server.call_workers("kvharness_steps")

    async def run(self, minutes: float = 0, full_map: bool = False) -> Trace:
        """Runs the workload up to its first alarm, or with `full_map` to its end. `minutes` goes on drawing."""
        await self.begin()
        for drawn, answers in self.answered:
            self._judge(drawn, answers, [], {}, set())
        has_close_up = False
        for drawn in self._rounds(minutes):
            if self.failed_requests or self.tally.requests > self.max_requests:
                break
            if self.seconds_to_alarm is not None and not full_map and not self.has_an_excuse():
                self.stopped_early = True
                break
            held_last_block = self.last_block_holder is not None
            served = await self.play(drawn)
            if self.last_block_holder and not held_last_block and not self.failed_requests:
                # One sequence alone gets the pool's last block, and may end before it has read much of it.
                await self.play(read_again(self.draws, self.last_block_holder))
            if needle := self._needle(drawn, served):
                await self.play(needle)
            if self.tally.victims and not has_close_up and not self.failed_requests:
                has_close_up = True
                await self.play(self._close_up())
        return self.trace()

    def has_an_excuse(self) -> bool:
        return self.is_excused is not None and self.is_excused(self.trace())

    def _rounds(self, minutes: float) -> Iterator[Round]:
        yield from self.workload.fixed_rounds(self.schedule.used_last_block)
        yield from self.workload.drawn_rounds(self.tally.unmet)
        if self.seconds_to_alarm is None and not self.steps_lost:
            yield from self.workload.repeated_rounds(self.tally.missing)
        while time.monotonic() < self.started + 60 * minutes and self.seconds_to_alarm is None:
            yield from self.workload.draw(self.tally.unmet())

    def _needle(self, drawn: Round, served: list[Served]) -> Round | None:
        """Searches each long context that is the longest so far for a lost token, while nothing is wrong."""
        if self.tally.victims or self.failed_requests:
            return None
        for request, each in zip(drawn.requests, served, strict=True):
            errors = each.answer.errors
            if errors and is_long(errors) and len(errors.sequence) > self.longest_searched:
                self.longest_searched = len(errors.sequence)
                salted = replace(request, salt=self.draws.salt())
                return needle_round(self.sender.tracer, salted, errors, self.limits.block)
        return None

    def _close_up(self) -> Round:
        """Decodes for long over the blocks that a wrong request has left cached, to tell which one is at fault."""
        victim = max(self.tally.victims, key=lambda each: each.errors.by_step.max())
        request = victim.request
        first_wrong = victim.errors.positions[victim.wrong][0]
        prompt = tuple(victim.errors.sequence[: max(first_wrong + 1, len(request.prompt))].tolist())
        steps = CLOSE_UP_STEPS_IN_USUAL_ANSWERS * self.draws.steps
        return Round((self.draws.request(prompt, steps, salt=request.salt, adapter=request.adapter),))

    async def play(self, drawn: Round) -> list[Served]:
        """Sends a round, and judges its answers with what the server says of it."""
        counts_preemptions = drawn.preempt_after and not self.geometry
        preemptions = await self._count("preemptions") if counts_preemptions else 0
        answers = await self.sender.play(drawn)
        if any(answer.failure for answer in answers):
            return self._judge(drawn, answers, [], {}, set())

        of_round = set()
        if self.workload.pool_filled:
            of_round.add(c.POOL_FILLED)
        if counts_preemptions and await self._count("preemptions") > preemptions:
            of_round.add(c.PREEMPTED)
        if self.limits.pair and (cancelled_loads := await self._count("cancelled_loads")) > self.cancelled_loads:
            self.cancelled_loads = cancelled_loads
            of_round.add(c.AFTER_CANCELLED_LOAD)
        steps, hits = await self._steps(answers)
        return self._judge(drawn, answers, steps, hits, of_round)

    async def _count(self, name: str) -> int:
        client = self.sender.client
        counts = await (client.counters() if self.geometry else client.metrics())
        return counts.get(name, 0)

    async def _steps(self, answers: list[Answer]) -> tuple[list[Step], dict[int, int]]:
        """Returns the answering server's steps, and the cache hits of the server that computes the prompts."""
        if self.geometry is None:
            return [], {}
        by_server = []
        for server in self.sender.client.servers:
            by_worker = await server.call_workers("kvharness_steps")
            if not by_worker or None in by_worker or len(set(map(len, by_worker))) > 1:
                self.steps_lost = True
                return [], {}
            # Only the worker whose output vLLM takes knows what was sampled.
            by_server.append(max(by_worker, key=lambda steps: sum(bool(step["sampled"]) for step in steps)))
        scheduled = first_hits(by_server[0], self.sender.round_name)
        for index, answer in enumerate(answers):
            if answer.tokens and index not in scheduled:
                self.steps_lost = True
        return by_server[0], first_hits(by_server[-1], self.sender.round_name)

    def _judge(
        self, drawn: Round, answers: list[Answer], steps: list[Step], hits: dict[int, int], of_round: set[str]
    ) -> list[Served]:
        tokens = [answer.tokens for answer in answers]
        pieces = self.schedule.read(steps, drawn, tokens, self.sender.round_name)
        false_hits = self._false_hits(drawn, tokens, hits)
        served = list(map(Served, answers, pieces, false_hits))
        for request, each in zip(drawn.requests, served, strict=True):
            answer = each.answer
            if answer.failure:
                self.failed_requests.append(answer.failure)
            if answer.errors:
                self.tally.add(request, answer.errors, each.pieces, of_round)
            if answer.errors and self.drafts:
                self.tally.steps_by_condition += self.drafts.add(request, answer.tokens, each.pieces)
            if answer.errors and request.echo:
                self.longest_echo = max(self.longest_echo, len(request.prompt))
            held = self.schedule.through_last_block(request.prompt + answer.tokens, each.pieces)
            if held and not self.last_block_holder:
                self.last_block_holder = replace(request, prompt=held)
        self.draws.remember(drawn.requests, tokens)
        wrong_drafts = self.drafts and self.drafts.wrong_contexts
        if self.seconds_to_alarm is None and (self.tally.victims or self.false_hits or wrong_drafts):
            self.seconds_to_alarm = time.monotonic() - self.started
        self.on_round(drawn, served)
        return served

    def _false_hits(self, drawn: Round, answers: list[tuple[int, ...]], hits: dict[int, int]) -> list[bool]:
        """Says of each request whether it took tokens from the cache that no other request had put there."""
        self.prefixes.forget_oldest()
        sequences = []
        for index, request in enumerate(drawn.requests):
            sequences.append(self.prefixes.add(request, answers[index], hits.get(index, 0)))
        false_hits = [not self.prefixes.explain(sequence) for sequence in sequences]
        for index, request in enumerate(drawn.requests):
            if false_hits[index]:
                kind = request.reuse or "new prompt"
                message = f"{hits[index]} tokens came from the cache that no request had put there ({kind})"
                self.false_hits.append(message)
        return false_hits

    def _notes(self) -> Iterator[str]:
        """Says where the check saw less than a reader would assume."""
        if self.stopped_early:
            yield "The check stopped at its first alarm, so other layers, heads and contexts may be wrong too."
        stride = echo_stride(self.sender.tracer, self.longest_echo)
        if stride > 1:
            yield f"Of the longest prefill, {self.longest_echo:,} tokens, one position in {stride} was checked."
        used = len(self.schedule.used_blocks)
        if self.schedule.used_last_block() and used <= self.schedule.last_block // 2:
            blocks = self.schedule.last_block + 1
            yield f"The scheduler was given {used:,} of the pool's {blocks:,} blocks, from its first to its last."
        if self.tally.rounded_to:
            yield f"The server rounds its logprobs to {self.tally.rounded_to}, so small errors are hidden."
        if self.drafts and self.drafts.unjudged_requests:
            requests = self.drafts.unjudged_requests
            yield f"The drafts of {requests:,} requests went unjudged: their cached blocks may end in another's token."
        if self.workload.pool_too_large:
            yield "The pool is too large to fill. Start the server with the command that `kvharness tracer` prints."

    def trace(self) -> Trace:
        tally = self.tally
        spec = self.sender.tracer.spec
        return Trace(
            spec=spec.to_json(),
            seed=self.seed,
            bound=self.sender.tracer.bound,
            shrunk=spec.shrunk,
            not_mirrored=spec.not_mirrored,
            requests=tally.requests,
            prefill_steps=tally.prefill_steps,
            decode_steps=tally.decode_steps,
            wrong_steps=tally.wrong_steps,
            imprecise_steps=tally.imprecise_steps,
            largest_error=tally.largest_error,
            longest_context=tally.longest_context,
            widest_batch=tally.widest_batch,
            seconds=time.monotonic() - self.started,
            seconds_to_alarm=self.seconds_to_alarm,
            complete=not self.failed_requests,
            failures=tuple(self.failed_requests[:KEPT_MESSAGES]),
            false_hits=tuple(self.false_hits[:KEPT_MESSAGES]),
            coverage=tally.coverage(self.steps_lost),
            error_map=tally.error_map(),
            fault=locate(tally, self.geometry or Geometry()),
            notes=tuple(self._notes()),
            stopped_early=self.stopped_early,
            drafts=self.drafts.summary() if self.drafts else None,
        )
