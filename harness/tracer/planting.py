"""Prompts that hold the start of their own answer, so that an engine which drafts by n-grams drafts right."""

import random

import numpy as np

from harness.kinds.tokens import BANK_SIZE, VOCABULARY_SIZE
from harness.tracer.model.oracle import Tracer

MAX_ORACLE_STEPS = 100


def next_token(tracer: Tracer, sequence: list[int]) -> int:
    exact = tracer.exact(np.array(sequence), np.array([len(sequence) - 1]))
    return int(exact.banks[0] * BANK_SIZE + exact.logits[0].argmax())


def room_needed(lookup_tokens: int, right: int) -> int:
    return 2 * lookup_tokens + right


def planted(tracer: Tracer, rng: random.Random, prompt: tuple[int, ...], lookup_tokens: int, right: int) -> list[int]:
    """The prompt begins with its own last tokens, and then the first `right` tokens of its answer.

    What is planted moves the answer, so it is planted again until that settles. If it never does, fewer are right.
    """
    tail = prompt[len(prompt) - lookup_tokens + 1 :]
    tokens = [*tail, *prompt[len(tail) :]]
    for attempt in range(1, MAX_ORACLE_STEPS // right + 2):
        before = list(tokens)
        answer: list[int] = []
        for place in range(len(tail), len(tail) + right):
            answer.append(next_token(tracer, tokens + answer))
            tokens[place] = answer[-1]
        if tokens == before:
            break
        if attempt % 3 == 0:  # It may be going round in a circle.
            tokens[rng.randrange(len(tail) + right, len(tokens) - len(tail))] = rng.randrange(VOCABULARY_SIZE)
    return tokens
