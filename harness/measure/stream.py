"""The server-sent events of one completion, collected into a record."""

import json
import math
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from harness.core.evidence import Completion, Step, letters

KEPT_STEPS = 2048
MAX_LINE_BYTES = 2 * 2**20
IMPOSSIBLE_LOGPROB = -9999.0  # What vLLM sends in place of minus infinity.
# A proxy may cut tokens into several events, so only a stream far past max_tokens is taken to have run away.
RUNAWAY_FACTOR = 4
RUNAWAY_EXTRA_TOKENS = 32

_TOKEN_IDS = TypeAdapter(list[int])


class StreamError(Exception):
    pass


def _decode(data: bytes) -> Any:
    try:
        return from_json(data)  # Faster than json.loads, which counts when timing hundreds of streams.
    except ValueError:  # It refuses half of a surrogate pair, which a token may be.
        return json.loads(data)


class Stream:
    max_line_bytes = MAX_LINE_BYTES

    def __init__(self, max_tokens: int, wants_logprobs: bool) -> None:
        self.max_tokens = max_tokens
        self.wants_logprobs = wants_logprobs
        self.text: str | None = None
        self.steps: list[Step] = []
        self.token_ids: list[int] = []
        self.token_events = 0
        self.usage: dict[str, int] = {}
        self.finish_reason: str | None = None
        self.nan = False
        self.done = False
        self.unfinished_line = b""

    def feed(self, received: bytes) -> int:
        """Returns how many events with a token these bytes completed."""
        *lines, self.unfinished_line = (self.unfinished_line + received).split(b"\n")
        if len(self.unfinished_line) > self.max_line_bytes:
            raise StreamError(f"malformed reply: a line of more than {self.max_line_bytes // 2**20} MiB")
        events_before = self.token_events
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            data = line[len("data:") :].strip()
            if data == b"[DONE]":
                self.done = True
            elif data:
                self.token_events += self._add_event(_decode(data))
        self._check_length()
        return self.token_events - events_before

    def _check_length(self) -> None:
        tokens = len(self.token_ids) or len(self.steps)
        ran_away = self.token_events > RUNAWAY_FACTOR * self.max_tokens + RUNAWAY_EXTRA_TOKENS
        if ran_away or tokens > self.max_tokens + RUNAWAY_EXTRA_TOKENS:
            raise StreamError(f"the stream ran past max_tokens={self.max_tokens}")

    def _add_event(self, event: dict[str, Any]) -> bool:
        """Returns whether the event carried a token."""
        if event.get("error"):
            raise StreamError(f"error event: {event['error']}")
        self.usage = event.get("usage") or self.usage
        if not event.get("choices"):
            return False
        choice = event["choices"][0]
        if choice.get("text") is not None:
            self.text = (self.text or "") + choice["text"]
        self.token_ids += choice.get("token_ids") or ()
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("tokens") or ()
        tops = logprobs.get("top_logprobs") or [None] * len(tokens)
        for token, top in zip(tokens, tops, strict=True):
            self._add_step(token, top or {})
        return bool(choice.get("text") or choice.get("token_ids") or tokens)

    def _add_step(self, token: str, top: dict[str, float]) -> None:
        if not isinstance(token, str):
            raise StreamError(f"malformed reply: the token {token!r} is not text")
        if any(logprob is None or not logprob < math.inf for logprob in top.values()):
            self.nan = True
            top = {}  # The rest of such a list is no measurement either.
        self.steps.append(Step(token, {label: max(logprob, IMPOSSIBLE_LOGPROB) for label, logprob in top.items()}))

    def _usage(self, name: str, default: int) -> int:
        count = self.usage.get(name)
        return default if count is None else int(count)

    def _lacks_logprobs(self, text: str) -> bool:
        """Letters are counted, not tokens: some servers list neither an end token nor the pieces of a character."""
        if not (self.wants_logprobs and text):
            return False
        listed = "".join(step.token for step in self.steps)
        return not self.steps or len(letters(text)) > len(letters(listed))

    def finish(self) -> Completion:
        if self.finish_reason is None:
            raise StreamError("the stream was cut before the answer ended")
        if self.finish_reason in ("abort", "error"):
            raise StreamError(f"the server ended the request with '{self.finish_reason}'")
        if self.text is None:
            raise StreamError("the server sent null in place of text")
        output_tokens = self._usage("completion_tokens", len(self.token_ids) or len(self.steps))
        if self.token_ids and output_tokens != len(self.token_ids):
            raise StreamError(f"{len(self.token_ids)} tokens arrived of {output_tokens} generated")
        if self.finish_reason == "length" and not (output_tokens or self.text):
            raise StreamError("the stream carried no token")
        steps = tuple(self.steps[:KEPT_STEPS])
        return Completion(
            text=self.text,
            steps=steps,
            token_ids=tuple(_TOKEN_IDS.validate_python(self.token_ids[: len(steps)], strict=True)),
            prompt_tokens=self._usage("prompt_tokens", 0),
            output_tokens=output_tokens,
            finish_reason=str(self.finish_reason),
            nan=self.nan,
            lacks_logprobs=self._lacks_logprobs(self.text),
        )
