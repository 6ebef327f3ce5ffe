"""Writes a tracer's requests as a server takes them, and collects the replies. A replay carries this file."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from harness.client.logprobs import listed_steps
from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE, BANKS
from harness.tracer.model.adapter import served_name
from harness.tracer.model.checkpoint import token_name
from harness.tracer.model.errors import Top

GRAMMAR_CYCLE = 3

Json = dict[str, Any]


def bank_at(request: TracerRequest, step: int) -> range:
    """Returns the tokens among which this step of the answer chooses, if nothing forces it out of its bank."""
    bank = (request.prompt[-1] // BANK_SIZE + 1 + step) % BANKS
    return range(bank * BANK_SIZE, (bank + 1) * BANK_SIZE)


def grammar_at(request: TracerRequest, step: int) -> list[int]:
    """Lists what a structured output allows at this step. No name among them begins with another of their bank."""
    tokens = bank_at(request, step)[step % GRAMMAR_CYCLE :: GRAMMAR_CYCLE]
    return [token for token in tokens if not 10 <= token < BANK_SIZE]


def _text(tag: str, tokens: tuple[int, ...]) -> str:
    return " ".join(token_name(tag, token) for token in tokens)


def _option_fields(request: TracerRequest, tag: str) -> Json:
    """Returns the options that were set, in the form that the API gives them."""
    options = request.options
    fields = options.changed()
    for name in ("no_logprobs", "logprobs", "messages", "text"):
        fields.pop(name, None)
    if options.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in options.logit_bias}
    if options.bad_words:
        fields["bad_words"] = [_text(tag, tokens) for tokens in options.bad_words]
    if options.stop:
        fields["stop"] = [token_name(tag, token) for token in options.stop]
    if options.min_tokens:
        fields["min_tokens"] = min(options.min_tokens, request.max_tokens)
    if options.repetition_detection:
        fields["repetition_detection"] = {"max_pattern_size": 1, "min_count": options.repetition_detection}
    if options.truncate_prompt_tokens:
        fields |= {"truncate_prompt_tokens": len(request.prompt), "truncation_side": "left"}
    if options.structured_outputs:  # It outlasts the answer, since the tracer has no token to end with.
        steps = []
        for step in range(request.max_tokens + 1):
            steps.append("(" + "|".join(token_name(tag, token) for token in grammar_at(request, step)) + ")")
        fields["structured_outputs"] = {"regex": "".join(steps)}
    return fields


def body_of(request: TracerRequest, tag: str, top_logprobs: int, takes_token_ids: bool) -> Json:
    """Returns the body without the fields that name the model, the salt and the request."""
    options = request.options
    prompt = request.prompt
    if options.truncate_prompt_tokens:
        prompt = (*prompt[-3:], *prompt)
    body: Json = {"max_tokens": request.max_tokens, "temperature": 0, "stream": True}
    if options.messages:
        body["messages"] = [{"role": "user", "content": _text(tag, prompt)}]
    elif takes_token_ids and not options.text:
        body |= {"prompt": prompt, "echo": request.echo}
    else:
        body |= {"prompt": _text(tag, prompt), "echo": request.echo}
    if options.asks_for_logprobs:
        count = top_logprobs if options.logprobs is None else min(options.logprobs, top_logprobs)
        count = len(options.logprob_token_ids) or count
        body |= {"logprobs": True, "top_logprobs": count} if options.messages else {"logprobs": count}
    if request.adapter:
        body["model"] = served_name(request.adapter)
    return body | _option_fields(request, tag)


def cue_of(drawn: Round, index: int, request: TracerRequest, round_name: str) -> Json:
    """Returns the field that tells our own scheduler when to admit and to drop a request: see plugin/cues.py."""
    cue: Json = {"round_name": round_name, "round_size": len(drawn.requests), "index": index, "n": request.options.n}
    for name in ("after_tokens", "cancel_after", "abandon_at", "evicts"):
        cue[name] = getattr(request, name)
    cue |= {"preempt_after": drawn.preempt_after, "exhaust_after": drawn.exhaust_after}
    return {"vllm_xargs": {"kvharness_cue": json.dumps(cue)}}


@dataclass
class Choice:
    """Holds one answer as it came. With an echo, its labels and logprobs begin with the prompt's."""

    labels: list[str] = field(default_factory=list)
    tops: list[Top] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


class Reply:
    """Collects the events of a stream, or the one reply to a request that was not streamed."""

    def __init__(self, request: TracerRequest) -> None:
        self.request = request
        self.echoed = len(request.prompt) if request.echo else 0
        self.choices: dict[int, Choice] = defaultdict(Choice)

    def generated(self, index: int = 0) -> int:
        choice = self.choices[index]
        if self.request.options.asks_for_logprobs:
            return max(len(choice.labels) - self.echoed, 0)
        return choice.text.count("_")  # Each token's name has one.

    def add(self, event: Json) -> None:
        for each in event.get("choices") or ():
            choice = self.choices[each["index"] if self.request.options.n > 1 else 0]
            choice.finish_reason = each.get("finish_reason") or choice.finish_reason
            message = each.get("delta") or each.get("message") or {}
            for text in (each.get("text"), message.get("reasoning"), message.get("content")):
                choice.text += text or ""
            for label, top in listed_steps(each.get("logprobs") or {}):
                choice.labels.append(label)
                choice.tops.append(top)

    def shortfall(self) -> str | None:
        """Says how the reply falls short of what was asked for. That is a failed request, and no wrong answer."""
        options = self.request.options
        asked = self.request.max_tokens
        for index in range(options.n):
            reason = self.choices[index].finish_reason
            tokens = self.generated(index)
            is_whole = reason == "length" and tokens == asked
            may_have_stopped = options.may_stop and reason in ("stop", "repetition") and tokens <= asked
            if not (is_whole or may_have_stopped):
                ending = f"ended with '{reason}'" if reason else "was cut"
                what = "the logprobs of " * options.asks_for_logprobs
                return f"the stream {ending} after {what}{tokens} of {asked} tokens"
        return None
