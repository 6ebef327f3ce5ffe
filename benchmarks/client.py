"""What the timing client adds to a server's own delays, and whether it keeps up.

The target is under 1 ms on median TTFT, and 20,000 tokens/s at 256 streams. Client and server need a core each.
"""

import asyncio
import json
import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks.common import print_table
from benchmarks.delay_server import MODEL, delay_server
from harness.client.http import Client, Endpoint
from harness.core.settings import TimingSettings
from harness.evals.timing import time_batch
from harness.evals.words import vocabulary
from harness.verdict.latency import figures

FIRST_TOKEN_S = 0.050
GAP_S = 0.0114
TARGET_ADDED_MS = 1.0
TARGET_STREAMS = 256
TARGET_TOKENS_PER_S = 20_000
LOADS = {1: TimingSettings(output_tokens=8, rounds=30), TARGET_STREAMS: TimingSettings(rounds=2)}
REPEATS = 3
COLUMNS = (
    "streams",
    "server's TTFT, ms",
    "added to the median, ms",
    "added per request, p99, ms",
    "ITL error, median / p99, ms",
    "tokens/s",
    "client CPU per token, µs",
    "target",
)


async def _measure(url: str, streams: int) -> tuple[list[object], bool]:
    settings = LOADS[streams]
    async with Client(Endpoint(url, MODEL)) as client:
        words = await vocabulary(client)
        await time_batch(client, words, replace(settings, rounds=1, output_tokens=4), streams, repeat=-1)
        cpu_s = time.process_time()
        batches = [await time_batch(client, words, settings, streams, repeat) for repeat in range(REPEATS)]
        cpu_s = time.process_time() - cpu_s
        notes = json.loads(await client.fetch("/notes") or "")
    requests = [request for batch in batches for request in batch.requests]
    if errors := [request.error for request in requests if request.error]:
        raise SystemExit(f"{len(errors)} requests failed, the first with: {errors[0]}")
    true_ms = 1000 * np.diff([notes[request.prompt_tokens] for request in requests])
    seen_ms = np.array([(request.ttft_ms, *request.itl_ms) for request in requests])
    error_ms = seen_ms - true_ms
    measured = figures(batches)
    true_ttft_ms = np.median(true_ms[:, 0])
    added_ms = measured["ttft_p50_ms"] - true_ttft_ms
    tokens_per_s = measured["output_tokens_per_s"]
    itl_median_ms, itl_p99_ms = np.percentile(abs(error_ms[:, 1:]), (50, 99))
    met = added_ms < TARGET_ADDED_MS and (streams < TARGET_STREAMS or tokens_per_s >= TARGET_TOKENS_PER_S)
    row = [
        streams,
        f"{true_ttft_ms:.2f}",
        f"{added_ms:.2f}",
        f"{np.percentile(error_ms[:, 0], 99):.2f}",
        f"{itl_median_ms:.2f} / {itl_p99_ms:.2f}",
        f"{tokens_per_s:,.0f}",
        f"{1e6 * cpu_s / seen_ms.size:.0f}",
        "met" if met else "missed",
    ]
    return row, met


def main() -> int:
    with delay_server(FIRST_TOKEN_S, GAP_S) as url:
        results = [asyncio.run(_measure(url, streams)) for streams in LOADS]
    print_table(COLUMNS, [row for row, _ in results])
    return int(not all(met for _, met in results))


if __name__ == "__main__":
    sys.exit(main())
