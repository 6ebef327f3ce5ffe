"""Takes away settings, requests and tokens for as long as the failure stays."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.core.evidence import Probe, ProbeBatch
from harness.diagnose.search.trials import Failure, Lab, Script, SmallPool, only
from harness.util.minimise import minimise

LADDER_RUNGS = 10
LAPS_ON_SMALL_POOL = 6


def isolate(lab: Lab, failure: Failure) -> Failure:
    """Tries the likely shortcuts: the wrong request alone, then its batch without anything before it."""
    batch = failure.script[-1]
    alone = only(batch, failure.victim)
    for script in dict.fromkeys([(replace(alone, preempt=False),), (alone,), (batch,)]):
        if script == failure.script:
            break
        if smaller := lab.trial(failure.setup, script):
            return smaller
    return failure


def fewer_settings(lab: Lab, failure: Failure) -> Failure:
    tried: set[tuple[int, ...]] = set()

    def attempt(current: Failure, kept: list[int]) -> Failure | None:
        if tuple(kept) in tried:
            return None
        tried.add(tuple(kept))
        return lab.trial(replace(current.setup, kept=tuple(kept)), current.script)

    without_any = attempt(failure, []) if failure.setup.kept else None
    return without_any or minimise(failure, lambda current: current.setup.kept, attempt)


def smaller_pool(lab: Lab, failure: Failure) -> Failure:
    """A failure that needs a long history may need only a pool that one request fills."""
    geometry = failure.geometry
    if len(failure.script) < 2 or not geometry.block_tokens:
        return failure
    blocks = math.ceil((failure.completion.prompt_tokens + failure.probe.max_tokens) / geometry.block_tokens)
    pool = SmallPool.for_one_request(geometry, blocks)
    copies = [replace(failure.probe, salt=f"lap{number}") for number in range(LAPS_ON_SMALL_POOL)]
    script = tuple(ProbeBatch("lap", (probe,)) for probe in copies)  # Each cycles that pool once.
    return lab.trial(replace(failure.setup, pool=pool), script) or failure


def fewer_requests(lab: Lab, failure: Failure) -> Failure:
    def requests(current: Failure) -> list[tuple[int, int]]:
        """Each as its batch's number and its place in that batch."""
        return [(number, place) for number, batch in enumerate(current.script) for place in range(len(batch.probes))]

    def attempt(current: Failure, kept: list[tuple[int, int]]) -> Failure | None:
        batches = []
        for number, batch in enumerate(current.script):
            probes = tuple(probe for place, probe in enumerate(batch.probes) if (number, place) in kept)
            batches.append(replace(batch, probes=probes))
        if not batches[-1].probes:  # Everything before the last batch was answered correctly.
            return None
        return lab.trial(current.setup, tuple(batch for batch in batches if batch.probes))

    return minimise(failure, requests, attempt)


def _edit(script: Script, change: Callable[[Probe], Probe]) -> Script:
    return tuple(replace(batch, probes=tuple(map(change, batch.probes))) for batch in script)


def words_of(probe: Probe) -> list[str]:
    return re.findall(r"\s*\S+", probe.prompt)


def shorter_prompts(lab: Lab, failure: Failure) -> Failure:
    """Cuts every prompt to its first words. Each round tries a ladder of lengths between the known bounds."""

    def shortened(words: int) -> Script:
        return _edit(failure.script, lambda probe: replace(probe, prompt="".join(words_of(probe)[:words])))

    full_length = max(len(words_of(probe)) for batch in failure.script for probe in batch.probes)
    longest_passing = 0
    shortest_failing = full_length
    while shortest_failing - longest_passing > 1 and lab.has_time():
        spacing = np.linspace if longest_passing else np.geomspace  # The first round favours very short prompts.
        rungs = spacing(longest_passing + 1, shortest_failing - 1, LADDER_RUNGS)
        lengths = sorted({round(rung) for rung in rungs.tolist()})
        scripts = [shortened(words) for words in lengths]
        lab.learn(probe for script in scripts for batch in script for probe in batch.probes)
        first_failing = lab.first_failing(failure.setup, scripts)
        longest_passing = max(lengths[:first_failing], default=longest_passing)
        if first_failing is not None:
            shortest_failing = lengths[first_failing]
    if shortest_failing == full_length:
        return failure
    return lab.trial(failure.setup, shortened(shortest_failing)) or failure


def shorter_outputs(lab: Lab, failure: Failure) -> Failure:
    # A preemption is triggered from outside, so its requests must still be running when it arrives.
    if any(batch.preempt for batch in failure.script):
        return failure
    tokens = failure.wrong[failure.victim] + 1
    script = _edit(failure.script, lambda probe: replace(probe, max_tokens=min(tokens, probe.max_tokens)))
    if script == failure.script:
        return failure
    return lab.trial(failure.setup, script) or failure


def reduce(lab: Lab, first: Failure, say: Callable[[str], None] = lambda _: None) -> tuple[Failure, Failure]:
    """The failure with what it needs of the engine's history, and the smallest one found."""
    say("Trying the wrong request alone")
    isolated = isolate(lab, first)
    say("Trying a smaller pool")
    failure = smaller_pool(lab, isolated)
    say("Trying fewer settings")
    failure = fewer_settings(lab, failure)
    say("Trying fewer requests")
    failure = fewer_requests(lab, failure)
    if failure.setup.pool is None and failure.requests <= len(first.script[-1].probes) + 1:
        say("Trying shorter prompts")
        failure = shorter_prompts(lab, failure)
    say("Trying shorter answers")
    return isolated, shorter_outputs(lab, failure)
