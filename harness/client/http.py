"""Sends requests to an OpenAI-compatible server, or through a prefill server to a decode server."""

import asyncio
import json
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from harness.client.stream import Ending, Stream, StreamError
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

UNIX = "unix:"
COUNTER_METRICS = {
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prefix_cache_hits_total": "cached_tokens",
    "vllm:external_prefix_cache_hits_total": "external_hit_tokens",
    "vllm:spec_decode_num_drafts_total": "draft_steps",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "vllm:nixl_bytes_transferred_sum": "transferred_bytes",
    "vllm:nixl_num_failed_transfers_total": "failed_transfers",
    "vllm:kv_offload_load_bytes_total": "transferred_bytes",
}
POLL_S = 0.02
HEALTH_CHECK_S = 2

Messages = list[dict[str, str]]
OnTime = Callable[[float], None]
# What becomes of a prompt's KV cache on its way to the decode server:
# `cancel` hangs up while it is under way, and `lose` makes the load fail.
Transit = Literal["deliver", "cancel", "lose"]


@dataclass(frozen=True)
class Endpoint:
    """Says where a server is and what it can do."""

    url: str  # Starts with `http://`, `https://` or, before a socket's path, `unix:`.
    model: str
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 600.0
    logprobs: bool = True
    vllm: bool = True  # It takes vLLM's own request fields.
    dev_routes: bool = True  # Its cache may be reset, and its workers called.
    pid: int | None = None  # Of a server on this machine that we started.
    gpu_uuids: tuple[str, ...] = ()  # The GPUs that such a server may use.
    chat_only: bool = False  # It has no /v1/completions that gives what /v1/chat/completions does.
    takes_penalty: bool = True  # It accepts `repetition_penalty`.
    prefill: "Endpoint | None" = None  # The server that computes the prompts for this one.

    @property
    def pids(self) -> tuple[int, ...]:
        """Lists the processes of the servers that we started."""
        if self.pid is None:
            return ()
        if self.prefill:
            return (self.pid, *self.prefill.pids)
        return (self.pid,)


