"""Probes: random words with one marked line that begins again at the end, for the model to copy out of its cache.

Each wave sets up a condition under which addressing can go wrong. None is aimed at a particular fault.
"""

import random
from collections.abc import Iterable
from dataclasses import replace

from harness.evidence import Geometry, Probe, Wave
from harness.measure.words import Vocabulary

MARK = ["\n", "Code", ":"]  # One token each. Small models copy a marked line far more reliably than a bare list.
CUE_TOKENS = len(MARK) + 6
COMMON_BOUNDARY_TOKENS = 128  # A boundary of every power-of-two block up to this size.
ASSUMED_MAX_TOKENS, ASSUMED_CHUNK_TOKENS = 2048, 512


def boundaries(block_sizes: Iterable[int]) -> list[int]:
    """Positions, none below the common one, such that each of these block sizes ends a block at one of them."""
    return sorted({COMMON_BOUNDARY_TOKENS} | {size * -(-COMMON_BOUNDARY_TOKENS // size) for size in block_sizes})


def plan_waves(
    vocabulary: Vocabulary, geometry: Geometry, block_sizes: Iterable[int], copy_tokens: int
) -> tuple[Wave, ...]:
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

    def parting(edge: int) -> tuple[Probe, ...]:
        """Prompts that differ from the first in one word of a block, which their answer has to copy."""
        words = marked("prefixes", edge + 4 + CUE_TOKENS, edge - 18)
        spares = vocabulary.draw(random.Random("spares"), 8)[-3:]
        places = zip((edge - 1, edge - 11, edge - 16), spares, strict=True)
        return probes(words, *([*words[:place], spare, *words[place + 1 :]] for place, spare in places))

    waves = []
    edges = boundaries([*block_sizes, geometry.block_tokens or 1])
    for edge in edges:
        around = [(edge - 1, 12), (edge, 30), (edge + 1, 56), (edge - 9, edge - 40)]
        waves.append(Wave(f"boundaries-{edge}", copying("boundaries", *around)))
        waves.append(Wave(f"prefixes-{edge}", parting(edge)))
    # The short prompt leads, so that the long ones are prefilled beside its decoding.
    across = [(43, 12), (chunk + 45, min(120, chunk + 12)), (edges[-1] + 53, edges[-1] - 8)]
    waves.append(Wave("long", copying("long", *across)))
    if window:
        beyond = [(window + extra, extra + 6) for extra in (21, 42, 70) if window > 2 * CUE_TOKENS]
        waves.append(Wave("window", copying("window", *beyond)))
    waves.append(replace(waves[0], name="repeat"))
    waves.append(Wave("preemption", copying("preemption", (42, 12), (47, 14), (70, 30)), preempt=True))
    return tuple(wave for wave in waves if wave.probes)


def calm_waves(plan: Iterable[Wave]) -> tuple[Wave, ...]:
    """Each probe once and undisturbed, as a reference should answer it."""
    return tuple(replace(wave, preempt=False) for wave in plan if wave.name != "repeat")
