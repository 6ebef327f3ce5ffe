"""Adds up checked requests: their errors by place, and the conditions that their steps met."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from harness.core.trace import Coverage, ErrorMap, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.limits import Limits
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.schedule import Piece

KEPT_VICTIMS = 12


@dataclass(frozen=True)
class Victim:
    """Holds a request with wrong steps. `one_token` marks those that were computed alone, as in decode."""

    request: TracerRequest
    errors: Errors
    pieces: Sequence[Piece]
    wrong: np.ndarray
    one_token: np.ndarray


def pieces_by_position(pieces: Sequence[Piece]) -> dict[int, Piece]:
    """Finds the piece whose logprobs were sent for each position.

    That is the last that sampled there, since a preemption drops the step in flight. For a prompt it is the first.
    """
    by_position = {}
    for piece in reversed(pieces):
        by_position.update(dict.fromkeys(range(piece.start, piece.end), piece))
    for piece in pieces:
        by_position.update(dict.fromkeys(range(piece.end - piece.sampled, piece.end), piece))
    return by_position


def _reuse_conditions(request: TracerRequest, pieces: Sequence[Piece]) -> set[str]:
    """Counts a reuse if it hit, or if it must not hit. Sharing is read from the block tables instead."""
    if not pieces or request.reuse is None or request.reuse == c.SHARED:
        return set()
    has_hit = pieces[0].start > 0
    if request.reuse == c.EVICTED:
        return set(c.holding({c.EVICTED: not has_hit}))
    return set(c.holding({request.reuse: has_hit or request.reuse in c.MUST_MISS}))


class Tally:
    def __init__(self, tracer: Tracer, limits: Limits) -> None:
        self.tracer = tracer
        self.limits = limits
        self.requests = 0
        self.prefill_steps = 0
        self.decode_steps = 0
        self.longest_context = 0
        self.widest_batch = 0
        self.largest_error = 0.0
        self.rounded_to = ""  # The precision of the server's logprobs, if they are rounded.
        self.imprecise_steps = 0
        self.steps_by_condition: Counter[str] = Counter()
        self.seen_pairs: set[frozenset[str]] = set()

        self.wrong_steps = 0
        self.wrong_conditions: frozenset[str] | None = None  # Those that every wrong step met.
        self.wrong_by_phase: Counter[str] = Counter()
        self.wrong_contexts: list[int] = []  # The shortest and the longest.
        self.nan = False
        self.wrong_tokens: list[str] = []
        self.victims: list[Victim] = []

        doublings = 2 ** np.arange(4, 25)
        self.context_edges = np.array([1, *doublings[doublings < limits.max_tokens], limits.max_tokens])
        # By prefill or decode, readout and context.
        self.largest = np.full((2, len(tracer.readouts), len(self.context_edges)), -1.0)

    def add(self, request: TracerRequest, errors: Errors, pieces: Sequence[Piece], of_round: Collection[str]) -> None:
        by_step = errors.by_step
        wrong = by_step > self.tracer.bound
        self.requests += 1
        self.rounded_to = self.rounded_to or errors.rounded_to
        self.imprecise_steps += errors.imprecise_steps
        self.decode_steps += int(errors.decodes.sum())
        self.prefill_steps += int((~errors.decodes).sum())
        self.largest_error = max(self.largest_error, float(by_step.max()))
        self.longest_context = max(self.longest_context, int(errors.positions[-1]) + 1)
        for piece in pieces:
            self.widest_batch = max(self.widest_batch, piece.width)

        lasting = _reuse_conditions(request, pieces).union(of_round, c.of_options(request.options))
        by_row = list(self._step_conditions(errors, pieces, lasting))
        for conditions, steps in Counter(by_row).items():
            self.steps_by_condition.update(dict.fromkeys(conditions, steps))
            self.seen_pairs.update(map(frozenset, combinations(conditions, 2)))
        one_token = errors.decodes | [c.ONE_TOKEN_CHUNK in conditions for conditions in by_row]
        self._map(errors, one_token)
        if wrong.any():
            self._add_victim(Victim(request, errors, pieces, wrong, one_token), by_row)

    def _step_conditions(self, errors: Errors, pieces: Sequence[Piece], lasting: set[str]) -> Iterator[frozenset[str]]:
        limits = self.limits
        by_position = pieces_by_position(pieces)
        long_context = c.long_context(limits)
        least_context = c.least_context(limits)
        of_layers = self.tracer.conditions(errors.sequence, errors.positions)
        for row, position in enumerate(errors.positions.tolist()):
            context = position + 1
            holds = {
                c.band(c.CONTEXTS, context): True,
                c.ONE_TOKEN: context == 1,
                c.ONE_TOKEN_PROMPT: errors.prompt_tokens == 1,
                c.LONGEST: context >= limits.max_tokens - 1,
                long_context: context >= least_context,
                c.BEYOND_WINDOW: limits.window and context > limits.window,
                c.DECODE: context > errors.prompt_tokens,
                c.INSIDE_CHUNK: context < errors.prompt_tokens,
            }
            for name, by_row in of_layers.items():
                holds[name] = by_row[row]
            conditions = frozenset(c.holding(holds)) | lasting
            if position in by_position:
                conditions |= by_position[position].conditions
            yield conditions

    def _add_victim(self, victim: Victim, conditions_by_row: list[frozenset[str]]) -> None:
        for row in np.flatnonzero(victim.wrong):
            if self.wrong_conditions is None:
                self.wrong_conditions = conditions_by_row[row]
            self.wrong_conditions &= conditions_by_row[row]
        self.wrong_steps += int(victim.wrong.sum())
        self.wrong_by_phase["decode"] += int((victim.wrong & victim.one_token).sum())
        self.wrong_by_phase["prefill"] += int((victim.wrong & ~victim.one_token).sum())
        contexts = self.wrong_contexts + (victim.errors.positions[victim.wrong] + 1).tolist()
        self.wrong_contexts = [min(contexts), max(contexts)]
        self.nan |= victim.errors.nan
        if victim.errors.wrong_token:
            self.wrong_tokens.append(f"{victim.errors.wrong_token} ({', '.join(victim.request.options.changed())})")
        self.victims = sorted([*self.victims, victim], key=lambda each: -each.wrong.sum())[:KEPT_VICTIMS]

    def _map(self, errors: Errors, one_token: np.ndarray) -> None:
        readouts = self.tracer.readout_of_column[self.tracer.columns[errors.banks]]
        listed = ~np.isnan(errors.residuals)
        listed[:, 0] = False  # A bank's first token reads nothing.
        rows = np.nonzero(listed)[0]
        columns = np.searchsorted(self.context_edges, errors.positions + 1)
        places = (one_token.astype(int)[rows], readouts[listed], np.minimum(columns, len(self.context_edges) - 1)[rows])
        np.maximum.at(self.largest, places, errors.by_logit[listed])

    def error_map(self) -> ErrorMap:
        readouts = self.tracer.readouts
        order = sorted(range(len(readouts)), key=lambda index: readouts[index].layer)
        places = tuple((readouts[index].layer, readouts[index].group) for index in order)
        prefill, decode = self.largest[:, order].tolist()
        contexts = tuple(self.context_edges.tolist())
        return ErrorMap(places, contexts, tuple(map(_rounded, prefill)), tuple(map(_rounded, decode)))

    def missing(self) -> list[str]:
        """Returns the required conditions that no checked step has met."""
        return [condition for condition in c.required(self.limits) if not self.steps_by_condition[condition]]

    def unmet(self) -> set[frozenset[str]]:
        """Returns the conditions, and the pairs of them, that no checked step has met."""
        unmet = c.all_pairs(self.limits) - self.seen_pairs
        for condition in c.all_conditions(self.limits):
            if not self.steps_by_condition[condition]:
                unmet.add(frozenset([condition]))
        return unmet

    def coverage(self, steps_lost: bool = False) -> Coverage:
        required = tuple(c.required(self.limits))
        counts = {}
        for condition in (*c.all_conditions(self.limits), *required):
            counts[condition] = self.steps_by_condition[condition]
        if steps_lost or not self.widest_batch:
            return Coverage(False, counts, required=required, steps_lost=steps_lost)
        pairs = c.all_pairs(self.limits)
        missing = sorted((min(pair), max(pair)) for pair in pairs - self.seen_pairs)
        return Coverage(True, counts, len(pairs) - len(missing), tuple(missing), required)


def _rounded(errors: list[float]) -> tuple[float | None, ...]:
    return tuple(None if error < 0 else float(f"{error:.3g}") for error in errors)
