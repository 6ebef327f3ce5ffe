"""Sends a round of requests to a server, and holds each answer against the oracle."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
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

# Of the scores that the oracle computes for one echoed prompt. Past it, only a sample of the positions is checked.
MAX_ECHO_SCORES = 4e8


class _Cancelled(Exception):
    pass


class _RawStream(Stream):
    """Keeps every token with its top logprobs as they came. An echoed prompt arrives as one long line."""

    max_line_bytes = 2**27

    def __init__(self, request: TracerRequest) -> None:
        self.echoed = len(request.prompt) if request.echo else 0
        super().__init__(self.echoed + request.max_tokens, wants_logprobs=True)
        self.labels: list[str] = []
        self.tops: list[Top] = []

    def _add_step(self, token: str, top: dict[str, float]) -> None:
        self.labels.append(token)
        self.tops.append(top)

    @property
    def generated(self) -> int:
        return max(len(self.labels) - self.echoed, 0)

    def finish(self) -> Completion:
        if self.finish_reason != "length" or len(self.labels) != self.max_tokens:
            ending = f"ended with '{self.finish_reason}'" if self.finish_reason else "was cut"
            raise StreamError(
                f"the stream {ending} after the logprobs of {len(self.labels)} of {self.max_tokens} tokens"
            )
        return Completion()


@dataclass(frozen=True)
class Answer:
    """`errors` covers whatever arrived, also of a request that then failed."""

    tokens: tuple[int, ...]
    errors: Errors | None
    failure: str | None


class Sender:
    def __init__(self, client: Client, tracer: Tracer, limits: Limits, salt: str | None = None) -> None:
        """`salt` keeps this check's blocks apart from what a server has cached before."""
        self.client = client
        self.tracer = tracer
        self.limits = limits
        self.salt = salt
        self.labels = Labels(tracer.spec.tag)
        self.last_round_name = ""
        self.loaded_adapters: dict[str, str] = {}  # By the names that the server knows.

    def body(self, request: TracerRequest, name: str) -> dict[str, Any]:
        body = {
            "model": served_name(request.adapter) if request.adapter else self.client.endpoint.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "logprobs": self.limits.top_logprobs,
            "echo": request.echo,
            "stream": True,
        }
        if not self.limits.takes_token_ids:
            body["prompt"] = " ".join(token_name(self.tracer.spec.tag, token) for token in request.prompt)
        if self.client.endpoint.vllm:
            body["request_id"] = name
        if self.limits.takes_salts and (self.salt or request.salt):
            body["cache_salt"] = (self.salt or "") + (request.salt or "")
        return body

    async def _load_adapters(self, drawn: Round) -> str | None:
        """Returns a failure, if there is one."""
        for adapter in dict.fromkeys(request.adapter for request in drawn.requests if request.adapter):
            name = served_name(adapter)
            if self.loaded_adapters.get(name) != adapter:
                path = str(adapter_folder(self.tracer, adapter))
                await self.client.fetch(UNLOAD_ROUTE, {"lora_name": name})
                if await self.client.fetch(LOAD_ROUTE, {"lora_name": name, "lora_path": path}) is None:
                    return f"the server did not load the LoRA adapter in {path}"
                self.loaded_adapters[name] = adapter
        return None

    async def play(self, drawn: Round) -> list[Answer]:
        if failure := await self._load_adapters(drawn):
            return [Answer((), None, failure)] * len(drawn.requests)
        if drawn.reset_before:
            await self.client.reset_prefix_cache()
        self.last_round_name = name = uuid.uuid4().hex[:12]
        streams = [_RawStream(request) for request in drawn.requests]
        waits = {tokens or 0 for request in drawn.requests for tokens in (request.after_tokens, request.abandon_at)}
        waits.add(drawn.preempt_after or 0)
        reached = {tokens: asyncio.Event() for tokens in waits}  # By the first request.
        reached[0].set()
        open_requests = asyncio.Semaphore(len(streams) if self.limits.queues else self.limits.max_requests)

        async def send(index: int) -> str | None:
            request = drawn.requests[index]
            stream = streams[index]

            def on_token(_: float) -> None:
                if index == 0:
                    for tokens, event in reached.items():
                        if tokens <= stream.generated:
                            event.set()
                if request.cancel_after and stream.generated >= request.cancel_after:
                    raise _Cancelled

            if index:
                await reached[request.after_tokens].wait()
            try:
                async with open_requests:
                    with suppress(_Cancelled):
                        return (await self.client.send(self.body(request, f"{name}x{index}"), stream, on_token)).error
                return None
            finally:
                if index == 0:
                    for event in reached.values():
                        event.set()

        async def preempt() -> None:
            if drawn.preempt_after:
                await reached[drawn.preempt_after].wait()
                await self.client.reset_prefix_cache(preempt=True)

        async def send_and_check(index: int) -> Answer:
            sending = asyncio.create_task(send(index))
            if index and (abandon_at := drawn.requests[index].abandon_at):
                await reached[abandon_at].wait()
                if sending.cancel():
                    await asyncio.wait([sending])
                    return Answer((), None, None)
            failure = await sending
            check = partial(self._answer, drawn.requests[index], streams[index], failure)
            return await asyncio.get_running_loop().run_in_executor(oracle_thread, check)

        with ThreadPoolExecutor(1) as oracle_thread:  # It works while the round's other requests are served.
            checks = asyncio.gather(*map(send_and_check, range(len(streams))))
            answers, _ = await asyncio.gather(checks, preempt())
        return answers

    def _answer(self, request: TracerRequest, stream: _RawStream, failure: str | None) -> Answer:
        if not stream.generated:
            return Answer((), None, failure or "the server sent no logprobs")
        prompt_tokens = len(request.prompt)
        tokens = tuple(self.labels[str(label)] for label in stream.labels[stream.echoed :])
        # The first entry of an echo is the first token's own, which follows nothing.
        first_position = -1 if request.echo else prompt_tokens - 1
        tops = dict(enumerate(stream.tops, first_position))
        tops.pop(-1, None)
        for position in self._left_out(prompt_tokens) if request.echo else ():
            del tops[position]
        oracle = adapted(self.tracer, request.adapter)
        try:
            errors = measure_errors(oracle, self.labels, (*request.prompt, *tokens), prompt_tokens, tops)
        except (UnusableAnswer, TypeError, AttributeError) as error:
            return Answer(tokens, None, failure or str(error))
        return Answer(tokens, errors, failure)

    def _left_out(self, prompt_tokens: int) -> list[int]:
        """The stride is odd, so that the positions which stay fall on every slot of a block."""
        scores = prompt_tokens**2 / 2 * sum(mixer.heads for mixer in self.tracer.mixers)
        stride = int(scores // MAX_ECHO_SCORES) | 1
        return [position for position in range(prompt_tokens - 1) if position % stride]
