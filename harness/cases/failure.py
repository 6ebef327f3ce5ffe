"""Describes a failure as one engine showed it, whichever model that engine served."""

import math
from dataclasses import dataclass
from enum import StrEnum

from harness.core.evidence import Geometry, Step
from harness.core.trace import Round, TracerRequest
from harness.util.text import count

NAMED_REQUESTS = 20

Rounds = tuple[Round, ...]


class Symptom(StrEnum):
    """Names what went wrong. Where an engine shows several, the first of these is followed."""

    WRONG = "wrong logits"
    FALSE_HIT = "false prefix hit"
    CRASH = "crash"
    WRONG_DRAFT = "wrong draft"


@dataclass(frozen=True)
class Failure:
    """Holds rounds of requests up to the one that went wrong.

    The victim is that request's place in the last round, and `position` is that of the input of its wrong step.
    """

    symptom: Symptom
    rounds: Rounds
    victim: int
    position: int
    answer: tuple[int, ...]
    geometry: Geometry
    fresh: bool = True  # The engine had served nothing but these rounds.
    prompt: str = ""  # The victim's, as text.
    expected: tuple[Step, ...] = ()  # Both end with the wrong step.
    actual: tuple[Step, ...] = ()
    conditions: frozenset[str] = frozenset()  # What the scheduler did with any of the requests.
    in_one_token_chunk: bool = False  # The error map counts such a step of a prefill as a decode.
    on_recycled_blocks: bool = False
    highest_block: int = 0
    cached_tokens: int = 0  # Of the victim's prompt.
    in_flight: tuple[TracerRequest, ...] = ()  # At a crash.

    @property
    def request(self) -> TracerRequest:
        return self.rounds[-1].requests[self.victim]

    @property
    def requests(self) -> list[TracerRequest]:
        return requests_of(self.rounds)

    @property
    def context(self) -> int:
        """Counts the tokens that the wrong step read, its own input included."""
        return self.position + 1

    @property
    def phase(self) -> str:
        return "decode" if self.context > len(self.request.prompt) else "prefill"

    @property
    def is_lone(self) -> bool:
        return self.rounds == (Round((self.request,)),)


def requests_of(rounds: Rounds) -> list[TracerRequest]:
    return [request for each in rounds for request in each.requests]


def prompt_tokens(rounds: Rounds) -> int:
    return sum(len(request.prompt) for request in requests_of(rounds))


def blocks_taken(rounds: Rounds, block_tokens: int) -> int:
    """Counts the blocks that these rounds take in one cache group if they share none."""
    return sum(math.ceil((len(request.prompt) + request.max_tokens) / block_tokens) for request in requests_of(rounds))


def _request_in_words(request: TracerRequest) -> str:
    words = f"a prompt of {count(len(request.prompt), 'token')} with an answer of {request.max_tokens}"
    if request.echo:
        words += ", and prompt logprobs"
    if options := request.options.changed():
        words += f", and {', '.join(options)}"
    if request.adapter:
        words += ", under a LoRA adapter"
    if request.cancel_after or request.abandon_at:
        words += ", cancelled"
    return words


def requests_in_flight(crash: Failure) -> tuple[str, ...]:
    longest_first = sorted(crash.in_flight, key=lambda request: -len(request.prompt))
    named = [_request_in_words(request) for request in longest_first[:NAMED_REQUESTS]]
    if len(longest_first) > NAMED_REQUESTS:
        named.append(f"{len(longest_first) - NAMED_REQUESTS} more")
    return tuple(named)


def _options_of_others(last: Round, victim: int) -> list[str]:
    names: dict[str, object] = {}
    for index, request in enumerate(last.requests):
        if index != victim:
            names |= request.options.changed()
    return list(names)


def failure_in_words(failure: Failure) -> str:
    """Says in one sentence what was sent, what came before it, and what went wrong."""
    earlier = failure.rounds[:-1]
    last = failure.rounds[-1]
    parts = [f"a prompt of {count(len(failure.request.prompt), 'token')}"]
    if options := failure.request.options.changed():
        parts[0] += f" ({', '.join(options)})"
    if len(last.requests) > 1:
        parts.append(f"with {count(len(last.requests) - 1, 'other request')}")
        if options_of_others := _options_of_others(last, failure.victim):
            parts[-1] += f" ({', '.join(options_of_others)})"
    elif not earlier:
        parts.append("alone")
    if last.preempt_after:
        parts.append("preempted")
    if last.exhaust_after:
        parts.append("out of blocks")
    if last.idle_s:
        parts.append(f"after {last.idle_s:g} idle seconds")
    if calls := [route for each in failure.rounds for route in each.calls]:
        parts.append(f"with calls of {' and '.join(dict.fromkeys(calls))}")
    if earlier:
        requests = count(len(requests_of(earlier)), "earlier request")
        parts.append(f"after {requests} of {count(prompt_tokens(earlier), 'token')} in all")

    outcomes = {
        Symptom.WRONG: f"is wrong at a context of {failure.context:,}",
        Symptom.FALSE_HIT: f"gets {failure.cached_tokens} tokens from the cache",
        Symptom.CRASH: "ends the engine",
        Symptom.WRONG_DRAFT: f"gets a wrong draft at a context of {failure.context:,}",
    }
    parts.append(outcomes[failure.symptom])
    if earlier and failure.highest_block:
        parts.append(f"with block ids up to {failure.highest_block:,} in use")
    if not failure.fresh:
        parts.append("on a server that had served other requests before")
    return ", ".join(parts)
