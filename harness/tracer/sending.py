"""Sends a round of requests to a server, and holds each answer against the oracle."""

import asyncio
import json
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness.client.http import Client
from harness.client.stream import Stream, StreamError
from harness.core.evidence import Completion
from harness.core.trace import Round, TracerRequest
from harness.tracer.folder import adapter_folder
from harness.tracer.limits import Limits
from harness.tracer.model.adapter import LOAD_ROUTE, UNLOAD_ROUTE, adapted, served_name
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.errors import Errors, Labels, Top, UnusableAnswer, measure_errors
from harness.tracer.model.oracle import Tracer

# Of the scores that the oracle computes for one echoed prompt. Past it, a sample of the positions is checked.
MAX_ECHO_SCORES = 4e8
REFUSALS = (400, 413, 422)


@dataclass(frozen=True)
class Answer:
    """Holds what came back for a request. `errors` covers whatever arrived, even if it then failed."""

    tokens: tuple[int, ...]
    errors: Errors | None = None
    failure: str | None = None
    # The failure is one of a working server: it refused the request, or answered with less than was asked for.
    declined: bool = False


class _Cancelled(Exception):
    pass


class _RawStream(Stream):
    """Keeps every token with its top logprobs as they came."""

    max_line_bytes = 2**27  # An echoed prompt arrives as one line.

    def __init__(self, request: TracerRequest) -> None:
        self.request = request
        self.echoed = len(request.prompt) if request.echo else 0
        super().__init__(self.echoed + request.max_tokens, wants_logprobs=True)
        self.labels: list[str] = []
        self.tops: list[Top] = []
        self.declined = False
        self.arrived = asyncio.Event()
        self.running = asyncio.Event()  # It has a token, or has ended.

    @property
    def generated(self) -> int:
        return max(len(self.labels) - self.echoed, 0)

    def opened(self, status: int) -> None:
        self.declined = status in REFUSALS
        self.arrived.set()

    def _add_event(self, event: dict[str, Any]) -> bool:
        error = event.get("error")
        if isinstance(error, dict) and not self.labels:  # SGLang's scheduler refuses under HTTP 200.
            self.declined = not str(error.get("code")).startswith("5")
        return super()._add_event(event)

    def _add_step(self, token: str, top: dict[str, float]) -> None:
        self.labels.append(token)
        self.tops.append(top)
        self.running.set()

    def finish(self) -> Completion:
        if self.finish_reason == "length" and len(self.labels) == self.max_tokens:
            return Completion()
        is_empty = self.done and not self.labels and self.finish_reason != "error"
        self.declined = self.finish_reason == "length" or is_empty
        if self.declined and len(self.labels) == self.request.max_tokens:
            self.echoed = 0  # It ignores `echo`.
        ending = f"ended with '{self.finish_reason}'" if self.finish_reason else "was cut"
        raise StreamError(f"the stream {ending} after the logprobs of {len(self.labels)} of {self.max_tokens} tokens")


class _Lead:
    """Lets a round's other requests wait for the tokens of its first."""

    def __init__(self) -> None:
        self.tokens = 0.0
        self.waiting: dict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def has(self, tokens: int) -> None:
        if self.tokens < tokens:
            await self.waiting[tokens].wait()

    def advance(self, tokens: float) -> None:
        self.tokens = tokens
        for awaited in list(self.waiting):
            if awaited <= tokens:
                self.waiting.pop(awaited).set()


