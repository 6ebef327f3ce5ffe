"""Counts what features do in the worker, where vLLM has no metric for it."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def _count_replays(graph_class: Any, counts: dict[str, int]) -> None:
    replay = graph_class.replay

    def counted_replay(graph: Any) -> None:
        counts["graph_replays"] += 1
        replay(graph)

    graph_class.replay = counted_replay


def start_counting(runner: Any) -> dict[str, int]:
    """Returns counts that go on growing. What this version has no place to count is left out."""
    counts = {"graph_replays": 0}
    _count_replays(torch.cuda.CUDAGraph, counts)
    # These pieces hold on to their graphs' own `replay`, from before it was counted.
    if breakable := sys.modules.get("vllm.compilation.breakable_cudagraph"):
        _count_replays(breakable.BreakableCUDAGraphCapture, counts)

    if cascade_prefixes := getattr(runner, "_compute_cascade_attn_prefix_lens", None):
        counts["cascade_steps"] = 0

        def counted_prefixes(*args: Any, **kwargs: Any) -> Any:
            lengths = cascade_prefixes(*args, **kwargs)
            counts["cascade_steps"] += lengths is not None
            return lengths

        runner._compute_cascade_attn_prefix_lens = counted_prefixes
    return counts


def watch_graphs(runner: Any) -> Callable[[], tuple[str, int] | None]:
    """Returns a function that says which graph the runner has picked since it was last asked.

    Its answer is `full`, `piecewise` or `none` with the padded batch's tokens, or None if the runner picked nothing.
    """
    picked: list[tuple[str, int]] = []
    dispatcher = getattr(runner, "cudagraph_manager", None) or getattr(runner, "cudagraph_dispatcher", None)

    def take() -> tuple[str, int] | None:
        return picked.pop() if picked else None

    if dispatcher is None:
        return take
    dispatch = dispatcher.dispatch

    def dispatch_and_note(*args: Any, **kwargs: Any) -> Any:
        choice = dispatch(*args, **kwargs)
        if isinstance(choice, tuple):  # The V1 runner gives the mode beside the batch.
            mode, batch = choice
        else:
            mode, batch = choice.cg_mode, choice
        picked[:] = [(mode.name.lower(), batch.num_tokens)]
        return choice

    dispatcher.dispatch = dispatch_and_note
    return take
