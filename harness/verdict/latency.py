"""Figures from timed requests, defined as `vllm bench serve` defines them."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from harness.core.evidence import TimedBatch, TimedRequest

PERCENTILES = (50, 90, 99)
SERIES_MS: dict[str, Callable[[TimedRequest], Sequence[float]]] = {
    "ttft": lambda r: (r.ttft_ms,),
    "tpot": lambda r: ((r.latency_ms - r.ttft_ms) / (r.output_tokens - 1),) if r.output_tokens > 1 else (),
    "itl": lambda r: r.itl_ms,
    "latency": lambda r: (r.latency_ms,),
}


def by_concurrency(batches: Sequence[TimedBatch]) -> dict[int, list[TimedBatch]]:
    levels = sorted({batch.concurrency for batch in batches})
    return {level: [batch for batch in batches if batch.concurrency == level] for level in levels}


def figures(batches: Sequence[TimedBatch], series: Sequence[str] = tuple(SERIES_MS)) -> dict[str, float]:
    """`output_tokens_per_s`, and `{ttft,tpot,itl,latency}_p{50,90,99}_ms`. Failed requests count for nothing."""
    done = [request for batch in batches for request in batch.requests if not request.error]
    if not done:
        return {}
    window_s = sum(batch.window_s for batch in batches)
    summary = {"output_tokens_per_s": sum(r.output_tokens for r in done) / window_s}
    for name in series:
        values = np.fromiter(chain.from_iterable(map(SERIES_MS[name], done)), float)
        if values.size:
            for percentile, value in zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True):
                summary[f"{name}_p{percentile}_ms"] = value
    return summary
