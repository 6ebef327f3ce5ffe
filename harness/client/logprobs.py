"""Reads the forms in which servers list logprobs. A replay carries this file, so it needs only the standard library."""

from collections.abc import Iterator
from typing import Any


def _by_label(top: Any) -> dict[str, float]:
    """Reads a mapping, or a list of tokens with their logprobs. Of two with one label, the likelier stays."""
    if not isinstance(top, list):
        return top or {}
    by_label: dict[str, float] = {}
    for entry in top:
        by_label.setdefault(entry["token"], entry["logprob"])
    return by_label


def listed_steps(logprobs: dict[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each token with its top logprobs. The chat route and llama.cpp list them under `content`."""
    if tokens := logprobs.get("tokens"):
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        yield from zip(tokens, map(_by_label, tops), strict=True)
        return
    for entry in logprobs.get("content") or ():
        yield entry["token"], _by_label(entry.get("top_logprobs"))
