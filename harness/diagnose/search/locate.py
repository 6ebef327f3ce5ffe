"""Where a reduced failure sits, and what can be seen of it."""

from dataclasses import dataclass
from itertools import combinations

from harness.core.evidence import Geometry, GroupGeometry
from harness.diagnose.search.trials import Failure


@dataclass(frozen=True)
class Location:
    """The first wrong token. `context_tokens` were in the cache, its own input included, when it was computed."""

    output_token: int
    context_tokens: int
    phase: str
    block: int | None
    tokens_in_block: int | None
    beyond_chunk_tokens: int | None
    beyond_window_tokens: int | None
    alone: bool
    fresh_pool: bool


# What a failure may need, which only an experiment can show.
NEEDS = {
    "padding": "padding",
    "split": "blocks split into kernel blocks",
    "second block": "a second block",
    "long prompt": "a prompt beyond one chunk",
    "window": "a sliding window",
    "beyond window": "a sequence beyond the window",
    "company": "more than one request",
    "parted prefix": "prompts that part inside a block",
    "preemption": "a preemption",
    "high ids": "high block ids",
    "recycled": "a recycled pool",
    "same batch": "requests that run together",
    "wide batch": "a wide batch",
    "cache hit": "prefix caching",
    "long context": "a long context",
    "in decode": "a decode step",
    "in prefill": "a prefill step",
}
# What may be observed to accompany it.
SIGNS = {
    "metadata units": "the backend's metadata counts in another block size than its view",
    "undeclared layout": "the resolved layout is not one that the backend declares",
    "first block": "it shows within the first kernel block",
    "several heads": "the model has several KV heads",
    "chunked": "a prompt of the failing batch was prefilled in several steps",
    "nan": "the logits are NaN",
    "at boundary": "each wrong token comes when the length is a multiple of the block",
    "last block": "the pool's last block was in use",
    "decode": "the prompt's own output is right, and a decode step is wrong",
    "same batch": "the requests must run together",
    "parted prefix": "a prompt that parts from an earlier one was served from the cache",
    "three requests": "no two of its requests were found to be enough",
    # Only a tracer shows these.
    "prefill": "the smallest case goes wrong within its prompt",
    "most steps": "most steps are wrong",
    "lingers": "steps stay wrong after the batch has gone",
    "first slot": "at a context of one token, only the first KV head is right",
    "some heads": "some KV heads of the wrong layers are right",
    "some layers": "other layers of the same shape are right",
    "foreign": "a block holds something else",
    "window edge": "the window's oldest block is lost",
    "truncated": "only the start of a sequence is read",
    "other mistake": "a mistake that no known kind makes gives these logits",
}


def _past(tokens: int, limit: int | None) -> int | None:
    return tokens - limit if limit else None


def _needs_used_pool(smallest: Failure) -> bool:
    """True if a small pool stood in for the history, or what is left of that still fills most of the pool."""
    filled = smallest.results[-1].counters.get("filled_blocks", 0)
    long_history = len(smallest.script) > 1 and 2 * filled > (smallest.geometry.blocks or 2 * filled)
    return smallest.setup.pool is not None or long_history


def location_at(geometry: Geometry, prompt_tokens: int, context_tokens: int, alone: bool, fresh_pool: bool) -> Location:
    """Inside the prompt, the output token is 0."""
    block_tokens = geometry.block_tokens
    return Location(
        output_token=max(context_tokens - prompt_tokens + 1, 0),
        context_tokens=context_tokens,
        phase="decode" if context_tokens > prompt_tokens else "prefill",
        block=(context_tokens - 1) // block_tokens + 1 if block_tokens else None,
        tokens_in_block=(context_tokens - 1) % block_tokens + 1 if block_tokens else None,
        beyond_chunk_tokens=_past(prompt_tokens, geometry.chunk_tokens),
        beyond_window_tokens=_past(context_tokens, geometry.window_tokens),
        alone=alone,
        fresh_pool=fresh_pool,
    )


def locate(smallest: Failure) -> Location:
    return location_at(
        smallest.geometry,
        smallest.completion.prompt_tokens,
        smallest.context_tokens(smallest.victim),
        alone=len(smallest.script[-1].probes) == 1,
        fresh_pool=not _needs_used_pool(smallest),
    )


def geometry_facts(geometry: Geometry) -> dict[str, object]:
    group = geometry.attention or GroupGeometry("unknown", 0)
    return {
        "padding": (group.padded_page_bytes or 0) > (group.page_bytes or 0) > 0,
        "split": (group.block_tokens or 0) > (group.kernel_block_tokens or 0) > 0,
        "metadata units": group.metadata_block_tokens not in (None, group.kernel_block_tokens),
        "undeclared layout": group.declared_layouts and geometry.layout not in group.declared_layouts,
        "several heads": group.view_shape and len(group.view_shape) == 4 and group.view_shape[1] > 1,
    }


def _filled_last_block(failure: Failure) -> bool:
    return bool(failure.results[-1].counters.get("last_block_fills"))


def observe(isolated: Failure, smallest: Failure) -> set[str]:
    """The keys of NEEDS and SIGNS that hold. That one holds does not show that the failure needs it."""
    place = locate(smallest)
    geometry = smallest.geometry
    group = geometry.attention or GroupGeometry("unknown", 0)
    kernel_tokens = group.kernel_block_tokens or group.block_tokens or 0
    counters = smallest.results[-1].counters
    counters_before = smallest.results[-2].counters if len(smallest.results) > 1 else {}
    prompts = {probe.prompt for batch in smallest.script for probe in batch.probes}
    begin_alike = any(one.split()[:2] == other.split()[:2] for one, other in combinations(prompts, 2))
    lengths = [failure.context_tokens(request) for failure in (isolated, smallest) for request in failure.wrong]
    lone_request = place.fresh_pool and smallest.requests == 1 and not smallest.script[-1].preempt
    beyond_window = (place.beyond_window_tokens or 0) > 0
    long_prompt = lone_request and (place.beyond_chunk_tokens or 0) > 0
    recycled = counters.get("recycled_blocks")
    facts = geometry_facts(geometry) | {
        "first block": lone_request and place.context_tokens <= kernel_tokens,
        "second block": lone_request and 0 < kernel_tokens < place.context_tokens <= 2 * kernel_tokens,
        "long prompt": long_prompt,
        "window": geometry.window_tokens
        and place.fresh_pool
        and not long_prompt
        and (beyond_window or not lone_request),
        "beyond window": beyond_window and place.fresh_pool and not long_prompt,
        "company": place.fresh_pool and smallest.requests > 1,
        "same batch": place.fresh_pool and not place.alone,
        "parted prefix": place.fresh_pool and begin_alike and counters.get("cached_tokens"),
        "preemption": smallest.script[-1].preempt,
        "high ids": not place.fresh_pool and not recycled,
        "recycled": not place.fresh_pool and recycled,
        "last block": not place.fresh_pool and all(map(_filled_last_block, (isolated, smallest))),
        "chunked": counters.get("later_chunks", 0) > counters_before.get("later_chunks", 0),
        "nan": smallest.completion.nan,
        "at boundary": kernel_tokens and all(length % kernel_tokens == 0 for length in lengths),
        "three requests": smallest.requests > 2,
        "decode": place.phase == "decode",
    }
    return {name for name, holds in facts.items() if holds}
