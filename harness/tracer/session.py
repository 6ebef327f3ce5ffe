"""Checks one running server: rounds are drawn, sent and judged until the effort is spent."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness.core.evidence import Geometry
from harness.core.trace import Options, Round, Trace, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.choices import echo_stride
from harness.tracer.clients import SLEEP
from harness.tracer.drafts import DraftCheck
from harness.tracer.draws import Draws
from harness.tracer.limits import Effort
from harness.tracer.locate import locate
from harness.tracer.model.draft import Drafter
from harness.tracer.needle import is_long, needle_round
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.scenarios import read_again
from harness.tracer.schedule import Piece, Schedule, Step, first_hits
from harness.tracer.sending import Answer, Sender
from harness.tracer.tally import Tally
from harness.tracer.workload import Workload

KEPT_MESSAGES = 5
LEAK_TRIES = 10
LEAK_RETRY_S = 0.5
CLOSE_UP_STEPS_IN_USUAL_ANSWERS = 12


@dataclass(frozen=True)
class Served:
    """Says what became of one request."""

    answer: Answer
    pieces: list[Piece]
    false_hit: bool
    wrong_draft: int | None = None  # The context length at which its first wrong draft was made.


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
        self.taken_options: set[str] = set()
        self.cancelled_loads = 0
        self.steps_lost = False
        self.has_looked_closer = False
        self.stopped_early = False
        self.can_tell_leaks: bool | None = None
        self.leaks_blocks = False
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
        self.can_tell_leaks = await self._holds_no_block() if self.limits.is_ours else None
        for drawn, answers in self.answered:
            self._judge(drawn, answers, [], {}, set())
        await self._look_closer()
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
            await self._look_closer()
        if self.can_tell_leaks and self.seconds_to_alarm is None and not self.failed_requests:
            self.leaks_blocks = await self._leaks_blocks()
        return self.trace()

    async def _holds_no_block(self) -> bool | None:
        """Empties the prefix cache, which vLLM does only if every block is free. None is a server that does not say."""
        return await self.sender.client.fetch_field("/reset_prefix_cache", {}, "success", bool)

    async def _leaks_blocks(self) -> bool:
        """Allows some time, in which a connector's last copies end."""
        for _ in range(LEAK_TRIES):
            if await self._holds_no_block() is not False:
                return False
            await asyncio.sleep(LEAK_RETRY_S)
        return True

    def has_an_excuse(self) -> bool:
        return self.is_excused is not None and self.is_excused(self.trace())

    def _rounds(self, minutes: float) -> Iterator[Round]:
        yield from self.workload.fixed_rounds(self.schedule.used_last_block)
        yield from self.workload.drawn_rounds(self.tally.unmet)
        yield from self.workload.closing_rounds()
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
            is_longer = errors and is_long(errors) and len(errors.sequence) > self.longest_searched
            if errors and is_longer and not request.options.changed():
                self.longest_searched = len(errors.sequence)
                salted = replace(request, salt=self.draws.salt())
                return needle_round(self.sender.tracer, salted, errors, self.limits.block)
        return None

    async def _look_closer(self) -> None:
        """Decodes for long over the blocks that the first wrong request has left cached, to tell which is at fault."""
        if not self.tally.victims or self.has_looked_closer or self.failed_requests:
            return
        self.has_looked_closer = True
        victim = max(self.tally.victims, key=lambda each: each.errors.by_step.max())
        request = victim.request
        first_wrong = victim.errors.positions[victim.wrong][0]
        prompt = tuple(victim.errors.sequence[: max(first_wrong + 1, len(request.prompt))].tolist())
        steps = CLOSE_UP_STEPS_IN_USUAL_ANSWERS * self.draws.steps
        prompt = prompt[: max(self.limits.max_tokens - steps, self.limits.max_tokens // 2)]
        reader = self.draws.request(prompt, steps, salt=request.salt, adapter=request.adapter)
        shortest = self.draws.request(prompt[:1], steps // 4, adapter=request.adapter)  # It shows where errors begin.
        await self.play(Round((shortest, reader)))

    async def play(self, drawn: Round) -> list[Served]:
        """Sends a round, and judges its answers with what the server says of it."""
        counts_preemptions = not self.geometry and (drawn.preempt_after or len(drawn.requests) > 1)
        preemptions = await self._count("preemptions") if counts_preemptions else 0
        answers = await self.sender.play(drawn)
        drawn = self._as_sent(drawn, answers)
        if any(answer.failure for answer in answers):
            return self._judge(drawn, answers, [], {}, set())

        of_round = set(c.of_round(drawn))
        if drawn.calls and self.sender.calls_were_answered:
            of_round.add(c.SLEPT if drawn.calls == SLEEP else c.PAUSED)
        if self.workload.pool_filled:
            of_round.add(c.POOL_FILLED)
        if counts_preemptions and await self._count("preemptions") > preemptions:
            of_round.add(c.PREEMPTED if drawn.preempt_after else c.OUT_OF_BLOCKS)
        if self.limits.pair and (cancelled_loads := await self._count("cancelled_loads")) > self.cancelled_loads:
            self.cancelled_loads = cancelled_loads
            of_round.add(c.AFTER_CANCELLED_LOAD)
        steps, hits = await self._steps(drawn, answers)
        return self._judge(drawn, answers, steps, hits, of_round)

    def _as_sent(self, drawn: Round, answers: list[Answer]) -> Round:
        """Takes out the options that the server has refused. Those that it has never taken are drawn no more."""
        requests = []
        refusals = []
        for request, answer in zip(drawn.requests, answers, strict=True):
            if answer.refused_options:
                refusals.append(set(request.options.changed()))
                request = replace(request, options=Options())
            self.taken_options.update(request.options.changed())
            requests.append(request)
        for names in sorted(refusals, key=len):
            if names <= self.draws.usable_options:  # Otherwise an option that was refused alone explains it.
                self.draws.usable_options -= names - self.taken_options
        return replace(drawn, requests=tuple(requests))

    async def _count(self, name: str) -> int:
        client = self.sender.client
        counts = await (client.counters() if self.geometry else client.metrics())
        return counts.get(name, 0)

    async def _steps(self, drawn: Round, answers: list[Answer]) -> tuple[list[Step], dict[int, int]]:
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
            if answer.tokens and index not in scheduled and not drawn.requests[index].options.use_beam_search:
                self.steps_lost = True
        return by_server[0], first_hits(by_server[-1], self.sender.round_name)

    def _judge(
        self, drawn: Round, answers: list[Answer], steps: list[Step], hits: dict[int, int], of_round: set[str]
    ) -> list[Served]:
        tokens = [answer.tokens for answer in answers]
        pieces = self.schedule.read(steps, drawn, tokens, self.sender.round_name)
        false_hits = self._false_hits(drawn, tokens, hits)
        served = list(map(Served, answers, pieces, false_hits))
        was_preempted = any(own and c.PREEMPTED in own[-1].conditions for own in pieces)
        if was_preempted and not (drawn.preempt_after or drawn.calls):
            of_round.add(c.OUT_OF_BLOCKS)
        for index, (request, each) in enumerate(zip(drawn.requests, served, strict=True)):
            answer = each.answer
            if answer.failure:
                self.failed_requests.append(answer.failure)
            if answer.errors:
                self.tally.add(request, answer.errors, each.pieces, of_round)
            if answer.errors and self.drafts and not drawn.calls:  # After a pause, vLLM may drop what it had drafted.
                earlier = len(self.drafts.wrong_contexts)
                self.tally.steps_by_condition += self.drafts.add(request, answer.tokens, each.pieces)
                served[index] = replace(each, wrong_draft=min(self.drafts.wrong_contexts[earlier:], default=None))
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
        if refused := sorted(set(self.limits.options) - self.draws.usable_options):
            yield f"The server refused these options, which went untested: {', '.join(refused)}."
        if self.can_tell_leaks is False:
            yield "The engine would not reset its prefix cache before any request, so leaks went untested."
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
            wrong_tokens=tuple(tally.wrong_tokens[:KEPT_MESSAGES]),
            leaks_blocks=self.leaks_blocks,
            stopped_early=self.stopped_early,
            drafts=self.drafts.summary() if self.drafts else None,
        )
