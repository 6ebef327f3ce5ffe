"""Provokes a failure of the real model with probes, and judges its answers by those of a healthy reference."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import cast

from harness.cases.case import Case, Recorded
from harness.cases.failure import Failure, Rounds, Symptom
from harness.cases.tracer_player import has_crashed
from harness.cases.trials import NoEngine, Outcome, plays_of
from harness.cases.verification import Engines
from harness.client.http import Client, Endpoint
from harness.core.evidence import Completion, Evidence, Geometry, Probe, ProbeBatch, ProbeBatchResult
from harness.core.serve_command import ServeCommand
from harness.core.settings import ProbeSettings
from harness.core.trace import Round, TracerRequest
from harness.diagnose.search.experiments import Change, Setup
from harness.diagnose.search.investigate import Provoked
from harness.diagnose.settings import Commands, changed, is_on_cpu, with_pool
from harness.evals.pool_fill import fill_pool
from harness.evals.probes import TOKENS_BEFORE_PREEMPTION, send_batch
from harness.tracer import conditions as c
from harness.util.files import digest
from harness.verdict.distance import distances
from harness.verdict.divergence import Thresholds
from harness.verdict.floor import Floor
from harness.verdict.records import Rules

GPU_POOL_FILL_TOKENS = 4_000_000  # A larger pool is not filled.
CONDITIONS_BY_COUNTER = {
    "later_chunks": c.LATER_CHUNK,
    "cached_tokens": c.AFTER_HIT,
    "recycled_blocks": c.RECYCLED,
    "last_block_fills": c.LAST_BLOCK,
}


async def _send(client: Client, drawn: Round) -> ProbeBatchResult:
    probes = []
    for request in drawn.requests:  # The client takes token ids for a prompt as well.
        probes.append(Probe(cast(str, request.prompt), request.max_tokens, request.salt))
    return await send_batch(client, ProbeBatch("case", tuple(probes), preempt=bool(drawn.preempt_after)))


@dataclass
class ProbePlayer:
    """Plays on one running server of the real model."""

    endpoint: Endpoint
    geometry: Geometry
    recorded: Recorded

    def can_judge(self, rounds: Rounds) -> bool:
        return not self.recorded.unanswered(rounds)

    def play(self, rounds: Rounds, symptom: Symptom | None, used: bool) -> Outcome:
        async def play() -> Outcome:
            async with Client(self.endpoint) as client:
                if used:
                    await client.reset_prefix_cache()
                await client.counters()  # The worker starts counting.
                for count, drawn in enumerate(rounds, 1):
                    outcome = await self.judge(client, rounds[:count], await _send(client, drawn))
                    if outcome.ends_the_play(symptom):
                        break
                return outcome

        return asyncio.run(play())

    def _first_wrong_step(self, request: TracerRequest, completion: Completion) -> int | None:
        expected = self.recorded.answers[request.prompt]
        for step, nats in enumerate(distances(expected, completion)):
            if nats > self.recorded.bound_nats or not completion.steps[step].top:  # Without a top, it sent NaN.
                return step
        return None

    async def judge(self, client: Client, rounds: Rounds, result: ProbeBatchResult) -> Outcome:
        """Judges the answers to the last of these rounds."""
        requests = rounds[-1].requests
        completions = result.completions
        counters = result.counters
        failed = [index for index, completion in enumerate(completions) if completion.error]
        crashed = bool(failed) and await has_crashed(self.endpoint)
        conditions = frozenset(name for counter, name in CONDITIONS_BY_COUNTER.items() if counters.get(counter))

        def failure(symptom: Symptom, victim: int, step: int) -> Failure:
            position = len(requests[victim].prompt) + step - 1
            found = Failure(symptom, rounds, victim, position, completions[victim].token_ids, self.geometry)
            highest = counters.get("highest_filled_block", 0)
            return replace(
                found, conditions=conditions, on_recycled_blocks=c.RECYCLED in conditions, highest_block=highest
            )

        failures = {}
        for victim, (request, completion) in enumerate(zip(requests, completions, strict=True)):
            step = self._first_wrong_step(request, completion)
            if step is not None:
                failures[Symptom.WRONG] = replace(
                    failure(Symptom.WRONG, victim, step),
                    prompt=await client.detokenize(list(request.prompt)),
                    expected=self.recorded.answers[request.prompt].steps[: step + 1],
                    actual=completion.steps[: step + 1],
                )
                break
        if crashed:
            victim = max(failed, key=lambda index: len(requests[index].prompt))
            crash = failure(Symptom.CRASH, victim, requests[victim].max_tokens - 1)  # It may have come at any step.
            failures[Symptom.CRASH] = replace(crash, in_flight=tuple(requests[index] for index in failed))
        errors = [completion.failure for completion in completions if completion.failure and not completion.nan]
        return Outcome(self.geometry, failures, next(iter(errors), None), conditions)


@dataclass(frozen=True)
class ProbeSubject:
    """Holds the real model's commands. The `reference` gave `answers` to the probes and questions."""

    commands: Commands
    reference: ServeCommand
    answers: Evidence
    floor: Floor
    probes: tuple[ProbeBatch, ...]
    questions: tuple[ProbeBatch, ...] = ()
    recordings: dict[Change | None, Recorded] = field(default_factory=dict)  # By the change of the model.

    @cached_property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.answers, self.floor, Rules())

    def command(self, setup: Setup) -> ServeCommand:
        return with_pool(changed(self.commands.blended(setup), setup.change), setup.pool)

    def case(self, setup: Setup, failure: Failure) -> Case:
        attempts = (failure.rounds,) * plays_of(failure.rounds)
        return Case(self.command(setup), attempts, self.recordings[None], failure.symptom)

    @contextmanager
    def start(self, engines: Engines, setup: Setup, rounds: Rounds = ()) -> Iterator[ProbePlayer]:
        """Has the reference answer any new prompts first, since the two engines may not fit side by side."""
        change = setup.change if setup.change and setup.change.alters_the_model else None
        recorded = self.recordings.setdefault(change, Recorded(self.thresholds.bound_nats))
        if requests := recorded.unanswered(rounds):
            with engines.start(changed(self.reference, change)) as (endpoint, _):
                asyncio.run(_record(endpoint, requests, recorded))
        with engines.start(self.command(setup)) as (endpoint, geometry):
            yield ProbePlayer(endpoint, geometry, recorded)

    def provoke(self, engines: Engines) -> Provoked | Outcome:
        """Sends the probes, which are sharper, and then the questions. Returns the last outcome if all pass."""
        engines.say(f"Reference: {self.reference.shell()}")
        engines.say("Reproducing the failure on a fresh engine")
        with self.start(engines, self.commands.whole_setup) as player:
            outcome = asyncio.run(self._send_batches(player))
        return Provoked(outcome.first_failure) if outcome.first_failure else outcome

    async def _send_batches(self, player: ProbePlayer) -> Outcome:
        fill_tokens = ProbeSettings.max_tour_tokens if is_on_cpu(self.commands.suspect) else GPU_POOL_FILL_TOKENS
        results: list[ProbeBatchResult] = []
        rounds: Rounds = ()
        token_ids: dict[str, tuple[int, ...]] = {}
        outcome = Outcome(player.geometry, {})
        async with Client(player.endpoint) as client:
            await client.counters()
            for batch in chain(self.probes, fill_pool(results, player.geometry, fill_tokens), self.questions):
                requests = []
                for probe in batch.probes:
                    if probe.prompt not in token_ids:
                        token_ids[probe.prompt] = tuple(await client.tokenize(probe.prompt))
                        expected = self.thresholds.expected.get(digest(probe.prompt), Completion())
                        player.recorded.answers[token_ids[probe.prompt]] = expected
                    request = TracerRequest(token_ids[probe.prompt], probe.max_tokens, salt=probe.salt, after_tokens=1)
                    requests.append(request)
                rounds += (Round(tuple(requests), TOKENS_BEFORE_PREEMPTION if batch.preempt else None),)
                results.append(replace(await _send(client, rounds[-1]), wave=batch))
                outcome = await player.judge(client, rounds, results[-1])
                if outcome.ends_the_play(None):
                    break
        return outcome


async def _record(endpoint: Endpoint, requests: list[TracerRequest], recorded: Recorded) -> None:
    async with Client(endpoint) as client:
        completions = (await _send(client, Round(tuple(requests)))).completions
    fillers = [prompt for prompt, answer in recorded.answers.items() if not answer.steps]
    for request, completion in zip(requests, completions, strict=True):
        if any(prompt[: len(request.prompt)] == request.prompt for prompt in fillers):
            completion = Completion()  # The noise bound was not measured on such prompts.
        if completion.failure:
            raise NoEngine(f"the reference failed a request: {completion.failure}")
        recorded.answers[request.prompt] = completion
