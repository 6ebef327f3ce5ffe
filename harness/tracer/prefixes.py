"""Holds the scheduler's prefix-cache hits against the sequences that were really sent.

A tracer's keys do not depend on earlier tokens, so a false hit can give right logits.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from harness.core.trace import TracerRequest

MIN_KEPT_TOKENS = 4_000_000
KEPT_LONGEST_CONTEXTS = 64
SEQUENCE_OVERHEAD_TOKENS = 200  # What a sequence costs in memory besides its tokens.


@dataclass(eq=False)
class CachedSequence:
    """Holds a prompt and its answer. The tokens from `known_from` on are known to have been computed."""

    key: object
    tokens: np.ndarray
    known_from: int


class CachedPrefixes:
    """Remembers the latest sequences, which reach much further back than the workload ever returns.

    Salted ones are counted apart, since a pool fill sends any number of them before older prompts return.
    """

    def __init__(self, max_tokens: int) -> None:
        self.most_tokens = max(MIN_KEPT_TOKENS, KEPT_LONGEST_CONTEXTS * max_tokens)
        self.by_start: dict[object, deque[CachedSequence]] = defaultdict(deque)
        self.by_age: dict[bool, deque[CachedSequence]] = {False: deque(), True: deque()}
        self.kept_tokens = {False: 0, True: 0}

    def add(self, request: TracerRequest, answer: tuple[int, ...], hit_tokens: int) -> CachedSequence:
        tokens = request.prompt + answer
        sequence = CachedSequence((request.salt, request.adapter, tokens[:2]), np.array(tokens, np.int16), hit_tokens)
        salted = bool(request.salt)
        self.by_start[sequence.key].append(sequence)
        self.by_age[salted].append(sequence)
        self.kept_tokens[salted] += len(tokens) + SEQUENCE_OVERHEAD_TOKENS
        return sequence

    def explain(self, sequence: CachedSequence) -> bool:
        """Says whether another request computed the end of its hit. Two with one false hit explain nothing."""
        hit = sequence.tokens[: sequence.known_from]
        if len(hit) < 2:
            return True
        for other in self.by_start[sequence.key]:
            if other.known_from < len(hit) and np.array_equal(other.tokens[: len(hit)], hit):
                sequence.known_from = 0  # It now stands for the other, which is forgotten sooner.
                return True
        return False

    def shared_lengths(self, request: TracerRequest, tokens: np.ndarray) -> list[int]:
        """Says of each remembered sequence that begins as these tokens do after how many it parts from them."""
        lengths = []
        for other in self.by_start[request.salt, request.adapter, tuple(tokens[:2].tolist())]:
            both = min(len(tokens), len(other.tokens))
            lengths.append(int(np.cumprod(tokens[:both] == other.tokens[:both]).sum()))
        return lengths

    def forget_oldest(self) -> None:
        for salted, sequences in self.by_age.items():
            while self.kept_tokens[salted] > self.most_tokens:
                oldest = sequences.popleft()
                self.kept_tokens[salted] -= len(oldest.tokens) + SEQUENCE_OVERHEAD_TOKENS
                self.by_start[oldest.key].popleft()
                if not self.by_start[oldest.key]:
                    del self.by_start[oldest.key]
