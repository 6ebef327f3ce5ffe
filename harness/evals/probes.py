"""Sends batches of probes."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain, count

from harness.client.http import Client
from harness.core.evidence import Completion, Geometry, ProbeBatch, ProbeBatchResult
from harness.evals.pool_fill import fill_pool

TOKENS_BEFORE_PREEMPTION = 3
MAX_OPEN_REQUESTS = 256  # Each takes a socket, and a process may usually open 1,024 files.


async def send_batch(client: Client, batch: ProbeBatch) -> ProbeBatchResult:
    """Sends the first request, and the others once it has produced a token."""
    started = [asyncio.Event() for _ in batch.probes]
    decoding = [asyncio.Event() for _ in batch.probes]
    connections = asyncio.Semaphore(MAX_OPEN_REQUESTS)

    async def send(index: int) -> Completion:
        tokens = count(1)

        def on_token(_: float) -> None:
            started[index].set()
            if next(tokens) >= TOKENS_BEFORE_PREEMPTION:
                decoding[index].set()

        if index:
            await started[0].wait()
        probe = batch.probes[index]
        async with connections:
            completion = await client.complete(
                probe.prompt,
                probe.max_tokens,
                logprobs=probe.scored,
                on_token=on_token,
                ignore_eos=True,
                cache_salt=probe.salt,
            )
        started[index].set()  # A request that failed must not keep the others waiting.
        decoding[index].set()
        return completion

    sent = asyncio.gather(*map(send, range(len(batch.probes))))
    if batch.preempt:
        for event in decoding:
            await event.wait()
        await client.reset_prefix_cache(preempt=True)
    return ProbeBatchResult(batch, tuple(await sent), await client.counters())


async def run_probes(
    client: Client,
    plan: Sequence[ProbeBatch],
    geometry: Geometry,
    max_fill_tokens: int | None,
    should_stop: Callable[[ProbeBatchResult], bool],
) -> tuple[ProbeBatchResult, ...]:
    """Sends the plan, then fills the pool unless `max_fill_tokens` is None. A failed request ends it."""
    results: list[ProbeBatchResult] = []
    cycle = fill_pool(results, geometry, max_fill_tokens) if plan and max_fill_tokens is not None else ()
    for batch in chain(plan, cycle):
        result = await send_batch(client, batch)
        results.append(result)
        if any(completion.error for completion in result.completions) or should_stop(result):
            break
    return tuple(results)
