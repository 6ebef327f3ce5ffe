"""A streaming client for an OpenAI-compatible completions server, and for vLLM's extra routes."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from harness.evidence import Completion, Step

TOP_LOGPROBS = 5
KEPT_STEPS = 64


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


class StreamError(Exception):
    pass


class _Stream:
    """Collects the events of one response."""

    def __init__(self) -> None:
        self.text = ""
        self.steps: list[Step] = []
        self.token_ids: list[int] = []
        self.usage: dict[str, int] = {}
        self.finish_reason: str | None = None
        self.nan = False

    def add(self, event: dict[str, Any]) -> bool:
        """Returns whether the event carried a token."""
        if event.get("error"):
            raise StreamError(f"error event: {event['error']}")
        self.usage = event.get("usage") or self.usage
        if not event["choices"]:
            return False
        choice = event["choices"][0]
        self.text += choice.get("text") or ""
        self.token_ids += choice.get("token_ids") or ()
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        logprobs = choice.get("logprobs") or {}
        for token, top in zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False):
            top = top or {}
            self.nan |= any(value is None or math.isnan(value) for value in top.values())
            finite = {name: value for name, value in top.items() if value is not None and math.isfinite(value)}
            self.steps.append(Step(token, finite))
        return bool(choice.get("text") or choice.get("token_ids") or logprobs.get("tokens"))

    def finish(self) -> Completion:
        if self.finish_reason is None:
            raise StreamError("the stream was cut before the answer ended")
        if self.finish_reason in ("abort", "error"):
            raise StreamError(f"the server ended the request with '{self.finish_reason}'")
        output_tokens = self.usage.get("completion_tokens", len(self.token_ids) or len(self.steps))
        if self.token_ids and output_tokens != len(self.token_ids):
            raise StreamError(f"{len(self.token_ids)} tokens arrived of {output_tokens} generated")
        if self.finish_reason == "length" and not (output_tokens or self.text):
            raise StreamError("the stream carried no token")
        steps = tuple(self.steps[:KEPT_STEPS])
        return Completion(
            text=self.text,
            steps=steps,
            token_ids=tuple(self.token_ids[: len(steps)]),
            prompt_tokens=self.usage.get("prompt_tokens", 0),
            output_tokens=output_tokens,
            finish_reason=self.finish_reason,
            nan=self.nan,
        )


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    async def __aenter__(self) -> Self:
        key = self.endpoint.api_key
        self.session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=self.endpoint.timeout_s),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            read_bufsize=2**20,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def complete(
        self,
        prompt: str,
        max_tokens: int,
        *,
        logprobs: bool = False,
        stop: tuple[str, ...] = (),
        on_token: Callable[[float], None] | None = None,
        **vllm_fields: Any,
    ) -> Completion:
        """A greedy completion. A failure is returned in `error`, never raised and never as an empty answer."""
        body = {
            "model": self.endpoint.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if stop:
            body["stop"] = stop
        if logprobs and self.endpoint.logprobs:
            body["logprobs"] = TOP_LOGPROBS
        if self.endpoint.vllm:
            body |= {"return_token_ids": True} | {name: value for name, value in vllm_fields.items() if value}
        stream = _Stream()
        try:
            async with self.session.post(f"{self.endpoint.url}/v1/completions", json=body) as response:
                if response.status != 200:
                    raise StreamError(f"HTTP {response.status}: {await response.text(errors='replace')}")
                async for line in response.content:
                    arrived = time.perf_counter()
                    data = line.removeprefix(b"data:").strip()
                    if line.startswith(b"data:") and data != b"[DONE]" and stream.add(json.loads(data)) and on_token:
                        on_token(arrived)
            return stream.finish()
        except TimeoutError:
            cause = f"no reply for {self.endpoint.timeout_s:g} s"
        except (StreamError, aiohttp.ClientError) as error:
            cause = str(error) or type(error).__name__
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"malformed reply: {error!r}"
        key = self.endpoint.api_key
        return Completion(error=(cause.replace(key, "***") if key else cause)[:500])

    async def fetch(self, path: str, body: dict[str, Any] | None = None) -> str | None:
        """GET, or POST with a body. None if the server lacks the route or does not answer."""
        try:
            method = "GET" if body is None else "POST"
            async with self.session.request(method, self.endpoint.url + path, json=body) as response:
                return await response.text(errors="replace") if response.status == 200 else None
        except (TimeoutError, aiohttp.ClientError):
            return None

    async def call_worker(self, method: str, *args: str) -> Any:
        if not self.endpoint.dev_routes:
            return None
        reply = await self.fetch("/collective_rpc", {"method": method, "args": args})
        return json.loads(reply)["results"][0] if reply else None

    async def reset_prefix_cache(self, *, preempt: bool = False) -> None:
        if self.endpoint.dev_routes:
            await self.fetch(f"/reset_prefix_cache?reset_running_requests={str(preempt).lower()}", {})

    async def tokenize(self, text: str) -> list[int]:
        """Empty if the server cannot."""
        body = {"model": self.endpoint.model, "prompt": text}
        reply = await self.fetch("/tokenize", body) if self.endpoint.vllm else None
        return json.loads(reply)["tokens"] if reply else []

    async def detokenize(self, tokens: list[int]) -> str:
        reply = await self.fetch("/detokenize", {"model": self.endpoint.model, "tokens": tokens})
        return json.loads(reply)["prompt"] if reply else ""

    async def counters(self) -> dict[str, int]:
        """The engine's own counts: vLLM's metrics, and the worker's where our probe is in it."""
        names = {"vllm:num_preemptions_total": "preemptions", "vllm:prefix_cache_hits_total": "cached_tokens"}
        counts: Counter[str] = Counter()
        metrics = await self.fetch("/metrics") if self.endpoint.vllm else None
        wanted = "\n".join(line for line in (metrics or "").splitlines() if line.startswith(tuple(names)))
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                counts[names[sample.name]] += int(sample.value)
        return {**counts, **(await self.call_worker("kvharness_counters") or {})}
