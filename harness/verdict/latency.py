"""Figures from timed requests, defined as `vllm bench serve` defines them."""

from collections.abc import Sequence

import numpy as np

from harness.evidence import TimedBatch

PERCENTILES = (50, 90, 99)


def by_concurrency(batches: Sequence[TimedBatch]) -> dict[int, list[TimedBatch]]:
    levels = sorted({batch.concurrency for batch in batches})
    return {level: [batch for batch in batches if batch.concurrency == level] for level in levels}


def figures(batches: Sequence[TimedBatch]) -> dict[str, float]:
    """`output_tokens_per_s`, and `{ttft,tpot,itl,latency}_p{50,90,99}_ms`. Failed requests count for nothing."""
    done = [request for batch in batches for request in batch.requests if not request.error]
    if not done:
        return {}
    series = {
        "ttft": [r.ttft_ms for r in done],
        "tpot": [(r.latency_ms - r.ttft_ms) / (r.output_tokens - 1) for r in done if r.output_tokens > 1],
        "itl": [gap for r in done for gap in r.itl_ms],
        "latency": [r.latency_ms for r in done],
    }
    window_s = sum(batch.window_s for batch in batches)
    return {"output_tokens_per_s": sum(r.output_tokens for r in done) / window_s} | {
        f"{name}_p{percentile}_ms": float(np.percentile(values, percentile))
        for name, values in series.items()
        if values
        for percentile in PERCENTILES
    }
