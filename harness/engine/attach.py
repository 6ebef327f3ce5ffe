"""Finds out what someone else's server serves, and which of our requests it understands."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from harness.client.http import UNIX, Client, Endpoint
from harness.core.evidence import Completion
from harness.util.errors import UsageError
from harness.util.text import one_line

FIRST_PROMPT = "One, two, three,"
FIRST_CHAT_TOKENS = 8  # A reply may start with a few that the server's parser drops.
NO_SUCH_ROUTE = ("HTTP 400", "HTTP 404", "HTTP 405", "HTTP 422", "HTTP 501")
CONTEXT_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window")


class Unreachable(Exception):
    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


@dataclass(frozen=True)
class Attached:
    endpoint: Endpoint
    max_model_tokens: int | None


def base_url(url: str) -> str:
    if url.startswith(UNIX):
        return url
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("a server's URL looks like http://127.0.0.1:8000")
    if parts.username or parts.password or parts.query:
        raise UsageError("keep credentials out of the URL: the key is read from KVHARNESS_API_KEY")
    path = re.sub(r"(/v1)?((/chat)?/completions)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


async def _served_models(endpoint: Endpoint) -> dict[str, dict[str, Any]]:
    """Returns each model's card by its name, or nothing if the server does not list them."""
    async with Client(replace(endpoint, timeout_s=min(endpoint.timeout_s, 30))) as client:
        cards = await client.fetch_field("/v1/models", None, "data", list[dict[str, Any]])
    return {str(card["id"]): card for card in cards or () if "id" in card}


def _served_name(endpoint: Endpoint, served: Collection[str], exact_name: bool) -> str:
    names = one_line(", ".join(served))
    if endpoint.model and served and endpoint.model not in served and (exact_name or len(served) > 1):
        raise UsageError(f"{endpoint.url} does not serve '{endpoint.model}'. It serves: {names}")
    if not endpoint.model and len(served) > 1:
        raise UsageError(f"{endpoint.url} serves several models; choose one with --model: {names}")
    return next(iter(served)) if len(served) == 1 else endpoint.model


def _context_tokens(card: dict[str, Any]) -> int | None:
    lengths = [card.get(name) for name in CONTEXT_KEYS]
    if isinstance(card.get("meta"), dict):  # llama.cpp
        lengths.append(card["meta"].get("n_ctx"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)


async def _try_route(client: Client, chat: bool) -> Completion:
    prompt = [{"role": "user", "content": FIRST_PROMPT}] if chat else FIRST_PROMPT
    tokens = FIRST_CHAT_TOKENS if chat else 2
    reply = await client.complete(prompt, tokens, logprobs=True)
    if reply.error:  # Some servers refuse any request for logprobs.
        reply = await client.complete(prompt, tokens)
    return reply


def _has_logprobs(reply: Completion) -> bool:
    if reply.reasoning and reply.lacks_logprobs:  # It lists those of the answer alone, whose context is then unknown.
        return False
    return reply.nan or any(len(step.top) > 1 for step in reply.steps)


async def _describe(endpoint: Endpoint, exact_name: bool) -> Attached:
    served = await _served_models(endpoint)
    model = _served_name(endpoint, served, exact_name)
    card = served.get(model, {})
    is_vllm = card.get("owned_by") == "vllm"
    return Attached(replace(endpoint, model=model, vllm=is_vllm, takes_penalty=is_vllm), _context_tokens(card))


def describe(url: str, model: str | None, api_key: str | None, dev_routes: bool, timeout_s: float) -> Attached:
    """Reads what a server says of itself, without sending it a prompt."""
    endpoint = Endpoint(base_url(url), model or "", api_key, timeout_s, dev_routes=dev_routes)
    return asyncio.run(_describe(endpoint, exact_name=True))


async def _attach(endpoint: Endpoint, exact_name: bool, chat: bool) -> Attached:
    server = await _describe(endpoint, exact_name)
    endpoint = server.endpoint
    try:
        return replace(server, endpoint=await _try_routes(replace(endpoint, takes_penalty=True), chat))
    except Unreachable as failure:
        if endpoint.vllm or not failure.refused:
            raise
    # A server that refuses the field has no such penalty to switch off.
    return replace(server, endpoint=await _try_routes(endpoint, chat))


async def _try_routes(endpoint: Endpoint, chat: bool) -> Endpoint:
    async with Client(endpoint) as client:
        plain_reply = await _try_route(client, chat=False)
        lacks_route = (plain_reply.error or "").startswith(NO_SUCH_ROUTE)
        reply = await _try_route(client, chat=True) if chat or lacks_route else plain_reply
    if plain_reply.error and (reply.error or not lacks_route):
        raise Unreachable(f"{endpoint.url} cannot complete a prompt: {plain_reply.error}", refused=lacks_route)
    if reply.error:
        raise Unreachable(f"{endpoint.url} cannot answer a chat: {reply.error}", reply.error.startswith(NO_SUCH_ROUTE))
    has_logprobs = _has_logprobs(reply)
    chat_only = lacks_route or (has_logprobs and not _has_logprobs(plain_reply))
    return replace(endpoint, logprobs=has_logprobs, chat_only=chat_only)


def attach(
    url: str,
    model: str | None,
    api_key: str | None,
    dev_routes: bool,
    timeout_s: float,
    exact_name: bool = True,
    chat: bool = False,
) -> Attached:
    """Sends a server a first prompt, to find the routes and fields that it takes.

    Without `dev_routes`, only completions and read-only routes are ever asked of it. Without `exact_name`, its only
    model is taken whatever it is called. With `chat`, its chat route has to work.
    """
    endpoint = Endpoint(base_url(url), model or "", api_key, timeout_s, dev_routes=dev_routes)
    return asyncio.run(_attach(endpoint, exact_name, chat))
