"""Trials: a script of requests on a fresh engine, held against a healthy reference.

The engines come from the caller. A setting is only a number here, so nothing can depend on its name.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from harness.client.http import Client, Endpoint
from harness.core.evidence import Completion, Evidence, Geometry, Probe, ProbeBatch, ProbeBatchResult
from harness.evals.probes import send_wave
from harness.verdict.distance import Answer, answers_in
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor
from harness.verdict.records import Rules

T = TypeVar("T")
Script = tuple[ProbeBatch, ...]
Engine = AbstractContextManager[tuple[Endpoint, Geometry]]


class NoEngine(Exception):
    """The engine asked for does not start."""


@dataclass(frozen=True)
class SmallPool:
    max_model_tokens: int
    blocks: int

    @classmethod
    def for_one_request(cls, geometry: Geometry, blocks: int) -> "SmallPool":
        """vLLM holds back block 0, and wants one more for each window, which may straddle a boundary."""
        spare = 1 + sum(bool(group.window_tokens) for group in geometry.groups)
        return cls(blocks * (geometry.block_tokens or 0), blocks * len(geometry.groups) + spare)


class Feature(Enum):
    """What an experiment can take away from an engine."""

    PADDING = auto()
    SPLIT = auto()
    WINDOW = auto()
    NARROW_WINDOW = auto()
    CHUNKS = auto()
    PREFIX_CACHING = auto()
    WIDE_BATCHES = auto()


@dataclass(frozen=True)
class Change:
    """`size` is that of the block, window, chunk or batch that the engine gets instead."""

    without: Feature
    size: int = 0

    @property
    def alters_the_model(self) -> bool:
        return self.without in (Feature.WINDOW, Feature.NARROW_WINDOW)


@dataclass(frozen=True)
class Setup:
    """The suspect's settings that are kept. The others stand as in the baseline."""

    kept: tuple[int, ...]
    pool: SmallPool | None = None
    change: Change | None = None


@dataclass(frozen=True)
class Failure:
    """A trial up to the batch that went wrong. `wrong` maps that batch's requests to their first wrong step."""

    setup: Setup
    geometry: Geometry
    results: tuple[ProbeBatchResult, ...]
    wrong: dict[int, int]

    @property
    def script(self) -> Script:
        return tuple(result.wave for result in self.results)

    @property
    def victim(self) -> int:
        """The first wrong request of the last batch."""
        return min(self.wrong)

    @property
    def probe(self) -> Probe:
        return self.script[-1].probes[self.victim]

    @property
    def completion(self) -> Completion:
        return self.results[-1].completions[self.victim]

    @property
    def requests(self) -> int:
        return sum(len(wave.probes) for wave in self.script)

    def context_tokens(self, request: int) -> int:
        """How many tokens that request held when its first wrong one was computed."""
        return self.results[-1].completions[request].prompt_tokens + self.wrong[request]


class Lab:
    """Runs trials until its time is up. `rerun` starts the suspect engine, `reference` the healthy one.

    `changed_reference` starts the healthy one with a change of the model.
    """

    def __init__(
        self,
        rerun: Callable[[Setup], Engine],
        reference: Callable[[], Engine],
        yardstick: Thresholds,
        budget_s: float,
        changed_reference: Callable[[Change], Engine] | None = None,
    ) -> None:
        self.changed_reference = changed_reference
        self.budget_s = budget_s
        self.rerun = rerun
        self.reference = reference
        self.yardstick = yardstick
        self.deadline = time.monotonic() + budget_s
        self.launches = 0
        self.cut_short = False
        self.failed_request = ""

    def has_time(self) -> bool:
        self.cut_short |= time.monotonic() > self.deadline
        return not self.cut_short

    def restart_clock(self) -> None:
        self.deadline = time.monotonic() + self.budget_s
        self.cut_short = False

    def judging(self, setup: Setup) -> "Lab | None":
        """The lab whose reference computes the same model as this setup."""
        change = setup.change
        if change is None or not change.alters_the_model:
            return self
        if self.changed_reference is None:
            return None
        yardstick = Thresholds(Evidence(), Floor(self.yardstick.bound_nats), Rules())
        return Lab(self.rerun, partial(self.changed_reference, change), yardstick, self.budget_s)

    def on(self, engine: Engine, work: Callable[[Client, Geometry], Awaitable[T]]) -> T | None:
        """The result of `work` on that engine, or None if it does not start."""

        async def session(endpoint: Endpoint, geometry: Geometry) -> T:
            async with Client(endpoint) as client:
                await client.counters()  # Starts the worker's counting.
                return await work(client, geometry)

        self.launches += 1
        try:
            with engine as (endpoint, geometry):
                return asyncio.run(session(endpoint, geometry))
        except NoEngine:
            return None

    def wrong_steps(self, result: ProbeBatchResult) -> dict[int, int]:
        self.failed_request = next((c.error for c in result.completions if c.error), self.failed_request)
        steps = enumerate(map(self.yardstick.first_wrong_step, answers_in(result)))
        return {request: step for request, step in steps if step is not None}

    async def play(self, client: Client, setup: Setup, geometry: Geometry, script: Script) -> Failure | None:
        results: list[ProbeBatchResult] = []
        for batch in script:
            results.append(await send_wave(client, batch))
            if wrong := self.wrong_steps(results[-1]):
                return Failure(setup, geometry, tuple(results), wrong)
        return None

    def trial(self, setup: Setup, script: Script) -> Failure | None:
        if not (script and self.has_time()):
            return None
        return self.on(self.rerun(setup), lambda client, geometry: self.play(client, setup, geometry, script))

    def first_failing(self, setup: Setup, scripts: Sequence[Script]) -> int | None:
        """The index of the first script that fails. They share one engine, its prefix cache emptied between them."""

        async def work(client: Client, geometry: Geometry) -> int | None:
            for index, script in enumerate(scripts):
                if await self.play(client, setup, geometry, script):
                    return index
                await client.reset_prefix_cache()
            return None

        return self.on(self.rerun(setup), work)

    def learn(self, probes: Iterable[Probe]) -> None:
        """Has the reference answer new prompts."""

        async def work(client: Client, _: Geometry) -> list[Answer]:
            return list(answers_in(await send_wave(client, ProbeBatch("reference", tuple(dict.fromkeys(probes))))))

        for answer in self.on(self.reference(), work) or ():
            self.yardstick.expected.setdefault(answer.prompt_hash, answer.completion)


def only(wave: ProbeBatch, request: int) -> ProbeBatch:
    return replace(wave, probes=(wave.probes[request],))
