"""A streaming client for an OpenAI-compatible server, and for vLLM's extra routes."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from harness.client.ending import Ending
from harness.client.stream import KEPT_STEPS as KEPT_STEPS
from harness.client.stream import MAX_LINE_BYTES as MAX_LINE_BYTES
from harness.client.stream import Stream, StreamError
from harness.core.evidence import Completion
from harness.util.credentials import blank

TOP_LOGPROBS = 5
MAX_STOP_STRINGS = 4  # In one request, to vLLM or OpenAI.
CONNECT_ONLY = aiohttp.ClientTimeout(total=None, sock_connect=10)
MAX_REPLY_BYTES = 32 * 2**20
MAX_ERROR_CHARS = 500

BUSY_STATUSES = (429, 503)
MAX_RETRIES = 4
FIRST_RETRY_S = 0.25
MAX_RETRY_AFTER_S = 30

COUNTER_METRICS = {"vllm:num_preemptions_total": "preemptions", "vllm:prefix_cache_hits_total": "cached_tokens"}

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Endpoint:
    """A server, and what it can do. `vllm`: it takes vLLM's own request fields. `dev_routes`: it may be reset."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 600.0
    logprobs: bool = True
    vllm: bool = True
    dev_routes: bool = True
    pid: int | None = None  # Of a server on this machine that we started.
    gpu_uuids: tuple[str, ...] = ()  # The GPUs that such a server may use.
    chat_only: bool = False  # It has no /v1/completions that gives what /v1/chat/completions does.


