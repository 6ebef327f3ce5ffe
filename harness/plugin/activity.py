"""Counts of what features did in the worker, where vLLM has no metric for it."""

from typing import Any

import torch


def start_counting(runner: Any) -> dict[str, int]:
    """The counts go on growing. What this version has no place to count is left out."""
    counts = {"graph_replays": 0}
    replay = torch.cuda.CUDAGraph.replay

    def counted_replay(graph: Any) -> None:
        counts["graph_replays"] += 1
        replay(graph)

    torch.cuda.CUDAGraph.replay = counted_replay

    if cascade_prefixes := getattr(runner, "_compute_cascade_attn_prefix_lens", None):
        counts["cascade_steps"] = 0

        def counted_prefixes(*args: Any, **kwargs: Any) -> Any:
            lengths = cascade_prefixes(*args, **kwargs)
            counts["cascade_steps"] += lengths is not None
            return lengths

        runner._compute_cascade_attn_prefix_lens = counted_prefixes
    return counts