class ServerBusy(StreamError):
    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(message)
        self.wait_s = min(int(retry_after), MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0


async def _read_stream(
    response: aiohttp.ClientResponse,
    stream: Stream,
    on_token: OnTime | None,
    deadline: asyncio.Timeout,
    timeout_s: float,
) -> None:
    """Feeds the reply to `stream`. Only a token extends the deadline, and a keep-alive comment does not.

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
    """Reads vLLM's counters. One that cannot be read is left out, so that its condition counts as unconfirmed."""
    counts = {}
    for metric, counter in COUNTER_METRICS.items():
        lines = [line for line in metrics.splitlines() if line.startswith(metric)]
        with suppress(ValueError, OverflowError, IndexError):
            families = text_string_to_metric_families("\n".join(lines))
            values = [sample.value for family in families for sample in family.samples if sample.name == metric]
            if values:
                counts[counter] = int(sum(values))
    return counts


def least_counts(workers: list[Any]) -> dict[str, int]:
    """Merges the workers' counts, so that a condition is confirmed only if every worker has met it."""
    if not workers or not all(isinstance(counts, dict) for counts in workers):
        return {}
    least = {}
    for name in workers[0]:
        if all(name in counts for counts in workers):
            least[name] = min(counts[name] for counts in workers)
    return least


async def _tell_sent(_: aiohttp.ClientSession, context: SimpleNamespace, __: object) -> None:
    if on_sent := context.trace_request_ctx and context.trace_request_ctx["on_sent"]:
        on_sent(time.perf_counter())


class Client:
    """Talks to one server. With a prefill server, it does what a deployment's proxy would."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.base_url = endpoint.url
        self.servers = [self]
        self.prefill = None
        if endpoint.prefill:
            self.prefill = Client(replace(endpoint.prefill, timeout_s=endpoint.timeout_s))
            self.servers.append(self.prefill)

    async def __aenter__(self) -> Self:
        for server in self.servers:
            server._open_session()
        return self

    async def __aexit__(self, *_: object) -> None:
        for server in self.servers:
            await server.session.close()

    def _open_session(self) -> None:
        """Opens a session that uses no proxy, so that the key reaches only the server it was named for."""
        connector: aiohttp.BaseConnector
        # llama.cpp closes a connection after a stream without saying so, and the next request on it would fail.
        reuse: dict[str, Any] = {"keepalive_timeout": 2} if self.endpoint.vllm else {"force_close": True}
        if self.endpoint.url.startswith(UNIX):
            self.base_url = "http://localhost"
            connector = aiohttp.UnixConnector(self.endpoint.url.removeprefix(UNIX), limit=0, **reuse)
        else:
            connector = aiohttp.TCPConnector(limit=0, **reuse)
        headers = {}
        if self.endpoint.api_key:
            headers["Authorization"] = f"Bearer {self.endpoint.api_key}"
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_tell_sent)
        self.session = aiohttp.ClientSession(
            headers=headers,
            timeout=CONNECT_ONLY,
            connector=connector,
            read_bufsize=2**20,
            trace_configs=[trace],
            trust_env=False,
        )

    @asynccontextmanager
    async def _open(
        self, route: str, body: dict[str, Any] | None, on_sent: OnTime | None = None, stream: Stream | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Posts the body, or gets the route if there is none. Any status but 200 raises a StreamError."""
        method = "GET" if body is None else "POST"
        async with self.session.request(
            method, self.base_url + route, json=body, allow_redirects=False, trace_request_ctx={"on_sent": on_sent}
        ) as response:
            if stream:
                stream.opened(response.status)
            if response.status == 200:
                yield response
                return
            message = f"HTTP {response.status}: {await _read_text(response)}"
            if location := response.headers.get("Location"):
                message = f"HTTP {response.status}: the server redirects to {location}; name that URL instead"
            if response.status in BUSY_STATUSES:
                raise ServerBusy(message, response.headers.get("Retry-After", ""))
            raise StreamError(message)

    async def complete(
        self,
        prompt: str | list[int] | Messages,
        max_tokens: int,
        *,
        logprobs: bool = False,
        stop: tuple[str, ...] = (),
        on_token: OnTime | None = None,
        on_sent: OnTime | None = None,
        retry: bool = True,
        think_end_token: str | None = None,
        fields: Mapping[str, Any] | None = None,
        **vllm_fields: Any,
    ) -> Completion:
        """Completes a prompt, greedily unless `fields` say otherwise. A failure comes back in `error`.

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
        on_token: OnTime | None = None,
        on_sent: OnTime | None = None,
        retry: bool = True,
        transit: Transit = "deliver",
    ) -> Completion:
        """Sends a request that the caller has written, and feeds the answer to `stream`.

        A request that is cancelled in transit gives an empty completion without an error.
        """
        if self.endpoint.takes_penalty:  # A model's own default would change its greedy answers.
            body = {"repetition_penalty": 1.0} | body
        retries = 0
        while True:
            try:
                return replace(await self._request(body, stream, on_token, on_sent, transit), retries=retries)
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
        self, body: dict[str, Any], stream: Stream, on_token: OnTime | None, on_sent: OnTime | None, transit: Transit
    ) -> Completion:
        route = "/v1/chat/completions" if stream.chat else "/v1/completions"
        handover: dict[str, Any] = {}
        async with asyncio.timeout(self.endpoint.timeout_s) as deadline:
            # The decode server computes an echoed prompt itself, since it needs every position's logits.
            if self.prefill and not body.get("echo"):
                handover = await self.prefill._compute_prompt(route, body, on_sent)
                body = body | {"kv_transfer_params": handover}
                on_sent = None
            if transit == "lose":
                body = body | {"kv_transfer_params": handover | {"remote_engine_id": "no-such-engine"}}
            if transit == "cancel":
                body = body | {"request_id": uuid.uuid4().hex}
                await self.call_workers("kvharness_hold_load", body["request_id"])
            try:
                async with self._open(route, body, on_sent, stream) as response:
                    if transit == "cancel":
                        await self._hang_up_in_transit(response, body["request_id"])
                        return Completion()
                    await _read_stream(response, stream, on_token, deadline, self.endpoint.timeout_s)
            finally:
                # Such a request may never have told the prefill server that it is done with the blocks.
                if handover and (transit == "lose" or not stream.token_events):
                    await self._release(handover)
        return stream.finish()

    async def _hang_up_in_transit(self, response: aiohttp.ClientResponse, request_id: str) -> None:
        """Hangs up once the worker holds the request's load back, or at its first token if it needed no load."""
        first_token = asyncio.ensure_future(response.content.readany())
        try:
            while not first_token.done() and not await self.call_worker("kvharness_hold_load", request_id):
                await asyncio.sleep(POLL_S)
        finally:
            first_token.cancel()
            response.close()

    async def _release(self, handover: dict[str, Any]) -> None:
        """Frees a prompt's blocks on the prefill server. vLLM does so when the decode server rejects the request."""
        await self.fetch("/v1/completions", {"model": "no-such-model", "prompt": "-", "kv_transfer_params": handover})

    async def _compute_prompt(self, route: str, body: dict[str, Any], on_sent: OnTime | None) -> dict[str, Any]:
        """Has this prefill server compute a prompt, and returns what tells the decode server where its cache is."""
        body = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        for name in ("stream_options", "min_tokens", "logprobs", "top_logprobs"):
            body.pop(name, None)
        try:
            async with self._open(route, body, on_sent) as response:
                return json.loads(await _read_text(response)).get("kv_transfer_params") or {}
        except (StreamError, aiohttp.ClientError) as error:
            raise StreamError(f"the prefill server failed: {str(error) or type(error).__name__}") from error

    def _failure(self, cause: str, retries: int) -> Completion:
        if self.endpoint.api_key:
            cause = cause.replace(self.endpoint.api_key, "***")
        return Completion(error=blank(cause[: 20 * MAX_ERROR_CHARS])[:MAX_ERROR_CHARS], retries=retries)

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> str | None:
        """Gets a route, or posts a body to it. Returns None if the server lacks the route or does not answer."""
        if body is None or self.endpoint.pid is None:
            return await self._fetch(path, body)
        # vLLM never answers a call during which its engine died.
        reply = asyncio.ensure_future(self._fetch(path, body))
        try:
            while True:
                await asyncio.wait([reply], timeout=HEALTH_CHECK_S)
                if reply.done():
                    return reply.result()
                if await self._fetch("/health", None) is None:
                    return None
        finally:
            reply.cancel()

    async def _fetch(self, path: str, body: dict[str, Any] | None) -> str | None:
        try:
            async with asyncio.timeout(self.endpoint.timeout_s), self._open(path, body) as response:
                return await _read_text(response)
        except (TimeoutError, StreamError, aiohttp.ClientError):
            return None

    async def fetch_field(self, path: str, body: dict[str, Any] | None, name: str, kind: Any) -> Any:
        """Returns one field of a JSON reply, or None if the route is missing or answers with anything else."""
        reply = await self.fetch(path, body)
        try:
            return TypeAdapter(kind).validate_python(json.loads(reply or "")[name], strict=True)
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    async def call_workers(self, method: str, *args: str) -> list[Any]:
        """Returns the answer of each of this server's workers, by rank. The list is empty if the call failed."""
        if not self.endpoint.dev_routes:
            return []
        return await self.fetch_field("/collective_rpc", {"method": method, "args": args}, "results", list) or []

    async def call_worker(self, method: str, *args: str) -> Any:
        """Returns the first worker's answer, for a question that all workers answer alike."""
        answers = await self.call_workers(method, *args)
        return answers[0] if answers else None

    async def reset_prefix_cache(self, *, preempt: bool = False) -> None:
        """Empties the answering server's cache. A prefill server keeps its own."""
        if self.endpoint.dev_routes:
            await self.fetch(f"/reset_prefix_cache?reset_running_requests={str(preempt).lower()}", {})

    async def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        """Returns the text's tokens, or none if the server cannot tokenize."""
        if not self.endpoint.vllm:
            return []
        body = {"model": self.endpoint.model, "prompt" if isinstance(text, str) else "messages": text, **fields}
        return await self.fetch_field("/tokenize", body, "tokens", list[int]) or []

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.endpoint.model, "tokens": tokens}
        return await self.fetch_field("/detokenize", body, "prompt", str) or ""

    async def metrics(self) -> dict[str, int]:
        """Returns the counts that vLLM itself keeps in the answering server."""
        if not self.endpoint.vllm:
            return {}
        return _counters_in(await self.fetch("/metrics") or "")

    async def counters(self) -> dict[str, int]:
        """Returns the metrics, and the least that any worker of the answering server has counted."""
        return await self.metrics() | least_counts(await self.call_workers("kvharness_counters"))
