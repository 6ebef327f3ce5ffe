"""Probes: random words with one marked line that begins again at the end, for the model to copy out of its cache.

Each wave sets up a condition under which addressing can go wrong. None is aimed at a particular fault.
"""

import random
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from harness.core.evidence import Geometry, Probe, ProbeBatch
from harness.measure.words import Vocabulary

MARK = ["\n", "Code", ":"]  # One token each. Small models copy a marked line far more reliably than a bare list.
CUE_TOKENS = len(MARK) + 6
COMMON_BOUNDARY_TOKENS = 128  # A boundary of every power-of-two block up to this size.
LEDGER_LINE_TOKENS, RESIDUE_TOKENS = 16, 512
# A line is copied in stretches between these places, so that one slip of the model leaves the rest of it checked.
LEDGER_STOPS = (2 * len(MARK), 12, LEDGER_LINE_TOKENS)
LEDGER, RESIDUE, REPEAT = "ledger", "residue", "repeat"
ASSUMED_MAX_TOKENS, ASSUMED_CHUNK_TOKENS = 2048, 512


def boundaries(block_sizes: Iterable[int]) -> list[int]:
    """Positions, none below the common one, such that each of these block sizes ends a block at one of them."""
    return sorted({COMMON_BOUNDARY_TOKENS} | {size * -(-COMMON_BOUNDARY_TOKENS // size) for size in block_sizes})


def plan_waves(
    vocabulary: Vocabulary, geometry: Geometry, block_sizes: Iterable[int], copy_tokens: int
) -> tuple[ProbeBatch, ...]:
    """The same arguments give the same prompts, in any run."""
    room = (geometry.max_model_tokens or ASSUMED_MAX_TOKENS) - copy_tokens
    chunk, window = geometry.chunk_tokens or ASSUMED_CHUNK_TOKENS, geometry.window_tokens

    def marked(label: str, tokens: int, source: int) -> list[str]:
        """A prompt of `tokens` tokens, whose answer is to be copied from position `source` on."""
        words = vocabulary.draw(random.Random(f"{label} {tokens}"), tokens - CUE_TOKENS)
        cue = slice(source - CUE_TOKENS, source)
        words[cue.start : cue.start + len(MARK)] = MARK
        if source + copy_tokens < len(words) - 1:
            words[source + copy_tokens] = MARK[0]
        return words + words[cue]

    def probes(*prompts: list[str]) -> tuple[Probe, ...]:
        return tuple(Probe("".join(words), copy_tokens) for words in prompts if len(words) <= room)

    def copying(label: str, *shapes: tuple[int, int]) -> tuple[Probe, ...]:
        return probes(*(marked(label, tokens, source) for tokens, source in shapes))

    def parting(tokens: int, source: int, *places: int) -> tuple[Probe, ...]:
        """Prompts that each differ from the first in one word, which their answer has to copy."""
        words = marked("prefixes", tokens + CUE_TOKENS, source)
        spares = vocabulary.draw(random.Random("spares"), 8)[-len(places) :]
        swaps = zip(places, spares, strict=True)
        parted = probes(words, *([*words[:place], spare, *words[place + 1 :]] for place, spare in swaps))
        # Copying on past those words would add only noise, which widens the bound for every probe.
        return tuple(replace(probe, max_tokens=min(copy_tokens, max(places) - source + 2)) for probe in parted)

    def ledger(tokens: int) -> tuple[Probe, ...]:
        """One text that is all marked lines, and requests for each: together they depend on every block of it."""
        words = vocabulary.draw(random.Random(LEDGER), tokens)
        starts = range(0, tokens - LEDGER_LINE_TOKENS + 1, LEDGER_LINE_TOKENS)
        for start in starts:
            first = max(start, vocabulary.special_tokens)
            words[first : first + len(MARK)] = MARK
        return tuple(
            Probe("".join(words + words[start : start + given]), until - given)
            for start in starts
            for given, until in pairwise(LEDGER_STOPS)
            if tokens + LEDGER_LINE_TOKENS <= room
        )

    def residue(tokens: int) -> tuple[Probe, ...]:
        """A run of the first token. Each becomes an attention sink, so a stray read of its pages swamps the rest."""
        return (Probe(vocabulary.first_token * min(tokens, room), 1, scored=False),)

    edges = boundaries([*block_sizes, geometry.block_tokens or 1])
    waves = [
        ProbeBatch(f"boundaries-{e}", copying("boundaries", (e - 1, 12), (e, 30), (e + 1, 56), (e - 9, e - 40)))
        for e in edges
    ]
    # Shorter sequences take over the first ones' rows while their pages are still cached; then those come back.
    waves.append(ProbeBatch("shorter", copying("shorter", (33, 12), (41, 12), (57, 20), (73, 40))))
    waves.append(replace(waves[0], name=REPEAT))
    # A small model copies reliably only from a short prompt, and only the first few words.
    waves += [ProbeBatch(f"prefixes-{e}", parting(e + 24, e - 6, e - 1, e - 4, e)) for e in edges]
    # The short prompt leads, so that the long ones are prefilled beside its decoding.
    across = [(43, 12), (chunk + 45, min(120, chunk + 12)), (edges[-1] + 53, edges[-1] - 8)]
    waves.append(ProbeBatch("long", copying("long", *across)))
    if window and window > 2 * CUE_TOKENS:
        # The word to copy stays `margin` tokens inside the window's far edge as both move on.
        beyond = [(window + extra, extra + margin) for extra, margin in ((21, 6), (42, 1), (9, 1))]
        waves.append(ProbeBatch("window", copying("window", *beyond)))
    waves.append(ProbeBatch(LEDGER, ledger(edges[-1])))
    waves.append(ProbeBatch("preemption", copying("preemption", (42, 12), (47, 14), (70, 30)), preempt=True))
    waves.append(ProbeBatch(RESIDUE, residue(max(RESIDUE_TOKENS, 2 * edges[-1]))))
    return tuple(wave for wave in waves if wave.probes)


def asks_something_new(wave: ProbeBatch) -> bool:
    return not wave.tour and wave.name not in (REPEAT, RESIDUE)


def calm_waves(plan: Iterable[ProbeBatch]) -> tuple[ProbeBatch, ...]:
    """Each probe once and undisturbed, as a reference should answer it."""
    return tuple(replace(wave, preempt=False) for wave in plan if asks_something_new(wave))
