"""Draws prompts, requests and mixed rounds from a seed, within what the server takes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.core.trace import Round, TracerRequest
from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.tracer import conditions as c
from harness.tracer.limits import COMMON_BLOCK_TOKENS, Effort, Limits
from harness.tracer.model.adapter import adapted
from harness.tracer.model.oracle import Tracer

MAX_ECHO_TOKENS = 32_768
PREEMPT_AFTER_TOKENS = 3
REMEMBERED = 3

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """Says what a round is meant to bring about. The scheduler decides what really occurs."""

    width: int
    context: int
    reuse: str | None = None
    echo: bool = False
    staggered: bool = False
    cancel: bool = False
    preempt: bool = False


class Draws:
    """Holds all that a scenario draws from: the seed's stream, the limits, and what was sent before."""

    def __init__(self, seed: int, limits: Limits, effort: Effort, tracer: Tracer) -> None:
        self.rng = random.Random(seed)
        self.limits = limits
        self.effort = effort
        self.tracer = tracer
        self.steps = effort.decode_steps
        self.earlier: list[tuple[Tokens, Tokens]] = []  # The last round's longest prompts, and their answers.
        self.usable_options = set(limits.options)  # One that the server refuses is taken out.
        self.salts = 0
        self.adapter_versions: dict[str, int] = {}
        self.attempt = 0  # Counts how often scenarios were repeated for a condition that is still missing.

    def remember(self, requests: Sequence[TracerRequest], answers: Sequence[Tokens]) -> None:
        """Keeps the longest sequences of a round, to which later rounds come back."""
        unsalted = []
        for request, answer in zip(requests, answers, strict=True):
            if not request.salt:
                unsalted.append((request.prompt, answer))
        unsalted.sort(key=lambda pair: -len(pair[0]))
        self.earlier = unsalted[:REMEMBERED] or self.earlier

    def tokens(self, count: int) -> Tokens:
        return tuple(self.rng.choices(range(VOCABULARY_SIZE), k=count))

    def greedy_answer(self, request: TracerRequest, steps: int) -> Tokens:
        tracer = adapted(self.tracer, request.adapter)
        sequence = list(request.prompt)
        for _ in range(steps):
            exact = tracer.exact(np.array(sequence), np.array([len(sequence) - 1]))
            sequence.append(int(exact.banks[0] * BANK_SIZE + exact.logits[0].argmax()))
        return tuple(sequence[len(request.prompt) :])

    def salt(self) -> str:
        self.salts += 1
        return f"salt{self.salts}"

    def prompt(self, longest: int) -> Tokens:
        """Draws a prompt that half of the time ends next to the end of a block, a chunk or the window."""
        limits = self.limits
        length = self.rng.randint(max(longest // 2, 1), max(longest, 1))
        units = [*(limits.block_tokens or COMMON_BLOCK_TOKENS), limits.chunk_tokens, limits.window]
        unit = self.rng.choice(list(filter(None, units)))
        if self.rng.random() < 0.5 and longest >= unit:
            length = max(length // unit, 1) * unit + self.rng.choice((-3, -1, 0, 0, 1, 1))
        return self.tokens(max(length, 1))

    def request(self, prompt: Tokens, steps: int, echo: bool = False, **fields: Any) -> TracerRequest:
        """Makes a request that is cut to what the server takes.

        A decode server computes an echoed prompt itself, which would test no transfer. So a pair gets no echo.
        """
        limits = self.limits
        prompt = prompt[: limits.max_tokens - 1]
        request = TracerRequest(prompt, min(steps, limits.max_tokens - len(prompt)), **fields)
        if echo and not limits.pair:
            return self.echoed(request)
        return request

    def echoed(self, request: TracerRequest) -> TracerRequest:
        return replace(request, echo=self.limits.echoes and 1 < len(request.prompt) <= MAX_ECHO_TOKENS)

    def reusing(self, reuse: str, prompt: Tokens, answer: Tokens, steps: int) -> TracerRequest:
        """Makes a request that begins as another did."""
        rng = self.rng
        block = self.limits.block
        tail = self.tokens(rng.choice((1, 1, 2, rng.randint(3, 24))))
        in_whole_blocks = max(len(prompt) // block * block, 1)
        salt = None
        if reuse == c.FORKED:  # One token differs, anywhere in one of the last whole blocks.
            anywhere = rng.randrange(max(in_whole_blocks - 2 * block, 0), in_whole_blocks)
            place = rng.choice((in_whole_blocks - 1, anywhere))
            prompt = (*prompt[:place], (prompt[place] + 1) % VOCABULARY_SIZE, *prompt[place + 1 :], *tail)
        elif reuse == c.CONTINUED:
            prompt = prompt + answer + tail
        elif reuse == c.SPLICED and self.earlier:  # Both parts are cached, but not one after the other.
            other, _ = self.earlier[0]
            prompt = other[:block] + prompt[rng.choice((0, block, block)) :] + tail
        elif reuse == c.SALTED and self.limits.takes_salts:
            salt = self.salt()
        elif reuse != c.REPEATED:
            prompt = prompt[: rng.choice((len(prompt), in_whole_blocks))] + tail
        return self.request(prompt, steps, reuse=reuse, salt=salt)

    def round_of(self, recipe: Recipe) -> Round:
        """Draws a lead and its followers. Only a few of them are as long, unless they share its blocks."""
        limits = self.limits
        preempts = recipe.preempt and limits.can_preempt
        if preempts:  # A preemption may discard a prompt's logprobs, which is no fault of the cache.
            recipe = replace(recipe, echo=False)
        if recipe.reuse:
            recipe = replace(recipe, context=max(recipe.context, 2 * limits.block + 2))
        steps = self.steps
        if recipe.width > 32:
            steps = steps // 3 + 2

        prompt = self.prompt(min(recipe.context, limits.max_tokens - 2 * steps))
        lead = self.request(prompt, 2 * steps, echo=recipe.echo and recipe.width < 3 and not recipe.reuse)
        if recipe.width == 1 and recipe.reuse and self.earlier:
            lead = self.reusing(recipe.reuse, *self.rng.choice(self.earlier), steps)
        requests = [lead]
        for index in range(1, recipe.width):
            requests.append(self._follower(recipe, index, lead, steps))
        if preempts:
            return Round(tuple(requests), preempt_after=max(PREEMPT_AFTER_TOKENS, steps // 2))
        return Round(tuple(requests))

    def _follower(self, recipe: Recipe, index: int, lead: TracerRequest, steps: int) -> TracerRequest:
        rng = self.rng
        own_steps = rng.randint(steps // 2 + 1, steps + 1)
        if recipe.reuse and index % 4:
            source: tuple[Tokens, Tokens] = (lead.prompt, ())
            if recipe.reuse == c.CONTINUED and self.earlier:
                source = rng.choice(self.earlier)
            request = self.reusing(recipe.reuse if index < 8 else c.SHARED, *source, own_steps)
        else:
            longest = recipe.context
            if index >= 3:
                longest = min(longest, 1500 // recipe.width + 2)
            request = self.request(self.prompt(longest), own_steps, echo=recipe.echo and index < 6)

        if recipe.staggered:
            request = replace(request, after_tokens=rng.randint(1, steps // 2 + 1))
        elif request.reuse and index > 1:  # It waits until the lead's blocks are cached.
            request = replace(request, after_tokens=1)
        if recipe.cancel and index % 3 == 1:
            room = self.limits.max_tokens - len(request.prompt)
            request = replace(request, max_tokens=min(4 * steps, room), cancel_after=rng.randint(1, 3))
        return request
