"""Collects the server-sent events of one completion into a record."""

import json
import math
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from harness.client.logprobs import listed_steps
from harness.core.evidence import Completion, Step, letters
from harness.util.files import digest

KEPT_STEPS = 2048
MAX_LINE_BYTES = 2 * 2**20
IMPOSSIBLE_LOGPROB = -9999.0  # What vLLM sends in place of minus infinity.
# A proxy may cut tokens into several events, so only a stream far past max_tokens is taken to have run away.
RUNAWAY_FACTOR = 4
RUNAWAY_EXTRA_TOKENS = 32

_TOKEN_IDS = TypeAdapter(list[int])


@dataclass(frozen=True)
class Ending:
    """Holds the endings that the client applies itself. As in lm-eval, `stops` count only after the reasoning."""

    stops: tuple[str, ...] = ()
    think_end_token: str | None = None

    def divide(self, text: str, reasoning: str, cut_short: bool) -> tuple[str, str]:
        """Returns the reasoning and the answer. `reasoning` is what the server sent in a field of its own."""
        token = self.think_end_token
        if token and token in text:
            answer = text.rpartition(token)[2].lstrip()
        elif reasoning:
            answer = text.lstrip()
        elif token and (cut_short or text.lstrip().startswith(token.replace("/", ""))):
            answer = ""
        else:
            answer = text
        return reasoning + text.removesuffix(answer), answer

    def before_stop(self, answer: str) -> str:
        for stop in self.stops:
            answer = answer.partition(stop)[0]
        return answer

    def is_reached(self, text: str, reasoning: str, new_chars: int) -> bool:
        """Says whether the last `new_chars` of a growing text completed a stop string in its answer."""
        if not any(stop in text[-(new_chars + len(stop)) :] for stop in self.stops):
            return False
        _, answer = self.divide(text, reasoning, cut_short=True)
        return self.before_stop(answer) != answer


NO_ENDING = Ending()


class StreamError(Exception):
    pass


def _decode(data: bytes) -> Any:
    try:
        return from_json(data)  # Faster than json.loads, which counts when timing hundreds of streams.
    except ValueError:  # It refuses half of a surrogate pair, which a token may be.
        return json.loads(data)


class Stream:
    max_line_bytes = MAX_LINE_BYTES

    def __init__(self, max_tokens: int, wants_logprobs: bool, ending: Ending = NO_ENDING, chat: bool = False) -> None:
        self.max_tokens = max_tokens
        self.wants_logprobs = wants_logprobs
        self.ending = ending
        self.chat = chat
        self.text: str | None = None
        self.reasoning = ""
        self.prompt_ids: list[int] = []
        self.hung_up = False  # At a stop string that the server was not given.
        self.steps: list[Step] = []
        self.token_ids: list[int] = []
        self.token_events = 0
        self.usage: dict[str, int] = {}
        self.finish_reason: str | None = None
        self.nan = False
        self.done = False
        self.unfinished_line = b""

    def opened(self, status: int) -> None:
        """Is told the HTTP status as soon as the answering server's headers arrive."""

    def feed(self, received: bytes) -> int:
        """Returns how many events with a token these bytes completed."""
        *lines, self.unfinished_line = (self.unfinished_line + received).split(b"\n")
        if len(self.unfinished_line) > self.max_line_bytes:
            raise StreamError(f"malformed reply: a line of more than {self.max_line_bytes // 2**20} MiB")
        events_before = self.token_events
        for line in lines:
            if self.hung_up or not line.startswith(b"data:"):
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
        delta = choice.get("delta") or {}
        text = delta.get("content") if self.chat else choice.get("text")
        reasoning = delta.get("reasoning") or delta.get("reasoning_content")
        if text is not None:
            self.text = (self.text or "") + text
        if reasoning:
            self.reasoning += reasoning
        self.prompt_ids = self.prompt_ids or event.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
        self.token_ids += choice.get("token_ids") or ()
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        listed = list(listed_steps(choice["logprobs"])) if choice.get("logprobs") else []
        for token, top in listed:
            self._add_step(token, top)
        if text and self.ending.stops and self.ending.is_reached(self.text or "", self.reasoning, len(text)):
            self._hang_up()
        return bool(text or reasoning or choice.get("token_ids") or listed)

    def _hang_up(self) -> None:
        self.hung_up = True
        self.done = True
        self.finish_reason = self.finish_reason or "stop"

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
        """Compares letters, not tokens: some servers list neither an end token nor the pieces of a character."""
        if not (self.wants_logprobs and text):
            return False
        if not self.steps:
            return True
        if len(self.steps) == self.usage.get("completion_tokens"):
            return False
        listed = "".join(step.token for step in self.steps)
        return len(letters(text)) > len(letters(listed))

    def _steps_within(self, text: str) -> list[Step]:
        """Drops the steps that ran on past the end of `text`, whose number is a matter of timing."""
        letters_left = len(letters(text))
        for position, step in enumerate(self.steps):
            if letters_left < 0:
                return self.steps[:position]
            letters_left -= len(letters(step.token))
        return self.steps

    def _checked_text(self) -> str:
        if self.finish_reason is None:
            raise StreamError("the stream was cut before the answer ended")
        if self.finish_reason in ("abort", "error", "content_filter"):
            raise StreamError(f"the server ended the request with '{self.finish_reason}'")
        still_reasoning = self.reasoning or (self.chat and self.finish_reason == "length")
        if self.text is None and not still_reasoning:
            raise StreamError("the server sent null in place of text")
        return self.text or ""

    def finish(self) -> Completion:
        text = self._checked_text()
        output_tokens = len(self.token_ids) or len(self.steps)
        if self.hung_up:
            output_tokens = output_tokens or self.token_events
        else:
            output_tokens = self._usage("completion_tokens", output_tokens)
        if self.token_ids and output_tokens != len(self.token_ids):
            raise StreamError(f"{len(self.token_ids)} tokens arrived of {output_tokens} generated")
        if self.finish_reason == "length" and not (output_tokens or text or self.reasoning):
            raise StreamError("the stream carried no token")

        reasoning, whole_answer = self.ending.divide(text, self.reasoning, self.finish_reason == "length")
        answer = self.ending.before_stop(whole_answer)
        stopped_here = answer != whole_answer
        steps = self._steps_within(reasoning + answer) if stopped_here else self.steps
        steps = steps[:KEPT_STEPS]
        return Completion(
            text=answer,
            steps=tuple(steps),
            token_ids=tuple(_TOKEN_IDS.validate_python(self.token_ids[: len(steps)], strict=True)),
            prompt_tokens=self._usage("prompt_tokens", len(self.prompt_ids)),
            output_tokens=output_tokens,
            finish_reason="stop" if stopped_here else str(self.finish_reason),
            nan=self.nan,
            lacks_logprobs=self._lacks_logprobs(reasoning + answer),
            reasoning=reasoning,
            chat=self.chat,
            prompt_digest=digest(self.prompt_ids) if self.chat and self.prompt_ids else "",
        )
