"""Adds up checked requests: errors by place, conditions met, and cache hits that nothing explains."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from harness.core.trace import Coverage, ErrorMap, TracerRequest
from harness.tracer import conditions as c
from harness.tracer.limits import Limits
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import Tracer
from harness.tracer.schedule import Piece, context_conditions

KEPT_VICTIMS = 12


@dataclass(frozen=True)
class Victim:
    """A request with wrong steps. `one_token` marks the steps that were computed alone, as decode steps are."""

    request: TracerRequest
    errors: Errors
    pieces: Sequence[Piece]
    wrong: np.ndarray
    one_token: np.ndarray

    def piece_at(self, position: int) -> Piece | None:
        """The first that computed it. After a preemption its logprobs are not sent again."""
        return next((piece for piece in self.pieces if piece.start <= position < piece.end), None)


@dataclass(frozen=True, eq=False)
class CachedSequence:
    """A prompt and its answer. The engine computed them from position `first_computed` on."""

    key: object
    tokens: np.ndarray
    first_computed: int


class CachedPrefixes:
    """Every sequence so far. A tracer's keys do not depend on earlier tokens, so a false hit can give right logits.

    Nothing is ever dropped, so what a connector has kept is explained as well.
    """

    def __init__(self) -> None:
        self.sequences: dict[object, list[CachedSequence]] = defaultdict(list)

    def add(self, request: TracerRequest, answer: Sequence[int], pieces: Sequence[Piece]) -> CachedSequence:
        tokens = (*request.prompt, *answer)
        key = (request.salt, request.adapter, tokens[:2])
        first_computed = min((piece.start for piece in pieces), default=0)
        sequence = CachedSequence(key, np.array(tokens, np.int16), first_computed)
        self.sequences[key].append(sequence)
        return sequence

    def explains(self, sequence: CachedSequence, hit_tokens: int) -> bool:
        """Another request must have computed the end of the hit. Two with the same false hit explain nothing."""
        if hit_tokens < 2:
            return True
        hit = sequence.tokens[:hit_tokens]
        for other in self.sequences[sequence.key]:
            computed_its_end = other is not sequence and other.first_computed < hit_tokens
            if computed_its_end and np.array_equal(other.tokens[:hit_tokens], hit):
                return True
        return False


class Tally:
    def __init__(self, tracer: Tracer, limits: Limits, feature_conditions: Sequence[str] = ()) -> None:
        self.tracer = tracer
        self.conditions = [*c.all_conditions(limits), *feature_conditions]
        self.limits = limits
        self.requests = self.prefill_steps = self.decode_steps = self.wrong_steps = 0
        self.longest_context = self.widest_batch = 0
        self.largest_error = 0.0
        self.traced = False
        self.steps_by_conditions: Counter[frozenset[str]] = Counter()
        self.wrong_conditions: frozenset[str] | None = None
        self.wrong_by_phase: Counter[str] = Counter()
        self.wrong_contexts: list[int] = []
        self.nan = False
        self.victims: list[Victim] = []

        doublings = 2 ** np.arange(4, 25)
        self.context_edges = np.array([1, *doublings[doublings < limits.max_tokens], limits.max_tokens])
        # By prefill or decode, readout and context.
        self.largest = np.full((2, len(tracer.readouts), len(self.context_edges)), -1.0)

    def add(self, request: TracerRequest, errors: Errors, pieces: Sequence[Piece]) -> None:
        by_step = errors.by_step
        wrong = by_step > self.tracer.bound
        self.requests += 1
        self.decode_steps += int(errors.decodes.sum())
        self.prefill_steps += int((~errors.decodes).sum())
        self.largest_error = max(self.largest_error, float(by_step.max()))
        self.longest_context = max(self.longest_context, int(errors.positions[-1]) + 1)
        self.widest_batch = max([self.widest_batch, *(piece.width for piece in pieces)])
        self.traced |= bool(pieces)

        one_token = errors.decodes.copy()
        for row, conditions in enumerate(self._conditions(request, errors, pieces)):
            self.steps_by_conditions[conditions] += 1
            one_token[row] |= c.ONE_TOKEN_CHUNK in conditions
            if wrong[row]:
                self.wrong_conditions = conditions & (
                    conditions if self.wrong_conditions is None else self.wrong_conditions
                )
        self._map(errors, one_token)
        if wrong.any():
            self._add_victim(Victim(request, errors, pieces, wrong, one_token))

    def _add_victim(self, victim: Victim) -> None:
        self.wrong_steps += int(victim.wrong.sum())
        self.wrong_by_phase["decode"] += int((victim.wrong & victim.one_token).sum())
        self.wrong_by_phase["prefill"] += int((victim.wrong & ~victim.one_token).sum())
        contexts = [*self.wrong_contexts, *(victim.errors.positions[victim.wrong] + 1).tolist()]
        self.wrong_contexts = [min(contexts), max(contexts)]
        self.nan |= victim.errors.nan
        self.victims = sorted([*self.victims, victim], key=lambda each: -each.wrong.sum())[:KEPT_VICTIMS]

    def _conditions(self, request: TracerRequest, errors: Errors, pieces: Sequence[Piece]) -> Iterator[frozenset[str]]:
        of_request = set()
        # Sharing is read from the block tables. Some reuses must not hit; the others count if a hit occurred.
        if pieces and request.reuse == c.EVICTED:
            of_request |= set() if pieces[0].start else {c.EVICTED}
        elif pieces and request.reuse not in (None, c.SHARED) and (pieces[0].start or request.reuse in c.MUST_MISS):
            of_request.add(str(request.reuse))
        remaining = iter(pieces)
        piece = next(remaining, None)
        for position in errors.positions.tolist():
            while piece and piece.end <= position:
                piece = next(remaining, None)
            conditions = of_request | context_conditions(position + 1, self.limits)
            if position >= errors.prompt_tokens:
                conditions.add(c.DECODE)
            elif position < errors.prompt_tokens - 1:
                conditions.add(c.INSIDE_CHUNK)
            yield piece.conditions | conditions if piece else frozenset(conditions)

    def _map(self, errors: Errors, one_token: np.ndarray) -> None:
        readouts = self.tracer.readout_of_column[self.tracer.columns[errors.banks]]
        listed = ~np.isnan(errors.residuals)
        listed[:, 0] = False  # A bank's first token reads nothing.
        rows = np.nonzero(listed)[0]
        columns = np.searchsorted(self.context_edges, errors.positions + 1)
        np.maximum.at(
            self.largest, (one_token.astype(int)[rows], readouts[listed], columns[rows]), errors.by_logit[listed]
        )

    def error_map(self) -> ErrorMap:
        order = sorted(range(len(self.tracer.readouts)), key=lambda at: self.tracer.readouts[at].layer)

        def grid(phase: int) -> tuple[tuple[float | None, ...], ...]:
            rows = self.largest[phase, order].tolist()
            return tuple(tuple(None if error < 0 else float(f"{error:.3g}") for error in row) for row in rows)

        places = tuple((self.tracer.readouts[at].layer, self.tracer.readouts[at].group) for at in order)
        return ErrorMap(places, tuple(self.context_edges.tolist()), grid(0), grid(1))

    def unmet(self) -> set[frozenset[str]]:
        """The conditions, and the pairs of them, that no checked step has met."""
        wanted = c.all_pairs(self.limits) | {frozenset([condition]) for condition in self.conditions}
        return {each for each in wanted if not any(each <= conditions for conditions in self.steps_by_conditions)}

    def coverage(self) -> Coverage:
        counts = dict.fromkeys(self.conditions, 0)
        seen_pairs: set[frozenset[str]] = set()
        for conditions, steps in self.steps_by_conditions.items():
            seen_pairs.update(map(frozenset, combinations(conditions, 2)))
            for condition in conditions & counts.keys():
                counts[condition] += steps
        if not self.traced:
            return Coverage(False, counts)
        pairs = c.all_pairs(self.limits)
        missing = sorted((min(pair), max(pair)) for pair in pairs - seen_pairs)
        return Coverage(True, counts, len(pairs) - len(missing), tuple(missing))
