"""Measures TTFT and throughput under a fixed number of streams."""

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise, product

from harness.client.http import Client, Endpoint
from harness.core.evidence import TimedBatch, TimedRequest
from harness.core.settings import TimingSettings
from harness.evals.contention import ContentionMeter
from harness.evals.words import Vocabulary, vocabulary
from harness.util.gc_pause import collector_paused

LOOP_TURNS_PER_REQUEST = 6  # About what it takes to connect and write one.
WARM_UP_TOKENS = 2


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
    client: Client,
    words: Vocabulary,
    settings: TimingSettings,
    concurrency: int,
    repeat: int,
    idle_pids: tuple[int, ...] = (),
) -> TimedBatch:
    """Times one level once. `idle_pids` are the servers that wait for their turn, and so are no other work."""
    rng = random.Random(f"{concurrency} {repeat}")
    prompts = ["".join(words.draw(rng, settings.input_tokens)) for _ in range(concurrency * settings.rounds)]
    waiting = iter(enumerate(prompts))
    requests = []

    async def stream() -> None:
        for index, prompt in waiting:
            salt = f"{time.time_ns()}-{index}"
            requests.append(await timed_request(client, prompt, settings.output_tokens, salt))

    with collector_paused():  # One pass over a sweep's heap would hold up every stream at once.
        meter = ContentionMeter(client.endpoint.pids + idle_pids, client.endpoint.gpu_uuids)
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


async def _cached_tokens(client: Client) -> int:
    """Counts the hits in the prefix caches of all servers."""
    total = 0
    for server in client.servers:
        total += (await server.counters()).get("cached_tokens", 0)
    return total


async def _warm_up(client: Client, words: Vocabulary, settings: TimingSettings) -> None:
    """Runs every level, or an engine that was timed before would have met more shapes than a new one."""
    for server in client.servers:
        await server.call_workers("kvharness_stop_counting")
    short = replace(settings, rounds=1, output_tokens=min(WARM_UP_TOKENS, settings.output_tokens))
    for concurrency in settings.concurrency:
        await time_batch(client, words, short, concurrency, repeat=-1)


async def _timed_in_turns(
    clients: Sequence[Client], words: Vocabulary, settings: TimingSettings, start: int
) -> dict[Client, list[TimedBatch]]:
    """Gives each batch to every engine, and reverses their order with each repeat, so that drift cancels."""
    batches: dict[Client, list[TimedBatch]] = {client: [] for client in clients}
    pids = tuple(pid for client in clients for pid in client.endpoint.pids)
    working = list(clients)
    for repeat, concurrency in product(range(settings.repeats), settings.concurrency):
        for client in working[:: (-1) ** (start + repeat)]:
            batch = await time_batch(client, words, settings, concurrency, repeat, pids)
            batches[client].append(replace(batch, start=start))
            if batch.error and client is clients[0]:
                return batches
            if batch.error:
                working.remove(client)
    return batches


async def take_turns(endpoints: Sequence[Endpoint], settings: TimingSettings, start: int = 0) -> list[list[TimedBatch]]:
    """Returns each engine's batches. One that fails a request drops out, and if it is the first, all stop."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(Client(endpoint)) for endpoint in endpoints]
        words = await vocabulary(clients[0])
        cached_before = {}
        for client in clients:
            cached_before[client] = await _cached_tokens(client)
            await _warm_up(client, words, settings)
        batches = await _timed_in_turns(clients, words, settings, start)
        for client in clients:
            served = await _cached_tokens(client) - cached_before[client]
            if served > 0:
                error = f"the prefix cache served {served} tokens during the timings, which voids them"
                batches[client] = [_voided(batch, error) for batch in batches[client]]
        return list(batches.values())
