"""Plays rounds on an engine that serves a tracer, and records what goes wrong."""

import asyncio
import uuid
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from harness.cases.failure import Failure, Rounds, Symptom, prompt_tokens
from harness.cases.trials import Outcome
from harness.client.http import Client, Endpoint
from harness.core.evidence import Geometry, Step
from harness.core.trace import Round
from harness.kinds.tokens import BANK_SIZE
from harness.tracer import conditions as c
from harness.tracer.limits import Effort, Limits
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.sending import Sender
from harness.tracer.session import Served, Session

LAST_CALL_S = 30
MIN_HISTORY_TOKENS = 500_000
SHOWN_LOGPROBS = 5


async def has_crashed(endpoint: Endpoint) -> bool:
    """Says whether a server no longer completes even the shortest prompt."""
    async with Client(replace(endpoint, timeout_s=min(endpoint.timeout_s, LAST_CALL_S))) as client:
        return (await client.complete("Hello", 1, retry=False)).error is not None


def _step(tag: str, bank: int, logits: np.ndarray) -> Step:
    """Returns the likeliest of the tokens that the server listed. There is none if it sent NaN."""
    slots = np.flatnonzero(~np.isnan(logits))
    logprobs = logits[slots] - np.logaddexp.reduce(logits[slots], initial=-np.inf)
    top = {}
    for at in np.argsort(-logprobs)[:SHOWN_LOGPROBS]:
        top[token_name(tag, bank * BANK_SIZE + int(slots[at]))] = float(logprobs[at])
    return Step(next(iter(top), ""), top)


