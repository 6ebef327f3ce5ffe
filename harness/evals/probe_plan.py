"""Writes probes: random words with a marked line that begins again at the end, for the model to copy.

Each batch sets up a condition under which addressing can go wrong. None is aimed at a particular
fault.
"""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from harness.core.evidence import Geometry, Probe, ProbeBatch
from harness.evals.words import Vocabulary

MARK = ["\n", "Code", ":"]  # One token each. Small models copy a marked line far more reliably than a bare list.
CUE_TOKENS = len(MARK) + 6
COMMON_BOUNDARY_TOKENS = 128  # A boundary of every power-of-two block up to this size.
MARKER_LINE_TOKENS = 16
# A line is copied in stretches between these places, so that one slip of the model leaves the rest of it checked.
MARKER_STOPS = (2 * len(MARK), 12, MARKER_LINE_TOKENS)
SINK_TOKENS = 512
ASSUMED_MAX_TOKENS = 2048
ASSUMED_CHUNK_TOKENS = 512
# The names under which runs store these batches.
MARKER_BATCH = "ledger"
SINK_BATCH = "residue"
REPEAT = "repeat"


def boundaries(block_sizes: Iterable[int]) -> list[int]:
    """Lists positions, from the common one up, such that each block size ends a block at one of them."""
    return sorted({COMMON_BOUNDARY_TOKENS} | {size * math.ceil(COMMON_BOUNDARY_TOKENS / size) for size in block_sizes})


@dataclass(frozen=True)
class _ProbeWriter:
    """Writes probes, and leaves out any that is too long for the model."""

    vocabulary: Vocabulary
    copy_tokens: int
    max_prompt_tokens: int

    def _marked_words(self, seed: str, tokens: int, copy_from: int) -> list[str]:
        """Draws a prompt that ends in a cue: the words that stand before position `copy_from`."""
        words = self.vocabulary.draw(random.Random(f"{seed} {tokens}"), tokens - CUE_TOKENS)
        cue_start = copy_from - CUE_TOKENS
        words[cue_start : cue_start + len(MARK)] = MARK
        line_end = copy_from + self.copy_tokens
        if line_end < len(words) - 1:
            words[line_end] = "\n"
        return words + words[cue_start:copy_from]

    def _probes(self, prompts: Iterable[list[str]], max_tokens: int) -> tuple[Probe, ...]:
        return tuple(Probe("".join(words), max_tokens) for words in prompts if len(words) <= self.max_prompt_tokens)

    def copying(self, seed: str, shapes: Sequence[tuple[int, int]]) -> tuple[Probe, ...]:
        """Writes a probe for each shape: a prompt's length, and the position from which it copies."""
        prompts = [self._marked_words(seed, tokens, copy_from) for tokens, copy_from in shapes]
        return self._probes(prompts, self.copy_tokens)

    def shared_prefixes(self, boundary: int) -> tuple[Probe, ...]:
        """Writes prompts that differ from the first in one word near the boundary, which has to be copied."""
        copy_from = boundary - 6  # A small model copies reliably only from a short prompt, and only a few words.
        changed_positions = (boundary - 1, boundary - 4, boundary)
        words = self._marked_words("prefixes", boundary + 24 + CUE_TOKENS, copy_from)
        spare_words = self.vocabulary.draw(random.Random("spares"), 8)[-len(changed_positions) :]
        prompts = [words]
        for position, spare in zip(changed_positions, spare_words, strict=True):
            prompts.append([*words[:position], spare, *words[position + 1 :]])
        # Copying on past those words would add only noise, which widens the bound for every probe.
        return self._probes(prompts, min(self.copy_tokens, boundary - copy_from + 2))

    def marker_lines(self, tokens: int) -> tuple[Probe, ...]:
        """Writes requests for each line of the marker prompt, which together read all of its blocks."""
        if tokens + MARKER_LINE_TOKENS > self.max_prompt_tokens:
            return ()
        words = self.vocabulary.draw(random.Random(MARKER_BATCH), tokens)
        line_starts = range(0, tokens - MARKER_LINE_TOKENS + 1, MARKER_LINE_TOKENS)
        for start in line_starts:
            mark_start = max(start, self.vocabulary.special_tokens)
            words[mark_start : mark_start + len(MARK)] = MARK
        return tuple(
            Probe("".join(words + words[start : start + given]), until - given)
            for start in line_starts
            for given, until in pairwise(MARKER_STOPS)
        )

    def sinks(self, tokens: int) -> tuple[Probe, ...]:
        """Repeats the first token. Each is an attention sink, so a stray read of its page swamps the rest."""
        return (Probe(self.vocabulary.first_token * min(tokens, self.max_prompt_tokens), 1, scored=False),)


def plan_probes(
    vocabulary: Vocabulary, geometry: Geometry, block_sizes: Iterable[int], copy_tokens: int, longest: int = 0
) -> tuple[ProbeBatch, ...]:
    """Plans the same prompts for the same arguments, in any run. One context is `longest` tokens long."""
    write = _ProbeWriter(vocabulary, copy_tokens, (geometry.max_model_tokens or ASSUMED_MAX_TOKENS) - copy_tokens)
    chunk = geometry.chunk_tokens or ASSUMED_CHUNK_TOKENS
    window = geometry.window_tokens
    edges = boundaries([*block_sizes, geometry.block_tokens or 1])
    last_edge = edges[-1]

    batches = []
    for edge in edges:
        around_edge = [(edge - 1, 12), (edge, 30), (edge + 1, 56), (edge - 9, edge - 40)]
        batches.append(ProbeBatch(f"boundaries-{edge}", write.copying("boundaries", around_edge)))
    # Shorter sequences take over the first ones' rows while their pages are still cached; then those come back.
    batches.append(ProbeBatch("shorter", write.copying("shorter", [(33, 12), (41, 12), (57, 20), (73, 40)])))
    batches.append(replace(batches[0], name=REPEAT))
    batches += [ProbeBatch(f"prefixes-{edge}", write.shared_prefixes(edge)) for edge in edges]
    # The short prompt leads, so that the long ones are prefilled beside its decoding.
    across_chunks = [(43, 12), (chunk + 45, min(120, chunk + 12)), (last_edge + 53, last_edge - 8)]
    batches.append(ProbeBatch("long", write.copying("long", across_chunks)))
    if longest > chunk:
        # It copies from the very start, so that both ends of its block table have to be right.
        batches.append(ProbeBatch("longest", write.copying("longest", [(longest - copy_tokens, 12)])))
    if window and window > 2 * CUE_TOKENS:
        # The word to copy stays `margin` tokens inside the window's far edge as both move on.
        beyond_window = [(window + extra, extra + margin) for extra, margin in ((21, 6), (42, 1), (9, 1))]
        batches.append(ProbeBatch("window", write.copying("window", beyond_window)))
    batches.append(ProbeBatch(MARKER_BATCH, write.marker_lines(last_edge)))
    batches.append(ProbeBatch("preemption", write.copying("preemption", [(42, 12), (47, 14), (70, 30)]), preempt=True))
    batches.append(ProbeBatch(SINK_BATCH, write.sinks(max(SINK_TOKENS, 2 * last_edge))))
    return tuple(batch for batch in batches if batch.probes)


def asks_something_new(batch: ProbeBatch) -> bool:
    return not batch.tour and batch.name not in (REPEAT, SINK_BATCH)


def calm_batches(plan: Iterable[ProbeBatch]) -> tuple[ProbeBatch, ...]:
    """Keeps each probe once and undisturbed, as a reference should answer it."""
    return tuple(replace(batch, preempt=False) for batch in plan if asks_something_new(batch))
