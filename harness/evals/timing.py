"""Measures TTFT and throughput under a fixed number of streams."""

import asyncio
import random
import time
from dataclasses import replace
from itertools import pairwise

from harness.client.http import Client
from harness.core.evidence import TimedBatch, TimedRequest
from harness.core.settings import TimingSettings
from harness.evals.contention import ContentionMeter
from harness.evals.words import Vocabulary
from harness.util.gc_pause import collector_paused

LOOP_TURNS_PER_REQUEST = 6  # About what it takes to connect and write one.


async def timed_request(client: Client, prompt: str, output_tokens: int, salt: str | None) -> TimedRequest:
    arrivals: list[float] = []
    # The clock starts at the write: until then a request waits for a connection, or for its turn in a burst.
    starts = [time.perf_counter()]
    completion = await client.complete(
        prompt,
        output_tokens,
        on_token=arrivals.append,
        on_sent=starts.append,
        retry=False,  # The pause before a retry would be missing from TTFT, and would lighten the load.
        ignore_eos=True,
        cache_salt=salt,
    )
    if completion.error or completion.output_tokens != output_tokens or not arrivals:
        error = completion.error or f"{completion.output_tokens} tokens came back, not {output_tokens}"
        return TimedRequest(0, 0, (), completion.prompt_tokens, completion.output_tokens, error)
    sent = starts[-1]
    return TimedRequest(
        ttft_ms=(arrivals[0] - sent) * 1000,
        latency_ms=(arrivals[-1] - sent) * 1000,
        itl_ms=tuple((later - earlier) * 1000 for earlier, later in pairwise(arrivals)),
        prompt_tokens=completion.prompt_tokens,
        output_tokens=completion.output_tokens,
    )


async def time_batch(
    client: Client, vocabulary: Vocabulary, settings: TimingSettings, concurrency: int, repeat: int
) -> TimedBatch:
    rng = random.Random(f"{concurrency} {repeat}")
    prompts = ["".join(vocabulary.draw(rng, settings.input_tokens)) for _ in range(concurrency * settings.rounds)]
    waiting = iter(enumerate(prompts))
    requests = []

    async def stream() -> None:
        for index, prompt in waiting:
            salt = f"{time.time_ns()}-{index}"
            requests.append(await timed_request(client, prompt, settings.output_tokens, salt))

    with collector_paused():  # One pass over a sweep's heap would hold up every stream at once.
        meter = ContentionMeter(client.endpoint.pids, client.endpoint.gpu_uuids)
        start = time.perf_counter()
        async with asyncio.TaskGroup() as streams:
            for _ in range(concurrency):
                streams.create_task(stream())
                # Or the first answers would wait unread until the last request is built.
                for _turn in range(LOOP_TURNS_PER_REQUEST):
                    await asyncio.sleep(0)
        window_s = time.perf_counter() - start
        return TimedBatch(concurrency, repeat, window_s, tuple(requests), meter.read())


def _voided(batch: TimedBatch, error: str) -> TimedBatch:
    return replace(batch, requests=tuple(replace(request, error=error) for request in batch.requests))


async def cached_tokens(client: Client) -> int:
    """Counts the hits in the prefix caches of all servers."""
    total = 0
    for server in client.servers:
        total += (await server.counters()).get("cached_tokens", 0)
    return total


async def cache_hit_error(client: Client, cached_before: int) -> str | None:
    """Says why the timings since that count are void, if they are."""
    served = await cached_tokens(client) - cached_before
    if served > 0:
        return f"the prefix cache served {served} tokens during the timings, which voids them"
    return None


async def time_server(client: Client, vocabulary: Vocabulary, settings: TimingSettings) -> tuple[TimedBatch, ...]:
    """Times the levels in turn within each repeat, so that a slow minute shows as noise."""
    cached_before = await cached_tokens(client)
    for server in client.servers:
        await server.call_workers("kvharness_stop_counting")
    warm_up = replace(settings, rounds=1, output_tokens=min(4, settings.output_tokens))
    await time_batch(client, vocabulary, warm_up, max(settings.concurrency), repeat=-1)
    batches = []
    for repeat in range(settings.repeats):
        for concurrency in settings.concurrency:
            batches.append(await time_batch(client, vocabulary, settings, concurrency, repeat))
            if any(request.error for request in batches[-1].requests):
                return tuple(batches)
    if error := await cache_hit_error(client, cached_before):
        return tuple(_voided(batch, error) for batch in batches)
    return tuple(batches)
