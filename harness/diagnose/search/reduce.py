"""Takes away settings, requests and tokens for as long as the failure stays."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from harness.core.evidence import Probe, ProbeBatch
from harness.diagnose.search.trials import Failure, Lab, Script, SmallPool, only

T = TypeVar("T")
LADDER_RUNGS = 10
LAPS_ON_SMALL_POOL = 6


def _minimise(
    failure: Failure, parts: Callable[[Failure], Sequence[T]], attempt: Callable[[Failure, list[T]], Failure | None]
) -> Failure:
    """Delta debugging: drops halves, then quarters, and so on, until no single part can go."""
    size = max(len(parts(failure)) // 2, 1)
    while size:
        start = 0
        while start < len(items := list(parts(failure))):
            if smaller := attempt(failure, items[:start] + items[start + size :]):
                failure = smaller
            else:
                start += size
        size = min(size // 2, len(items))
    return failure


def isolate(lab: Lab, failure: Failure) -> Failure:
    """Tries the likely shortcuts: the wrong request alone, then its wave without anything before it."""
    wave = failure.script[-1]
    alone = only(wave, failure.victim)
    for script in dict.fromkeys([(replace(alone, preempt=False),), (alone,), (wave,)]):
        if script == failure.script:
            break
        if smaller := lab.trial(failure.setup, script):
            return smaller
    return failure


def fewer_settings(lab: Lab, failure: Failure) -> Failure:
    hopeless: set[tuple[int, ...]] = set()

    def attempt(current: Failure, kept: list[int]) -> Failure | None:
        if tuple(kept) in hopeless:
            return None
        hopeless.add(tuple(kept))
        return lab.trial(replace(current.setup, kept=tuple(kept)), current.script)

    bare = attempt(failure, []) if failure.setup.kept else None
    return bare or _minimise(failure, lambda current: current.setup.kept, attempt)


def smaller_pool(lab: Lab, failure: Failure) -> Failure:
    """A failure that needs a long history may need only a pool that one request fills."""
    geometry, completion = failure.geometry, failure.completion
    if len(failure.script) < 2 or not geometry.block_tokens:
        return failure
    blocks = -(-(completion.prompt_tokens + failure.probe.max_tokens) // geometry.block_tokens)
    # vLLM holds back block 0, and wants one more for each window, which may straddle a boundary.
    spare = 1 + sum(bool(group.window_tokens) for group in geometry.groups)
    pool = SmallPool(blocks * geometry.block_tokens, blocks * len(geometry.groups) + spare)
    laps = tuple(ProbeBatch("lap", (replace(failure.probe, salt=f"lap{lap}"),)) for lap in range(LAPS_ON_SMALL_POOL))
    return lab.trial(replace(failure.setup, pool=pool), laps) or failure


def fewer_requests(lab: Lab, failure: Failure) -> Failure:
    def requests(current: Failure) -> list[tuple[int, int]]:
        return [(w, p) for w, wave in enumerate(current.script) for p in range(len(wave.probes))]

    def attempt(current: Failure, kept: list[tuple[int, int]]) -> Failure | None:
        waves = [
            replace(wave, probes=tuple(probe for p, probe in enumerate(wave.probes) if (w, p) in kept))
            for w, wave in enumerate(current.script)
        ]
        script = tuple(wave for wave in waves if wave.probes)
        # Whatever precedes the last wave was answered correctly, so something of that wave has to stay.
        return lab.trial(current.setup, script) if waves[-1].probes else None

    return _minimise(failure, requests, attempt)


def _edit(script: Script, change: Callable[[Probe], Probe]) -> Script:
    return tuple(replace(wave, probes=tuple(map(change, wave.probes))) for wave in script)


def _words(probe: Probe) -> list[str]:
    return re.findall(r"\s*\S+", probe.prompt)


def shorter_prompts(lab: Lab, failure: Failure) -> Failure:
    """Cuts every prompt to its first words. Each round tries a ladder of lengths between the known bounds."""

    def cut(words: int) -> Script:
        return _edit(failure.script, lambda probe: replace(probe, prompt="".join(_words(probe)[:words])))

    longest = max(len(_words(probe)) for wave in failure.script for probe in wave.probes)
    passes, fails = 0, longest
    while fails - passes > 1 and lab.has_time():
        space = np.linspace if passes else np.geomspace
        lengths = sorted({*space(passes + 1, fails - 1, LADDER_RUNGS).round().astype(int).tolist()})
        scripts = [cut(words) for words in lengths]
        lab.learn(probe for script in scripts for wave in script for probe in wave.probes)
        first = lab.first_failing(failure.setup, scripts)
        if first is None:
            passes = lengths[-1]
        else:
            passes, fails = lengths[first - 1] if first else passes, lengths[first]
    return (lab.trial(failure.setup, cut(fails)) if fails < longest else None) or failure


def shorter_outputs(lab: Lab, failure: Failure) -> Failure:
    tokens = failure.wrong[failure.victim] + 1
    # A preemption is triggered from outside, so its requests must still be running when it arrives.
    if any(wave.preempt for wave in failure.script):
        return failure
    script = _edit(failure.script, lambda probe: replace(probe, max_tokens=min(tokens, probe.max_tokens)))
    return (lab.trial(failure.setup, script) if script != failure.script else None) or failure


def reduce(lab: Lab, first: Failure) -> tuple[Failure, Failure]:
    """The failure with what it needs of the engine's history, and the smallest one found."""
    isolated = isolate(lab, first)
    failure = fewer_requests(lab, fewer_settings(lab, smaller_pool(lab, isolated)))
    if failure.setup.pool is None and failure.requests <= len(first.script[-1].probes) + 1:
        failure = shorter_prompts(lab, failure)
    return isolated, shorter_outputs(lab, failure)
