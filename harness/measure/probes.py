"""Sends probes, and takes them round the whole pool."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from itertools import count

from harness.core.evidence import Completion, Geometry, Probe, ProbeBatch, ProbeBatchResult
from harness.measure.client import Client
from harness.measure.probe_plan import LEDGER, RESIDUE

TOKENS_BEFORE_PREEMPTION = 3
MAX_FILLERS, FILLER_OUTPUT_TOKENS, WAVES_PER_LAP = 64, 2, 12
RECYCLED, SPACER_BLOCKS = "recycled", 2


async def send_wave(client: Client, wave: ProbeBatch) -> ProbeBatchResult:
    started = [asyncio.Event() for _ in wave.probes]
    decoding = [asyncio.Event() for _ in wave.probes]

    async def send(index: int) -> Completion:
        tokens = count(1)

        def on_token(_: float) -> None:
            started[index].set()
            if next(tokens) >= TOKENS_BEFORE_PREEMPTION:
                decoding[index].set()

        if index:
            await started[0].wait()
        probe = wave.probes[index]
        completion = await client.complete(
            probe.prompt,
            probe.max_tokens,
            logprobs=probe.scored,
            on_token=on_token,
            ignore_eos=True,
            cache_salt=probe.salt,
        )
        started[index].set()
        decoding[index].set()
        return completion

    sent = asyncio.gather(*map(send, range(len(wave.probes))))
    if wave.preempt:
        for event in decoding:
            await event.wait()
        await client.reset_prefix_cache(preempt=True)
    return ProbeBatchResult(wave, tuple(await sent), await client.counters())


def _salted(probes: Sequence[Probe], salt: str) -> tuple[Probe, ...]:
    return tuple(replace(probe, salt=salt) for probe in probes)


def _among_sinks(probes: Sequence[Probe], residue: Probe, block_tokens: int) -> list[ProbeBatch]:
    """Each probe alone, behind a little more residue: the blocks handed out before and after its own hold sinks."""
    token_characters = (residue.prompt * 2).index(residue.prompt, 1)  # The residue repeats one token.
    spacer = replace(residue, prompt=residue.prompt[: token_characters * SPACER_BLOCKS * block_tokens])
    return [
        ProbeBatch(RECYCLED, (replace(spacer, salt=f"spacer-{n}"), probe), tour=True) for n, probe in enumerate(probes)
    ]


async def _tour(
    client: Client, planned: Sequence[ProbeBatchResult], geometry: Geometry, max_tokens: int
) -> AsyncIterator[ProbeBatchResult]:
    """Takes known probes once round the pool, which vLLM hands out oldest first.

    Copies of the ledger fill it. Those that land on the last block are audited line by line. When the lap
    comes back to the residue, the first wave runs again on top of it. Its prompts were cached as the lap began, so
    that they do not overwrite the residue around the blocks that their answers fill.
    """
    waves = {result.wave.name: result.wave for result in planned}
    counters = planned[-1].counters
    if not (geometry.blocks and geometry.block_tokens and "filled_blocks" in counters and LEDGER in waves):
        return

    ledger = waves[LEDGER].probes
    filler = replace(ledger[0], max_tokens=FILLER_OUTPUT_TOKENS)
    filler_tokens = next(r for r in planned if r.wave.name == LEDGER).completions[0].prompt_tokens
    filler_blocks = max(1, filler_tokens // geometry.block_tokens) * len(geometry.groups)
    per_wave = min(MAX_FILLERS, max(1, geometry.blocks // (WAVES_PER_LAP * filler_blocks)))
    lap_start = planned[-2 if planned[-1].wave.name == RESIDUE else -1].counters["filled_blocks"]
    # Without a prefix cache vLLM reuses the same few blocks for ever, so there is no lap to make.
    lap_tokens = geometry.blocks // filler_blocks * filler_tokens
    left = 2 * geometry.blocks // filler_blocks if geometry.prefix_caching and lap_tokens <= max_tokens else 0
    first = _salted(planned[0].wave.probes, RECYCLED)
    on_residue = [ProbeBatch(RECYCLED, first, tour=True)]
    if left and RESIDUE in waves:
        on_residue = _among_sinks(first, waves[RESIDUE].probes[0], geometry.block_tokens)
        result = await send_wave(client, ProbeBatch("tour", tuple(replace(p, max_tokens=1) for p in first), tour=True))
        counters = result.counters
        yield result
    audited = recycled = False
    for number in count():
        to_residue = (geometry.blocks - 1 - counters.get("filled_blocks", 0) + lap_start) // filler_blocks
        if not recycled and min(to_residue, left) <= 0:
            for wave in on_residue:
                result = await send_wave(client, wave)
                counters, recycled = result.counters, True
                yield result
        if left <= 0 or (audited and recycled):
            return
        salts = [f"{number}-{copy}" for copy in range(per_wave if recycled else min(per_wave, to_residue))]
        result = await send_wave(
            client, ProbeBatch("tour", tuple(replace(filler, salt=salt) for salt in salts), tour=True)
        )
        yield result
        if result.counters.get("last_block_fills", 0) > counters.get("last_block_fills", 0):
            lines = tuple(probe for salt in salts for probe in _salted(ledger, salt))
            result, audited = await send_wave(client, ProbeBatch("audit", lines, tour=True)), True
            yield result
        counters, left = result.counters, left - len(salts)


async def run_probes(
    client: Client,
    plan: Sequence[ProbeBatch],
    geometry: Geometry,
    max_tour_tokens: int | None,
    should_stop: Callable[[ProbeBatchResult], bool],
) -> tuple[ProbeBatchResult, ...]:
    """The plan, then the tour unless `max_tour_tokens` is None. Ends at the first failed request."""
    results: list[ProbeBatchResult] = []

    def ends_with(result: ProbeBatchResult) -> bool:
        results.append(result)
        return any(completion.error for completion in result.completions) or should_stop(result)

    for wave in plan:
        if ends_with(await send_wave(client, wave)):
            return tuple(results)
    if results and max_tour_tokens is not None:
        async for result in _tour(client, tuple(results), geometry, max_tour_tokens):
            if ends_with(result):
                break
    return tuple(results)