def echo_stride(tracer: Tracer, prompt_tokens: int) -> int:
    """Says that one in so many positions of an echo is checked. It is odd, so they fall on every slot."""
    scores = prompt_tokens**2 / 2 * sum(mixer.heads for mixer in tracer.mixers)
    return int(scores // MAX_ECHO_SCORES) | 1


class Sender:
    def __init__(self, client: Client, tracer: Tracer, limits: Limits, salt: str | None = None) -> None:
        self.client = client
        self.tracer = tracer
        self.limits = limits
        self.salt = salt  # Keeps this check's blocks apart from what the server has cached before.
        self.labels = Labels(tracer.spec.tag)
        self.round_name = ""  # The server knows request 3 of the last round as this name and `x3`.
        self.loaded_adapters: dict[str, str] = {}  # By the names that the server knows.

    def body(self, request: TracerRequest, name: str) -> dict[str, Any]:
        body = {
            "model": self.client.endpoint.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "logprobs": self.limits.top_logprobs,
            "echo": request.echo,
            "stream": True,
        }
        if request.adapter:
            body["model"] = served_name(request.adapter)
        if not self.limits.takes_token_ids:
            body["prompt"] = " ".join(token_name(self.tracer.spec.tag, token) for token in request.prompt)
        if self.client.endpoint.vllm:
            body["request_id"] = name
        if self.limits.takes_salts and (self.salt or request.salt):
            body["cache_salt"] = (self.salt or "") + (request.salt or "")
        return body

    def cue(self, drawn: Round, index: int) -> dict[str, Any]:
        """Returns the field that tells our own scheduler when to admit and to drop a request."""
        request = drawn.requests[index]
        cue = {"round_name": self.round_name, "round_size": len(drawn.requests), "index": index}
        cue |= {name: getattr(request, name) for name in ("after_tokens", "cancel_after", "abandon_at", "evicts")}
        return {"vllm_xargs": {"kvharness_cue": json.dumps(cue | {"preempt_after": drawn.preempt_after})}}

    async def play(self, drawn: Round) -> list[Answer]:
        if failure := await self._load_adapters(drawn):
            return [Answer((), None, failure)] * len(drawn.requests)
        if drawn.reset_before:
            await self.client.reset_prefix_cache()
        if drawn.together and not self.limits.follows_cues:
            await self.client.fetch("/pause?mode=keep&clear_cache=false", {})
        self.round_name = uuid.uuid4().hex[:12]
        streams = list(map(_RawStream, drawn.requests))
        lead = _Lead()
        places = asyncio.Semaphore(len(streams) if self.limits.is_ours else self.limits.max_requests)

        sends = [asyncio.create_task(self._send(drawn, *each, lead, places)) for each in enumerate(streams)]
        refusals: list[str] = []

        async def send_and_check(index: int) -> Answer:
            stream = streams[index]
            sending = sends[index]
            if index and stream.request.abandon_at:
                await lead.has(stream.request.abandon_at)
                if sending.cancel():
                    await asyncio.wait([sending])
                    return Answer(())
            await asyncio.wait([sending])
            failure = refusals[0] if sending.cancelled() else sending.result()
            if failure and self.limits.follows_cues and not stream.labels:  # The others would wait for it for ever.
                refusals.append(failure)
                for other in sends:
                    other.cancel()
            return await asyncio.wrap_future(oracle_thread.submit(self._check, stream, failure))

        with ThreadPoolExecutor(1) as oracle_thread:  # It works while the round's other requests are served.
            checks = asyncio.gather(*map(send_and_check, range(len(streams))))
            answers, _ = await asyncio.gather(checks, self._steer(drawn, streams, lead))
        return answers

    async def _load_adapters(self, drawn: Round) -> str | None:
        """Loads the round's adapters on every server, and returns a failure if there is one."""
        for request in drawn.requests:
            if not request.adapter or request.adapter in self.loaded_adapters.values():
                continue
            name = served_name(request.adapter)
            path = str(adapter_folder(self.tracer, request.adapter))
            for server in self.client.servers:
                await server.fetch(UNLOAD_ROUTE, {"lora_name": name})
                if await server.fetch(LOAD_ROUTE, {"lora_name": name, "lora_path": path}) is None:
                    return f"the server did not load the LoRA adapter in {path}"
            self.loaded_adapters[name] = request.adapter
        return None

    async def _steer(self, drawn: Round, streams: list[_RawStream], lead: _Lead) -> None:
        """Does to the engine what the round asks for while its requests are in flight."""
        if self.limits.follows_cues:
            return
        if drawn.together:
            for stream in streams:
                await stream.arrived.wait()
            await self.client.fetch("/resume", {})
        if drawn.preempt_after:
            await lead.has(drawn.preempt_after)
            if self.limits.pair:  # vLLM cannot preempt while a load is under way.
                for stream in streams:
                    await stream.running.wait()
            await self.client.reset_prefix_cache(preempt=True)

    async def _send(
        self, drawn: Round, index: int, stream: _RawStream, lead: _Lead, places: asyncio.Semaphore
    ) -> str | None:
        """Sends a request when its turn has come, and returns its failure if it has one."""
        request = stream.request

        def on_token(_: float) -> None:
            if index == 0:
                lead.advance(stream.generated)
            if request.cancel_after and stream.generated >= request.cancel_after:
                raise _Cancelled

        try:
            body = self.body(request, f"{self.round_name}x{index}")
            if self.limits.follows_cues:
                body |= self.cue(drawn, index)
            elif index:
                await lead.has(request.after_tokens)
            async with places:
                with suppress(_Cancelled):
                    return (await self.client.send(body, stream, on_token, transit=request.transit)).error
            return None
        finally:
            stream.arrived.set()
            stream.running.set()
            if index == 0:
                lead.advance(float("inf"))

    def _check(self, stream: _RawStream, failure: str | None) -> Answer:
        request = stream.request
        if not stream.generated:
            return Answer((), None, failure, stream.declined)
        tokens = tuple(self.labels[str(label)] for label in stream.labels[stream.echoed :])
        prompt_tokens = len(request.prompt)
        tops = dict(enumerate(stream.tops[stream.echoed :], prompt_tokens - 1))
        # The first entry of an echo is the first token's own, which follows nothing.
        for position in range(0, stream.echoed - 1, echo_stride(self.tracer, prompt_tokens)):
            tops[position] = stream.tops[position + 1]
        oracle = adapted(self.tracer, request.adapter)
        try:
            errors = measure_errors(oracle, self.labels, request.prompt + tokens, prompt_tokens, tops)
        except UnusableAnswer as error:
            return Answer(tokens, None, failure or str(error), stream.declined or not failure)
        except (TypeError, AttributeError) as error:
            return Answer(tokens, None, failure or f"malformed logprobs: {error}")
        return Answer(tokens, errors, failure, stream.declined)
