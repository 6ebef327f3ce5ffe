"""Sends a round of requests to a server, and holds each answer against the oracle."""

import asyncio
import json
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from harness.client.http import Client
from harness.client.stream import Stream, StreamError
from harness.core.evidence import Completion
from harness.core.trace import CALLS_AFTER_TOKENS, Options, Round, TracerRequest
from harness.tracer.choices import judge_reply, with_seeds_judged
from harness.tracer.folder import adapter_folder
from harness.tracer.limits import Limits
from harness.tracer.model.adapter import LOAD_ROUTE, UNLOAD_ROUTE, served_name
from harness.tracer.model.errors import Errors, Labels, UnusableAnswer
from harness.tracer.model.oracle import Tracer
from harness.tracer.protocol import Reply, body_of, cue_of

REFUSALS = (400, 413, 422)
# Python's words for NaN in JSON. vLLM sends them under HTTP 400 if an answer that is not streamed holds one.
NAN_IN_ANSWER = "Out of range float values are not JSON compliant"


@dataclass(frozen=True)
class Answer:
    """Holds what came back for a request. `errors` covers whatever arrived, even if it then failed."""

    tokens: tuple[int, ...]
    errors: Errors | None = None
    failure: str | None = None
    # The failure is one of a working server: it refused the request, or answered with less than was asked for.
    declined: bool = False
    refused_options: bool = False  # So the request was sent again without them, and this answers that.


class _Cancelled(Exception):
    pass


class _RawStream(Stream):
    """Hands the events of a stream to a Reply, or the whole body if the request is not streamed."""

    max_line_bytes = 2**27  # An echoed prompt arrives as one line.

    def __init__(self, request: TracerRequest) -> None:
        self.arrived = asyncio.Event()
        self.running = asyncio.Event()  # It has a token, or has ended.
        self.refused_options = False
        self.begin(request)

    def begin(self, request: TracerRequest) -> None:
        self.request = request
        self.reply = Reply(request)
        self.refused = False
        self.declined = False
        self.held_nan = False
        most_events = request.options.n * (self.reply.echoed + request.max_tokens)
        super().__init__(most_events, wants_logprobs=True, chat=request.options.messages)

    def opened(self, status: int) -> None:
        self.refused = status in REFUSALS
        self.arrived.set()

    def feed(self, received: bytes) -> int:
        if self.request.options.stream:
            return super().feed(received)
        self.unfinished_line += received
        if len(self.unfinished_line) > self.max_line_bytes:
            raise StreamError("malformed reply: it has no end")
        return 0

    def _add_event(self, event: dict[str, Any]) -> bool:
        if error := event.get("error"):
            if isinstance(error, dict) and not self.token_events:  # SGLang's scheduler refuses under HTTP 200.
                self.refused = not str(error.get("code")).startswith("5")
            raise StreamError(f"error event: {error}")
        self.reply.add(event)
        if self.reply.generated():
            self.running.set()
        return bool(event.get("choices"))

    def finish(self) -> Completion:
        if not self.request.options.stream:
            self.token_events += self._add_event(json.loads(self.unfinished_line))
        if self.reply.shortfall() is None:
            return Completion()
        choice = self.reply.choices[0]
        is_empty = self.done and not choice.labels and choice.finish_reason != "error"
        self.declined = choice.finish_reason == "length" or is_empty
        error = StreamError(self.reply.shortfall())
        if self.declined and len(choice.labels) == self.request.max_tokens:
            self.reply.echoed = 0  # It ignores `echo`.
        raise error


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


