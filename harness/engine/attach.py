"""A server that someone else started: what it serves, and which of our requests it understands."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from harness.measure.client import Client, Endpoint
from harness.util.errors import UsageError


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class Attached:
    endpoint: Endpoint
    max_model_tokens: int | None


def base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("a server's URL looks like http://127.0.0.1:8000")
    if parts.username or parts.password or parts.query:
        raise UsageError("keep credentials out of the URL: the key is read from OPENAI_API_KEY")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/completions').removesuffix('/v1')}"


async def _served_models(endpoint: Endpoint) -> dict[str, dict[str, Any]]:
    """Each model's card by its name. Empty if the server does not list them."""
    async with Client(replace(endpoint, timeout_s=min(endpoint.timeout_s, 30))) as client:
        cards = await client.fetch_field("/v1/models", None, "data", list[dict[str, Any]])
    return {str(card["id"]): card for card in cards or () if "id" in card}


async def _attach(endpoint: Endpoint, exact_name: bool) -> Attached:
    served = await _served_models(endpoint)
    if endpoint.model and served and endpoint.model not in served and (exact_name or len(served) > 1):
        raise UsageError(f"{endpoint.url} does not serve '{endpoint.model}'. It serves: {', '.join(served)}")
    if not endpoint.model and len(served) > 1:
        raise UsageError(f"{endpoint.url} serves several models; choose one with --model: {', '.join(served)}")
    model = next(iter(served)) if len(served) == 1 else endpoint.model
    card = served.get(model, {})
    endpoint = replace(endpoint, model=model, vllm=card.get("owned_by") == "vllm")
    async with Client(endpoint) as client:
        reply = await client.complete("One, two, three,", 2, logprobs=True)
        if reply.error:  # Some servers refuse any request for logprobs.
            reply = await client.complete("One, two, three,", 2)
    if reply.error:
        raise Unreachable(f"{endpoint.url} cannot complete a prompt: {reply.error}")
    has_logprobs = reply.nan or any(len(step.top) > 1 for step in reply.steps)
    length = card.get("max_model_len")
    return Attached(replace(endpoint, logprobs=has_logprobs), length if isinstance(length, int) else None)


def attach(
    url: str, model: str | None, api_key: str | None, dev_routes: bool, timeout_s: float, exact_name: bool = True
) -> Attached:
    """Without `dev_routes`, nothing but completions and read-only routes is ever asked of the server.

    Without `exact_name`, a server's only model is taken whatever it is called.
    """
    endpoint = Endpoint(base_url(url), model or "", api_key, timeout_s, dev_routes=dev_routes)
    return asyncio.run(_attach(endpoint, exact_name))
