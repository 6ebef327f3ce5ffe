"""What a server that someone else started can take, found by asking it."""

import re
from dataclasses import replace

from harness.client.http import Client
from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.tracer.limits import Limits
from harness.tracer.model.oracle import Tracer
from harness.tracer.sending import Answer, Sender
from harness.util.errors import UsageError

TOP_LOGPROBS_TO_TRY = (BANK_SIZE, 10, 5, 3, 2)
REFUSALS = ("HTTP 400", "HTTP 413", "HTTP 422")
SHORTEST_LIMIT_TOKENS = 32


class CannotBeChecked(Exception):
    pass


async def _ask(client: Client, tracer: Tracer, limits: Limits, prompt_tokens: int, echo: bool = False) -> Answer:
    prompt = tuple(7 * position % VOCABULARY_SIZE for position in range(prompt_tokens))
    (answer,) = await Sender(client, tracer, limits).play(Round((TracerRequest(prompt, 2, echo),)))
    return answer


async def _request_form(client: Client, tracer: Tracer, limits: Limits) -> Limits:
    """Token ids or else text, with as many top logprobs as it gives."""
    failures = []
    for takes_token_ids in (True, False):
        for top_logprobs in TOP_LOGPROBS_TO_TRY:
            tried = replace(limits, takes_token_ids=takes_token_ids, top_logprobs=top_logprobs)
            failure = (await _ask(client, tracer, tried, 4)).failure
            if failure is None:
                return tried
            failures.append(failure)
    raise CannotBeChecked(f"it gives no usable logprobs: {failures[0]}")


async def _longest_context(client: Client, tracer: Tracer, limits: Limits) -> int:
    """Only a refusal shows a limit. Any other failure is left for the check to meet."""

    async def is_refused(tokens: int) -> bool:
        return ((await _ask(client, tracer, limits, tokens - 2)).failure or "").startswith(REFUSALS)

    refused = limits.max_tokens
    if not await is_refused(refused):
        return refused
    taken = SHORTEST_LIMIT_TOKENS
    while refused - taken > 1:
        middle = (taken + refused) // 2
        if await is_refused(middle):
            refused = middle
        else:
            taken = middle
    return taken


async def _with_cache_sizes(client: Client, tracer: Tracer, limits: Limits) -> Limits:
    """vLLM lists its cache's settings among its metrics."""
    line = re.search(r"^vllm:cache_config_info\{.*", await client.fetch("/metrics") or "", re.MULTILINE)
    cache = dict(re.findall(r'(\w+)="([^"]*)"', line[0] if line else ""))
    dtype = cache.get("cache_dtype", "auto")
    if dtype not in ("auto", tracer.spec.dtype, tracer.spec.kv_cache_dtype):
        raise UsageError(f"the server's cache is in {dtype}; write the tracer with --kv-cache-dtype {dtype}")
    limits = replace(limits, caches_prefixes=cache.get("enable_prefix_caching") != "False")
    sizes = [cache.get(name, "") for name in ("block_size", "num_gpu_blocks")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", size) for size in sizes):
        return limits
    block_tokens, blocks = map(int, sizes)
    return replace(limits, block_tokens=(block_tokens,), pool_tokens=(blocks - 1) * block_tokens)


async def discover_limits(client: Client, tracer: Tracer, max_tokens: int | None, max_requests: int) -> Limits:
    """`max_tokens` is what the server says that it takes."""
    limits = Limits(
        max_tokens=min(max_tokens or tracer.spec.max_tokens, tracer.spec.max_tokens),
        max_requests=max_requests,
        queues=False,
        window=tracer.spec.window,
        takes_salts=client.endpoint.vllm,
        can_preempt=client.endpoint.dev_routes,
    )
    limits = await _request_form(client, tracer, limits)
    if client.endpoint.vllm:
        limits = await _with_cache_sizes(client, tracer, limits)
    echoes = (await _ask(client, tracer, limits, 8, echo=True)).failure is None
    return replace(limits, echoes=echoes, max_tokens=await _longest_context(client, tracer, limits))