class Sender:
    def __init__(self, client: Client, tracer: Tracer, limits: Limits, salt: str | None = None) -> None:
        self.client = client
        self.tracer = tracer
        self.limits = limits
        self.salt = salt  # Keeps this check's blocks apart from what the server has cached before.
        self.labels = Labels(tracer.spec.tag)
        self.round_name = ""  # The server knows request 3 of the last round as this name and `x3`.
        self.calls_were_answered = False  # Those of the last round.
        self.loaded_adapters: dict[str, str] = {}  # By the names that the server knows.

    def body(self, request: TracerRequest, name: str) -> dict[str, Any]:
        body = {"model": self.client.endpoint.model}
        body |= body_of(request, self.tracer.spec.tag, self.limits.top_logprobs, self.limits.takes_token_ids)
        if self.client.endpoint.vllm and not request.options.use_beam_search:  # Its steps are many requests.
            body["request_id"] = name
        if self.limits.takes_salts and (self.salt or request.salt):
            body["cache_salt"] = (self.salt or "") + (request.salt or "")
        return body

    def _is_cued(self, drawn: Round) -> bool:
        return self.limits.follows_cues and drawn.takes_cues

    async def play(self, drawn: Round) -> list[Answer]:
        if failure := await self._load_adapters(drawn):
            return [Answer((), None, failure)] * len(drawn.requests)
        if drawn.reset_before:
            await self.client.reset_prefix_cache()
        await asyncio.sleep(drawn.idle_s)
        if drawn.together and not self._is_cued(drawn):
            await self.client.fetch("/pause?mode=keep&clear_cache=false", {})
        self.round_name = uuid.uuid4().hex[:12]
        streams = list(map(_RawStream, drawn.requests))
        lead = _Lead()
        places = asyncio.Semaphore(len(streams) if self.limits.is_ours else self.limits.max_requests)
        sends = [asyncio.create_task(self._send(drawn, *each, lead, places)) for each in enumerate(streams)]
        early_failures: list[str] = []

        async def check_when_sent(index: int) -> Answer:
            stream = streams[index]
            sending = sends[index]
            if index and stream.request.abandon_at:
                await lead.has(stream.request.abandon_at)
                if sending.cancel():
                    await asyncio.wait([sending])
                    return Answer(())
            await asyncio.wait([sending])
            failure = early_failures[0] if sending.cancelled() else sending.result()
            has_run = stream.token_events or stream.held_nan
            if failure and self._is_cued(drawn) and not has_run:  # The others would wait for it for ever.
                early_failures.append(failure)
                for other in sends:
                    other.cancel()
            return await asyncio.wrap_future(oracle_thread.submit(self._check, stream, failure))

        with ThreadPoolExecutor(1) as oracle_thread:  # It works while the round's other requests are served.
            checks = asyncio.gather(*map(check_when_sent, range(len(streams))))
            answers, _ = await asyncio.gather(checks, self._steer(drawn, streams, lead))
        judged = with_seeds_judged([stream.request for stream in streams], [answer.errors for answer in answers])
        return [replace(answer, errors=errors) for answer, errors in zip(answers, judged, strict=True)]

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
        if drawn.calls:
            await lead.has(CALLS_AFTER_TOKENS)
            replies = [await self.client.fetch(route, {}) for route in drawn.calls]
            self.calls_were_answered = None not in replies
        if self._is_cued(drawn):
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
        try:
            if index and not self._is_cued(drawn):
                await lead.has(stream.request.after_tokens)
            async with places:
                failure = await self._post(drawn, index, stream, lead)
                if failure and NAN_IN_ANSWER in failure:
                    stream.held_nan = True
                    stream.refused = False
                if stream.refused and stream.request.options.changed():
                    stream.refused_options = True
                    stream.begin(replace(stream.request, options=Options()))
                    failure = await self._post(drawn, index, stream, lead)
            return failure
        finally:
            stream.arrived.set()
            stream.running.set()
            if index == 0:
                lead.advance(float("inf"))

    async def _post(self, drawn: Round, index: int, stream: _RawStream, lead: _Lead) -> str | None:
        request = stream.request

        def on_token(_: float) -> None:
            if index == 0:
                lead.advance(stream.reply.generated())
            if request.cancel_after and stream.reply.generated() >= request.cancel_after:
                raise _Cancelled

        body = self.body(request, f"{self.round_name}x{index}")
        if self._is_cued(drawn):
            body |= cue_of(drawn, index, request, self.round_name)
        with suppress(_Cancelled):
            return (await self.client.send(body, stream, on_token, transit=request.transit)).error
        return None

    def _check(self, stream: _RawStream, failure: str | None) -> Answer:
        answer = Answer((), None, failure, stream.refused or stream.declined, stream.refused_options)
        try:
            errors = judge_reply(self.tracer, self.labels, stream.reply)
        except UnusableAnswer as error:
            answer = replace(answer, failure=failure or str(error), declined=answer.declined or not failure)
        except (TypeError, AttributeError) as error:
            answer = replace(answer, failure=failure or f"malformed logprobs: {error}", declined=False)
        else:
            return replace(answer, tokens=errors.answer, errors=errors) if errors else answer
        labels = stream.reply.choices[0].labels[stream.reply.echoed :]
        return replace(answer, tokens=tuple(self.labels[str(label)] for label in labels))
