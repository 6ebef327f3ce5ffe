"""Sends batches of probes, and confirms by the engine's own counters which conditions occurred."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain, count

from harness.client.http import Client
from harness.core.evidence import BEYOND_WINDOW, Completion, Condition, Geometry, ProbeBatch, ProbeBatchResult
from harness.evals.pool_fill import fill_pool

TOKENS_BEFORE_PREEMPTION = 3
MAX_OPEN_REQUESTS = 256  # Each takes a socket, and a process may usually open 1,024 files.

COUNTED = {
    "recycled pool": ("recycled_blocks", "blocks filled a second time"),
    "prompt ends on a block boundary": ("prefills_at_boundary", "prompts"),
    "decode crosses a block boundary": ("decodes_at_boundary", "steps"),
    "mixed batch": ("mixed_steps", "steps that prefilled and decoded"),
    "prompt beyond one chunk": ("later_chunks", "later chunks"),
    "preemption": ("preemptions", "preemptions"),
}
NO_COUNTER = "the server has no counter for it"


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


def _counted(name: str, count: int | None, unit: str) -> Condition:
    if count is None:
        return Condition(name, False, NO_COUNTER)
    return Condition(name, bool(count), f"{count} {unit}")


def _high_block_ids(highest: int | None, blocks: int | None) -> Condition:
    if highest is None or not blocks:
        return Condition("high block ids", False, NO_COUNTER)
    return Condition("high block ids", highest == blocks - 1, f"filled up to block {highest} of {blocks - 1}")


def confirm(start: dict[str, int], results: Sequence[ProbeBatchResult], geometry: Geometry) -> tuple[Condition, ...]:
    """Checks each of PROBED_CONDITIONS. `start` holds the counters from before the first batch."""
    readings = [start, *(result.counters for result in results)]

    def rise(counter: str, batch_prefix: str = "") -> int | None:
        if counter not in readings[-1]:
            return None
        total = 0
        for before, result in zip(readings, results, strict=False):
            if result.wave.name.startswith(batch_prefix):
                total += result.counters.get(counter, 0) - before.get(counter, 0)
        return total

    conditions = [_counted(name, rise(counter), unit) for name, (counter, unit) in COUNTED.items()]
    conditions += [
        _counted("prefixes that part inside a block", rise("cached_tokens", "prefixes"), "tokens from the cache"),
        _counted("repeated pass", rise("cached_tokens", "repeat"), "tokens from the cache"),
        _high_block_ids(readings[-1].get("highest_filled_block"), geometry.blocks),
    ]
    if geometry.lacks_window:
        conditions.append(Condition(BEYOND_WINDOW, False, "the model has no sliding window"))
    else:
        conditions.append(_counted(BEYOND_WINDOW, rise("decodes_beyond_window"), "steps"))
    return tuple(conditions)
