"""Holds a draft model's tokens against the oracle. A broken draft cache changes no answer, so nothing else sees it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from harness.core.trace import Drafts, TracerRequest
from harness.kinds.draft import Head
from harness.kinds.tokens import VOCABULARY_SIZE
from harness.tracer import conditions as c
from harness.tracer.limits import Limits
from harness.tracer.model.draft import Drafter, draft_errors
from harness.tracer.prefixes import CachedPrefixes
from harness.tracer.schedule import Piece
from harness.tracer.tally import pieces_by_position


class DraftCheck:
    """Counts the drafts that were checked and those that were wrong, by the conditions under which they were made."""

    def __init__(self, drafter: Drafter, limits: Limits, prefixes: CachedPrefixes) -> None:
        self.drafter = drafter
        self.block = min(limits.block_tokens or (limits.block,))
        self.prefixes = prefixes
        self.checked = 0
        self.largest_error = 0.0
        self.by_condition: Counter[str] = Counter()
        self.wrong_contexts: list[int] = []
        self.wrong_by_condition: Counter[str] = Counter()
        self.unjudged_requests = 0

    def add(self, request: TracerRequest, answer: tuple[int, ...], pieces: Sequence[Piece]) -> Counter[str]:
        """Checks a request's drafts, and counts its steps under the conditions of a draft model."""
        sequence = np.array(request.prompt + answer)
        steps = list(self._verifying_steps(len(sequence), pieces))
        if not steps or request.options.alters_logits or request.options.may_stop:  # Such drafts need not be greedy.
            return Counter()
        if self._may_have_another_slot(request, sequence, pieces):
            self.unjudged_requests += 1
            return Counter()
        of_request = {c.DRAFT_CHECKED}
        if any(piece.conditions & {c.LATER_CHUNK, c.AFTER_HIT, c.PREEMPTED} for piece in pieces):
            of_request.add(c.DRAFT_OVER_PARTS)
        chains = [(step.start + 1, np.clip(step.drafts, 0, VOCABULARY_SIZE - 1).tolist()) for _, step in steps]
        for (drafting, step), exact in zip(steps, self.drafter.exact(sequence, chains), strict=True):
            errors = draft_errors(exact, step.drafts)
            self.largest_error = max(self.largest_error, float(errors.max()))
            for index, error in enumerate(errors):
                place = c.LATER_DRAFT if index else c.FIRST_DRAFT
                is_wrong = error > self.drafter.tracer.bound
                self._count(step.start + 1 + index, drafting.conditions | of_request | {place}, is_wrong)
                if is_wrong:  # The drafts after it may only follow from it.
                    break
            if _is_miscounted(sequence, step):
                self._count(step.start + 1, step.conditions | {c.DRAFT_CHECKED, c.MISCOUNTED}, is_wrong=True)
        return Counter(dict.fromkeys(of_request, len(steps)))

    def _count(self, context: int, conditions: frozenset[str], is_wrong: bool) -> None:
        self.checked += 1
        self.by_condition.update(conditions)
        if is_wrong:
            self.wrong_contexts.append(context)
            self.wrong_by_condition.update(conditions)

    def _verifying_steps(self, tokens: int, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Piece]]:
        """Yields each step that verified drafts, after the step that made them. A preemption may drop either."""
        kept = pieces_by_position(pieces)
        for drafting, step in pairwise(pieces):
            if not (step.drafts and drafting.sampled and step.start < tokens):
                continue
            if step.start == 1 and self.drafter.draft.hides_first_token:  # Such a draft has no token to go on from.
                continue
            if kept.get(drafting.end - 1) is drafting and kept.get(step.end - 1) is step:
                yield drafting, step

    def _may_have_another_slot(self, request: TracerRequest, sequence: np.ndarray, pieces: Sequence[Piece]) -> bool:
        """Says whether a cached block of this request may have been filled by one that then went on differently.

        The last slot of a block holds the next block's first token, but vLLM's hash of the block leaves that out.
        It guards against this only for the last block of a hit, by requiring that the next block is cached too.
        """
        hit = max((piece.start for piece in pieces if c.AFTER_HIT in piece.conditions), default=0)
        if not hit or not isinstance(self.drafter.draft, Head):
            return False
        shared = self.prefixes.shared_lengths(request, sequence)
        is_preempted = any(c.PREEMPTED in piece.conditions for piece in pieces)
        next_is_cached = is_preempted or sum(length > hit for length in shared) > 1  # One of them is its own.
        last_in_doubt = hit if next_is_cached else hit - 1
        return any(length % self.block == 0 and length <= last_in_doubt for length in shared)

    def summary(self) -> Drafts:
        wrong = len(self.wrong_contexts)
        conditions = []
        for condition, count in sorted(self.wrong_by_condition.items()):
            if count == wrong and self.by_condition[condition] < self.checked:
                conditions.append(condition)
        contexts = (min(self.wrong_contexts, default=0), max(self.wrong_contexts, default=0))
        return Drafts(self.checked, wrong, self.largest_error, contexts, tuple(conditions))


def _is_miscounted(sequence: np.ndarray, step: Piece) -> bool:
    """Says whether the step accepted other drafts than those with which the answer went on."""
    planned = 0
    for draft in step.drafts:
        position = step.start + 1 + planned
        if position >= len(sequence):  # The answer ended first.
            return False
        if draft != sequence[position]:
            break
        planned += 1
    return bool(step.sampled) and step.sampled != planned + 1