class FailureRecorder:
    """Follows a session, and keeps the first failure of each symptom with the rounds that led to it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.tracer = session.sender.tracer
        self.geometry = session.geometry or Geometry()
        self.history: deque[Round] = deque()
        self.history_tokens = 0
        self.fresh = session.geometry is not None  # Someone else's server may have served anything.
        self.conditions: set[str] = set()
        self.highest_block = 0
        self.wrong_widths: set[int] = set()  # Of the batches in which a step was wrong.
        self.failures: dict[Symptom, Failure] = {}
        self.possible_crash: Failure | None = None
        session.on_round = self._record

    async def outcome(self) -> Outcome:
        failures = dict(self.failures)
        if self.possible_crash and await has_crashed(self.session.sender.client.endpoint):
            failures[Symptom.CRASH] = self.possible_crash
        failed_request = next(iter(self.session.failed_requests), None)
        return Outcome(self.geometry, failures, failed_request, frozenset(self.conditions))

    def _record(self, drawn: Round, served: list[Served]) -> None:
        self._remember(drawn)
        wrong = {}
        for index, each in enumerate(served):
            self._note_steps(each)
            errors = each.answer.errors
            if errors and errors.by_step.max() > self.tracer.bound:
                wrong[index] = errors
            if each.false_hit and Symptom.FALSE_HIT not in self.failures:
                position = len(drawn.requests[index].prompt) - 1
                self.failures[Symptom.FALSE_HIT] = self._failure(Symptom.FALSE_HIT, index, each, position)
            if each.wrong_draft and Symptom.WRONG_DRAFT not in self.failures:
                position = each.wrong_draft - 1
                self.failures[Symptom.WRONG_DRAFT] = self._failure(Symptom.WRONG_DRAFT, index, each, position)
        if wrong and Symptom.WRONG not in self.failures:
            victim = max(wrong, key=lambda index: wrong[index].by_step.max())
            self.failures[Symptom.WRONG] = self._wrong_logits(victim, served[victim], wrong[victim])
        self.possible_crash = self.possible_crash or self._crash(drawn, served)

    def _remember(self, drawn: Round) -> None:
        """Keeps enough rounds to fill the pool three times, which bounds the memory of a long run."""
        self.history.append(drawn)
        self.history_tokens += prompt_tokens((drawn,))
        most_tokens = max(MIN_HISTORY_TOKENS, 3 * (self.session.sender.limits.pool_tokens or 0))
        while self.history_tokens > most_tokens and len(self.history) > 1:
            self.history_tokens -= prompt_tokens((self.history.popleft(),))
            self.fresh = False

    def _note_steps(self, served: Served) -> None:
        if not served.pieces:
            return
        errors = served.answer.errors
        wrong = errors.positions[errors.by_step > self.tracer.bound] if errors else np.array([])
        for piece in served.pieces:
            self.conditions |= piece.conditions
            if wrong.size and ((piece.start <= wrong) & (wrong < piece.end)).any():
                self.wrong_widths.add(piece.width)
        for table in served.pieces[-1].tables:
            self.highest_block = max([self.highest_block, *table])

    def _wrong_logits(self, victim: int, served: Served, errors: Errors) -> Failure:
        row = int((errors.by_step > self.tracer.bound).argmax())
        failure = self._failure(Symptom.WRONG, victim, served, int(errors.positions[row]))
        bank = int(errors.banks[row])
        expected = _step(self.tracer.spec.tag, bank, errors.logits[row])
        actual = _step(self.tracer.spec.tag, bank, errors.logits[row] + errors.residuals[row])
        return replace(failure, expected=(expected,), actual=(actual,))

    def _crash(self, drawn: Round, served: list[Served]) -> Failure | None:
        """Blames the longest of the requests that were open. Those that still waited for their turn were not."""
        last_positions = {}
        for index, (request, each) in enumerate(zip(drawn.requests, served, strict=True)):
            was_sent = index == 0 or request.after_tokens <= len(served[0].answer.tokens)
            if each.answer.failure and was_sent and not each.answer.declined:
                last_positions[index] = len(request.prompt) + len(each.answer.tokens) - 1
        if not last_positions:
            return None
        victim = max(last_positions, key=last_positions.__getitem__)
        failure = self._failure(Symptom.CRASH, victim, served[victim], last_positions[victim])
        return replace(failure, in_flight=tuple(drawn.requests[index] for index in last_positions))

    def _failure(self, symptom: Symptom, victim: int, served: Served, position: int) -> Failure:
        prompt = self.history[-1].requests[victim].prompt
        pieces = served.pieces
        own_piece = next((piece for piece in pieces if piece.start <= position < piece.end), None)
        return Failure(
            symptom,
            tuple(self.history),
            victim,
            position,
            served.answer.tokens,
            self.geometry,
            fresh=self.fresh,
            prompt=" ".join(token_name(self.tracer.spec.tag, token) for token in prompt),
            conditions=frozenset(self.conditions),
            in_one_token_chunk=own_piece is not None and c.ONE_TOKEN_CHUNK in own_piece.conditions,
            on_recycled_blocks=not pieces or c.RECYCLED in pieces[-1].conditions,
            highest_block=self.highest_block,
            cached_tokens=pieces[0].start if pieces else 0,
        )


@dataclass
class TracerPlayer:
    """Plays on one running server. Its `geometry` is None if someone else has started it."""

    endpoint: Endpoint
    geometry: Geometry | None
    tracer: Tracer
    limits: Limits
    last_session: Session | None = None

    def can_judge(self, rounds: Rounds) -> bool:
        return True

    def play(self, rounds: Rounds, symptom: Symptom | None, used: bool) -> Outcome:
        return asyncio.run(self._play(rounds, symptom, used))

    async def _play(self, rounds: Rounds, symptom: Symptom | None, used: bool) -> Outcome:
        async with Client(self.endpoint) as client:
            sender = Sender(client, self.tracer, self.limits)
            if used and self.endpoint.dev_routes:
                await client.reset_prefix_cache()
            elif used:
                sender.salt = uuid.uuid4().hex
            session = self.last_session = Session(sender, self.geometry, 0, Effort())
            recorder = FailureRecorder(session)
            await session.begin()
            for drawn in rounds:
                await session.play(drawn)
                outcome = await recorder.outcome()
                if outcome.ends_the_play(symptom):
                    break
            return outcome
