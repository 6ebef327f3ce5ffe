"""Trials of a tracer: rounds of requests on an engine, held against the oracle and the scheduler's steps."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import StrEnum

from harness.cases.reduce import Rounds
from harness.client.http import Client, Endpoint
from harness.core.evidence import Geometry
from harness.core.trace import Round, Trace
from harness.diagnose.search.trials import NoEngine, Setup
from harness.tracer import conditions as c
from harness.tracer.limits import Effort, Limits
from harness.tracer.model.oracle import Tracer
from harness.tracer.sending import Sender
from harness.tracer.session import Failure, Served, Session

LAST_CALL_S = 30


class Symptom(StrEnum):
    """Where an engine shows several, the first of these is followed."""

    WRONG = "wrong logits"
    FALSE_HIT = "false prefix hit"
    CRASH = "crash"


@dataclass(frozen=True)
class TracerServer:
    setup: Setup
    endpoint: Endpoint
    geometry: Geometry
    tracer: Tracer
    limits: Limits
    effort: Effort


@dataclass(frozen=True)
class Sighting(Failure):
    """A failure as one server showed it. `conditions` and `highest_block` cover all its requests."""

    symptom: Symptom
    server: TracerServer
    served: Served
    conditions: frozenset[str]
    highest_block: int


class Witness(Session):
    """Keeps the first sighting of each symptom."""

    def __init__(self, client: Client, server: TracerServer, seed: int = 0) -> None:
        super().__init__(Sender(client, server.tracer, server.limits), server.geometry, seed, server.effort)
        self.server = server
        self.sightings: dict[Symptom, Sighting] = {}
        self.conditions: set[str] = set()
        self.highest_block = 0
        self.wrong_widths: set[int] = set()

    async def play(self, drawn: Round) -> list[Served]:
        round_served = await super().play(drawn)
        for served in round_served:
            self._note_steps(served)
        if self.failure and Symptom.WRONG not in self.sightings:
            self._sight(Symptom.WRONG, round_served, self.failure.victim, self.failure.position)
        for index, served in enumerate(round_served):
            if served.false_hit and Symptom.FALSE_HIT not in self.sightings:
                self._sight(Symptom.FALSE_HIT, round_served, index, len(drawn.requests[index].prompt) - 1)

        last_positions = {}
        for index, served in enumerate(round_served):
            if served.answer.failure:
                last_positions[index] = len(drawn.requests[index].prompt) + len(served.answer.tokens) - 1
        if last_positions and not await self._engine_answers():
            longest = max(last_positions, key=last_positions.__getitem__)
            self._sight(Symptom.CRASH, round_served, longest, last_positions[longest])
        return round_served

    async def play_until(self, rounds: Rounds, *symptoms: Symptom) -> None:
        for drawn in rounds:
            if self.failed_requests or self.sightings.keys() & symptoms:
                return
            await self.play(drawn)

    def _note_steps(self, served: Served) -> None:
        errors = served.answer.errors
        wrong = errors.positions[errors.by_step > self.server.tracer.bound] if errors else None
        for piece in served.pieces:
            self.conditions |= piece.conditions
            if wrong is not None and ((piece.start <= wrong) & (wrong < piece.end)).any():
                self.wrong_widths.add(piece.width)
        for table in served.pieces[-1].tables if served.pieces else ():
            self.highest_block = max([self.highest_block, *table])

    def _sight(self, symptom: Symptom, round_served: list[Served], victim: int, position: int) -> None:
        served = round_served[victim]
        self.sightings[symptom] = Sighting(
            rounds=tuple(self.history),
            victim=victim,
            position=position,
            answer=served.answer.tokens,
            symptom=symptom,
            server=self.server,
            served=served,
            conditions=frozenset(self.conditions),
            highest_block=self.highest_block,
        )

    async def _engine_answers(self) -> bool:
        async with Client(replace(self.server.endpoint, timeout_s=LAST_CALL_S)) as client:
            return await client.call_worker("kvharness_geometry") is not None

    @property
    def chunked(self) -> bool:
        return c.LATER_CHUNK in self.conditions


@dataclass(frozen=True)
class Check:
    """The whole workload on one engine. `first` is None if nothing went wrong."""

    trace: Trace
    first: Sighting | None
    wrong_widths: frozenset[int]


def check(server: TracerServer, seed: int, known: Rounds) -> Check:
    """`known` are rounds that failed before. They are played if the workload finds nothing."""

    async def run() -> Check:
        async with Client(server.endpoint) as client:
            witness = Witness(client, server, seed)
            trace = await witness.run()
            if known and not witness.sightings:
                await client.reset_prefix_cache()
                await witness.play_until(known, *Symptom)
                trace = witness.trace()
        first = next((witness.sightings[symptom] for symptom in Symptom if symptom in witness.sightings), None)
        return Check(trace, first, frozenset(witness.wrong_widths))

    return asyncio.run(run())


def play(server: TracerServer, rounds: Rounds, symptom: Symptom, emptied: bool = False) -> Witness:
    """Until that symptom shows. With `emptied`, nothing that the server has cached before can be hit."""

    async def run() -> Witness:
        async with Client(server.endpoint) as client:
            if emptied:
                await client.reset_prefix_cache()
            witness = Witness(client, server)
            await witness.begin()
            await witness.play_until(rounds, symptom)
            return witness

    return asyncio.run(run())


class TracerLab:
    """Starts a fresh engine for each trial, until its time is up."""

    def __init__(self, start: Callable[[Setup], AbstractContextManager[TracerServer]], budget_s: float) -> None:
        self.start = start
        self.budget_s = budget_s
        self.cut_short = False
        self.restart_clock()

    def restart_clock(self) -> None:
        self.deadline = time.monotonic() + self.budget_s

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def witness(self, setup: Setup, rounds: Rounds, symptom: Symptom, plays: int = 1) -> Witness | None:
        """Of the first play that goes wrong in any way, or of the last. None without time or without an engine."""
        if self.seconds_left < 0:
            self.cut_short = True
            return None
        try:
            with self.start(setup) as server:
                for number in range(plays):
                    witness = play(server, rounds, symptom, emptied=number > 0)
                    if witness.sightings or witness.failed_requests:
                        break
        except NoEngine:
            return None
        return witness

    def trial(self, setup: Setup, rounds: Rounds, symptom: Symptom) -> Sighting | None:
        witness = self.witness(setup, rounds, symptom)
        return witness.sightings.get(symptom) if witness else None
