"""Fills the pool, so that known probes go through every block. vLLM hands out the oldest first.

Salted copies of the marker prompt do the filling. Those that land on the last block are read back
line by line. When the fill comes round to what the planned probes left, the first batch is asked
again on top of that.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from harness.core.evidence import Geometry, Probe, ProbeBatch, ProbeBatchResult
from harness.evals.probe_plan import MARKER_BATCH, SINK_BATCH

MAX_FILLERS = 64  # In one batch.
FILLER_OUTPUT_TOKENS = 2
BATCHES_PER_CYCLE = 12
SPACER_BLOCKS = 2
# The names under which runs store these batches.
FILL_BATCH = "tour"
READ_BACK_BATCH = "audit"
RECYCLED = "recycled"


def _batch(name: str, probes: Iterable[Probe]) -> ProbeBatch:
    return ProbeBatch(name, tuple(probes), tour=True)


def _among_sinks(probes: Sequence[Probe], sinks: Probe, block_tokens: int) -> list[ProbeBatch]:
    """Sends each probe behind a few more sinks, so that the blocks around its own hold sinks."""
    token_characters = (sinks.prompt * 2).index(sinks.prompt, 1)  # That prompt repeats one token.
    spacer = replace(sinks, prompt=sinks.prompt[: token_characters * SPACER_BLOCKS * block_tokens])
    return [_batch(RECYCLED, (replace(spacer, salt=f"spacer-{number}"), probe)) for number, probe in enumerate(probes)]


def fill_pool(results: Sequence[ProbeBatchResult], geometry: Geometry, max_tokens: int) -> Iterator[ProbeBatch]:
    """Yields the fill's batches. The caller appends each one's result to the plan's `results`."""
    planned = {result.wave.name: result for result in results}
    if not (geometry.blocks and geometry.block_tokens and MARKER_BATCH in planned):
        return
    if "filled_blocks" not in results[-1].counters:
        return

    def counter(name: str) -> int:
        return results[-1].counters.get(name, 0)

    marker_probes = planned[MARKER_BATCH].wave.probes
    filler = replace(marker_probes[0], max_tokens=FILLER_OUTPUT_TOKENS)
    filler_tokens = planned[MARKER_BATCH].completions[0].prompt_tokens
    block_sizes = [group.block_tokens or geometry.block_tokens for group in geometry.groups]
    filler_blocks = sum(max(1, filler_tokens // block_tokens) for block_tokens in block_sizes)
    fillers_per_batch = min(MAX_FILLERS, max(1, geometry.blocks // (BATCHES_PER_CYCLE * filler_blocks)))
    before_sinks = results[-2] if results[-1].wave.name == SINK_BATCH else results[-1]
    filled_at_full_cycle = before_sinks.counters["filled_blocks"] + geometry.blocks - 1
    first_probes = [replace(probe, salt=RECYCLED) for probe in results[0].wave.probes]

    # Without a prefix cache vLLM reuses the same few blocks for ever, so there is no cycle to make.
    cycle_tokens = geometry.blocks // filler_blocks * filler_tokens
    can_cycle = geometry.prefix_caching and cycle_tokens <= max_tokens
    fillers_left = 2 * geometry.blocks // filler_blocks if can_cycle else 0

    on_recycled_blocks = [_batch(RECYCLED, first_probes)]
    if fillers_left and SINK_BATCH in planned:
        on_recycled_blocks = _among_sinks(first_probes, planned[SINK_BATCH].wave.probes[0], geometry.block_tokens)
        # Caches their prompts now. Prefilled later, they would overwrite the sinks around their answers' blocks.
        yield _batch(FILL_BATCH, (replace(probe, max_tokens=1) for probe in first_probes))

    came_round = False
    read_last_block = False
    for number in count():
        fillers_to_sinks = (filled_at_full_cycle - counter("filled_blocks")) // filler_blocks
        if not came_round and (fillers_to_sinks <= 0 or fillers_left <= 0):
            yield from on_recycled_blocks
            came_round = True
        if fillers_left <= 0 or (came_round and read_last_block):
            return
        copies = fillers_per_batch if came_round else min(fillers_per_batch, fillers_to_sinks)
        salts = [f"{number}-{copy}" for copy in range(copies)]
        last_block_fills = counter("last_block_fills")
        yield _batch(FILL_BATCH, (replace(filler, salt=salt) for salt in salts))
        fillers_left -= copies
        if counter("last_block_fills") > last_block_fills:
            yield _batch(READ_BACK_BATCH, (replace(probe, salt=salt) for salt in salts for probe in marker_probes))
            read_last_block = True
