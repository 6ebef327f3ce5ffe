"""Probes: lists of random words that begin to repeat, so that the model must copy them out of its cache.

Each wave sets up a condition under which addressing can go wrong. None is aimed at a particular fault.
"""

import random
from collections.abc import Iterable
from dataclasses import replace

from harness.evidence import Geometry, Probe, Wave
from harness.measure.words import Vocabulary

CUE_TOKENS = 6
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

    def draw(label: str, tokens: int) -> list[str]:
        return vocabulary.draw(random.Random(f"{label} {tokens}"), tokens)

    def copy_from(words: list[str], source: int) -> Probe:
        return Probe("".join(words + words[source - CUE_TOKENS : source]), copy_tokens)

    def copying(label: str, *shapes: tuple[int, int]) -> tuple[Probe, ...]:
        """Each shape is a prompt's length and the position where the copy starts."""
        fitting = [(tokens, source) for tokens, source in shapes if tokens <= room]
        return tuple(copy_from(draw(label, tokens - CUE_TOKENS), source) for tokens, source in fitting)

    def parting(edge: int) -> tuple[Probe, ...]:
        """Prompts that differ from the first in one word, which their answer has to copy."""
        words, spares = draw("prefixes", edge + 8), draw("spares", 8)[-3:]
        variants = [
            copy_from([*words[:place], spare, *words[place + 1 :]], place)
            for place, spare in zip((edge - 1, edge - 11, edge - 16), spares, strict=True)
        ]
        return (copy_from(words, edge - 16), *variants) if edge + 8 + CUE_TOKENS <= room else ()

    waves = []
    edges = boundaries(block_sizes)
    for edge in edges:
        around = [(edge - 1, 8), (edge, 24), (edge + 1, 56), (edge - 9, edge - 40)]
        waves.append(Wave(f"boundaries-{edge}", copying("boundaries", *around)))
        waves.append(Wave(f"prefixes-{edge}", parting(edge)))
    # The short prompt leads, so that the long ones are prefilled beside its decoding.
    across = [(37, 8), (chunk + 45, 120), (edges[-1] + 53, edges[-1] - 8)]
    waves.append(Wave("long", copying("long", *across)))
    if window:
        beyond = [(window + extra, extra + 3) for extra in (21, 42, 70)]
        waves.append(Wave("window", copying("window", *beyond)))
    waves.append(replace(waves[0], name="repeat"))
    waves.append(Wave("preemption", copying("preemption", (40, 8), (45, 12), (70, 30)), preempt=True))
    return tuple(wave for wave in waves if wave.probes)
