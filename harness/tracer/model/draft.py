"""Computes the logits of a tracer's draft model, and how far a drafted token is from the best one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.kinds.attention import Attention
from harness.kinds.draft import Draft
from harness.kinds.tokens import BANK_SIZE, next_bank
from harness.tracer.model.errors import GROSS_ERROR
from harness.tracer.model.oracle import Exact, Tracer

# The copied layer has only a share of the target's logits. It repeats those so faintly in the others' places.
FAINT = 0.25

Chain = tuple[int, Sequence[int]]  # The length of a context, and the tokens that were drafted after it.


class Drafter:
    def __init__(self, tracer: Tracer, draft: Draft) -> None:
        self.tracer = tracer
        self.draft = draft
        copied = tracer.mixers[draft.layer]
        assert isinstance(copied, Attention)
        self.mixer = replace(copied, sinks=None)
        self.mixer.readout = copied.readout
        self.readouts = [readout for readout in tracer.readouts if readout.layer == draft.layer]

        # Each written dimension of the draft is one of the copied layer's, times a weight.
        own = np.sort(np.concatenate([readout.columns for readout in self.readouts]))
        self.sources = np.resize(own, tracer.write_size)
        self.sources[own] = own
        self.weights = np.full(tracer.write_size, FAINT)
        self.weights[own] = 1

    def exact(self, sequence: np.ndarray, chains: Sequence[Chain]) -> list[Exact]:
        """Returns for each chain the logits from which its drafts are chosen, each given the drafts before it."""
        of_sequence = self.draft.slots(sequence)
        of_drafts = []
        for context, drafts in chains:
            of_drafts.append(self.draft.drafted_slots(sequence[:context], np.array(drafts[:-1], int)))
        # Every slot is a token of its own to the mixer, which then projects each of them only once.
        mixer = replace(self.mixer, inputs=np.concatenate([of_sequence, *of_drafts]))
        mixer.readout = self.mixer.readout

        exacts = []
        first_row = len(of_sequence)
        for context, drafts in chains:
            filled = context - (len(sequence) - len(of_sequence))
            rows = np.append(np.arange(filled), first_row + np.arange(len(drafts) - 1))
            first_row += len(drafts) - 1
            shares, variances = mixer.written(rows, np.arange(filled - 1, len(rows)))
            banks = next_bank(np.array([sequence[context - 1], *drafts[:-1]]))
            written = self._by_column(shares) * self.weights
            exacts.append(self.tracer.exact_from(banks, written, self._by_column(variances) * self.weights**2))
        return exacts

    def _by_column(self, by_head: np.ndarray) -> np.ndarray:
        columns = np.zeros((by_head.shape[1], self.tracer.write_size))
        for readout in self.readouts:
            columns[:, readout.columns] = by_head[readout.heads].sum(axis=0)
        return columns[:, self.sources]


def draft_errors(exact: Exact, drafts: Sequence[int]) -> np.ndarray:
    """Says how far each draft's logit is below the highest, in units of their rounding noise."""
    rows = np.arange(len(drafts))
    banks, chosen = np.divmod(drafts, BANK_SIZE)
    best = exact.logits.argmax(axis=1)
    gaps = exact.logits[rows, best] - exact.logits[rows, chosen]
    errors = gaps / np.hypot(exact.scales[rows, best], exact.scales[rows, chosen])
    return np.where(banks == exact.banks, errors, GROSS_ERROR)
