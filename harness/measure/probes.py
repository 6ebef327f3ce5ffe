"""Sends probes, and takes them round the whole pool."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count

from harness.evidence import Completion, Geometry, Wave, WaveResult
from harness.measure.client import Client

TOKENS_BEFORE_PREEMPTION = 3
MAX_TOUR_REQUESTS = 64


async def send_wave(client: Client, wave: Wave) -> WaveResult:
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
            logprobs=True,
            on_token=on_token,
            ignore_eos=True,
            cache_salt=wave.salt_of(index),
        )
        started[index].set()
        decoding[index].set()
        return completion

    sent = asyncio.gather(*map(send, range(len(wave.probes))))
    if wave.preempt:
        for event in decoding:
            await event.wait()
        await client.reset_prefix_cache(preempt=True)
    return WaveResult(wave, tuple(await sent), await client.counters())


async def _tour(
    client: Client, plan: Sequence[Wave], geometry: Geometry, last: WaveResult, max_tokens: int
) -> AsyncIterator[WaveResult]:
    """Repeats known probes, kept out of the prefix cache, until they have filled the last block and gone round."""
    if not (geometry.blocks and geometry.block_tokens and "highest_filled_block" in last.counters):
        return
    longest = max((probe for wave in plan for probe in wave.probes), key=lambda probe: len(probe.prompt))
    spent_tokens = 0
    for lap in count():
        unused_tokens = (geometry.blocks - 1 - last.counters["highest_filled_block"]) * geometry.block_tokens
        copies = min(MAX_TOUR_REQUESTS, -(-unused_tokens // len(longest.prompt.split())))
        out_of_reach = spent_tokens + unused_tokens > max_tokens
        final = out_of_reach or not unused_tokens
        before = last.counters["highest_filled_block"]
        probes = plan[0].probes if final else (longest,) * copies
        last = await send_wave(client, Wave("recycled" if final else "tour", probes, salt=f"lap{lap}"))
        yield last
        spent_tokens += sum(completion.prompt_tokens for completion in last.completions)
        if final or "highest_filled_block" not in last.counters:
            return
        if last.counters["highest_filled_block"] == before and not geometry.prefix_caching:
            spent_tokens = max_tokens  # Without a prefix cache, vLLM reuses the same blocks for ever.


async def run_probes(
    client: Client,
    plan: Sequence[Wave],
    geometry: Geometry,
    max_tour_tokens: int | None,
    should_stop: Callable[[WaveResult], bool],
) -> tuple[WaveResult, ...]:
    """The plan, then the tour unless `max_tour_tokens` is None. Ends at the first failed request."""
    results: list[WaveResult] = []

    def ends_with(result: WaveResult) -> bool:
        results.append(result)
        return any(completion.error for completion in result.completions) or should_stop(result)

    for wave in plan:
        if ends_with(await send_wave(client, wave)):
            return tuple(results)
    if results and max_tour_tokens is not None:
        async for result in _tour(client, plan, geometry, results[-1], max_tour_tokens):
            if ends_with(result):
                break
    return tuple(results)