class ServerBusy(StreamError):
    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        self.wait_s = min(int(retry_after), MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0


async def _read_stream(
    response: aiohttp.ClientResponse,
    stream: Stream,
    on_token: Callable[[float], None] | None,
    deadline: asyncio.Timeout,
    timeout_s: float,
) -> None:
    """Only a token extends the deadline: keep-alive comments do not.

    Moving a timer costs as much as reading a token, so the deadline is set a little late and moved rarely.
    """
    slack_s = timeout_s / 100
    last_moved = -math.inf
    while not stream.done:
        received = await response.content.readany()
        arrived = time.perf_counter()
        token_events = stream.feed(received or b"\n")
        if token_events and arrived - last_moved > slack_s:
            deadline.reschedule(asyncio.get_running_loop().time() + timeout_s + slack_s)
            last_moved = arrived
        if on_token:
            for _ in range(token_events):
                on_token(arrived)
        if not received:
            return


async def _read_text(response: aiohttp.ClientResponse) -> str:
    try:
        content = await response.content.readexactly(MAX_REPLY_BYTES)
    except asyncio.IncompleteReadError as end:
        content = end.partial
    return content.decode(errors="replace")


def _counters_in(metrics: str) -> dict[str, int]:
    """A counter with a value that cannot be read is left out, so that its condition counts as unconfirmed."""
    counts = {}
    for metric, counter in COUNTER_METRICS.items():
        lines = [line for line in metrics.splitlines() if line.startswith(metric)]
        with suppress(ValueError, OverflowError, IndexError):
            families = text_string_to_metric_families("\n".join(lines))
            values = [sample.value for family in families for sample in family.samples if sample.name == metric]
            if values:
                counts[counter] = int(sum(values))
    return counts


async def _tell_sent(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    if on_sent := context.trace_request_ctx and context.trace_request_ctx["on_sent"]:
        on_sent(time.perf_counter())


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    async def __aenter__(self) -> Self:
        key = self.endpoint.api_key
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_tell_sent)
        self.session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(
                total=None, sock_connect=CONNECT_ONLY.sock_connect, sock_read=self.endpoint.timeout_s
            ),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=2**20,
            trace_configs=[trace],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def complete(
        self,
        prompt: str | list[int] | Messages,
        max_tokens: int,
        *,
        logprobs: bool = False,
        stop: tuple[str, ...] = (),
        on_token: Callable[[float], None] | None = None,
        on_sent: Callable[[float], None] | None = None,
        retry: bool = True,
        think_end_token: str | None = None,
        fields: Mapping[str, Any] | None = None,
        **vllm_fields: Any,
    ) -> Completion:
        """Greedy, unless `fields` say otherwise. A failure is returned in `error`, never as an empty answer.

        `on_sent` gets the time at which the request is written to its connection, `on_token` that of each arrival.
        With `retry`, a server that is busy is asked again a few times.
        """
        is_chat = not isinstance(prompt, str) and any(isinstance(item, dict) for item in prompt)
        body: dict[str, Any] = {
            "model": self.endpoint.model,
            "messages" if is_chat else "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        # A server would also stop within the reasoning. The stop strings that it is not given are applied here.
        server_stops = () if is_chat or think_end_token else stop[:MAX_STOP_STRINGS]
        if server_stops:
            body["stop"] = server_stops
        if logprobs and self.endpoint.logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS} if is_chat else {"logprobs": TOP_LOGPROBS}
        if self.endpoint.vllm:
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": False}
            body |= {name: value for name, value in vllm_fields.items() if value}
            if think_end_token:
                body["skip_special_tokens"] = False
        body |= fields or {}
        stream = Stream(max_tokens, "logprobs" in body, Ending(stop[len(server_stops) :], think_end_token), is_chat)
        return await self.send(body, stream, on_token, on_sent, retry)

    async def send(
        self,
        body: dict[str, Any],
        stream: Stream,
        on_token: Callable[[float], None] | None = None,
        on_sent: Callable[[float], None] | None = None,
        retry: bool = True,
    ) -> Completion:
        """As `complete`, for a caller that writes the request and collects the events itself."""
        retries = 0
        while True:
            try:
                return replace(await self._request(body, stream, on_token, on_sent), retries=retries)
            except ServerBusy as busy:
                if not retry or retries == MAX_RETRIES:
                    return self._failure(f"{busy} (after {retries} retries)", retries)
                await asyncio.sleep(max(busy.wait_s, FIRST_RETRY_S * 2**retries))
                retries += 1
            except TimeoutError:
                return self._failure(f"no reply for {self.endpoint.timeout_s:g} s", retries)
            except (StreamError, aiohttp.ClientError) as error:
                return self._failure(str(error) or type(error).__name__, retries)
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
                return self._failure(f"malformed reply: {error!r}", retries)

    async def _request(
        self,
        body: dict[str, Any],
        stream: Stream,
        on_token: Callable[[float], None] | None,
        on_sent: Callable[[float], None] | None,
    ) -> Completion:
        url = self.endpoint.url + ("/v1/chat/completions" if stream.chat else "/v1/completions")
        async with (
            asyncio.timeout(self.endpoint.timeout_s) as deadline,
            self.session.post(url, json=body, timeout=CONNECT_ONLY, trace_request_ctx={"on_sent": on_sent}) as response,
        ):
            if response.status != 200:
                message = f"HTTP {response.status}: {await _read_text(response)}"
                if response.status in BUSY_STATUSES:
                    raise ServerBusy(message, response.headers.get("Retry-After", ""))
                raise StreamError(message)
            await _read_stream(response, stream, on_token, deadline, self.endpoint.timeout_s)
        return stream.finish()

    def _failure(self, cause: str, retries: int) -> Completion:
        if self.endpoint.api_key:
            cause = cause.replace(self.endpoint.api_key, "***")
        return Completion(error=blank(cause[: 20 * MAX_ERROR_CHARS])[:MAX_ERROR_CHARS], retries=retries)

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> str | None:
        """GET, or POST with a body. None if the server lacks the route or does not answer."""
        method = "GET" if body is None else "POST"
        try:
            async with (
                asyncio.timeout(self.endpoint.timeout_s),
                self.session.request(method, self.endpoint.url + path, json=body) as response,
            ):
                return await _read_text(response) if response.status == 200 else None
        except (TimeoutError, aiohttp.ClientError):
            return None

    async def fetch_field(self, path: str, body: dict[str, Any] | None, name: str, kind: Any) -> Any:
        """One field of a JSON reply. None if the route is missing, or answers with anything else."""
        reply = await self.fetch(path, body)
        try:
            return TypeAdapter(kind).validate_python(json.loads(reply or "")[name], strict=True)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    async def call_worker(self, method: str, *args: str) -> Any:
        if not self.endpoint.dev_routes:
            return None
        results = await self.fetch_field("/collective_rpc", {"method": method, "args": args}, "results", list)
        return results[0] if results else None

    async def reset_prefix_cache(self, *, preempt: bool = False) -> None:
        if self.endpoint.dev_routes:
            await self.fetch(f"/reset_prefix_cache?reset_running_requests={str(preempt).lower()}", {})

    async def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        """Empty if the server cannot."""
        if not self.endpoint.vllm:
            return []
        body = {"model": self.endpoint.model, "prompt" if isinstance(text, str) else "messages": text, **fields}
        return await self.fetch_field("/tokenize", body, "tokens", list[int]) or []

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.endpoint.model, "tokens": tokens}
        return await self.fetch_field("/detokenize", body, "prompt", str) or ""

    async def counters(self) -> dict[str, int]:
        """The engine's own counts: vLLM's metrics, and the worker's where our probe is in it."""
        counts = {}
        if self.endpoint.vllm:
            counts = _counters_in(await self.fetch("/metrics") or "")
        worker_counts = await self.call_worker("kvharness_counters")
        if isinstance(worker_counts, dict):
            counts |= worker_counts
        return counts
