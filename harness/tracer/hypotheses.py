"""Tries mistakes near the right computation in the oracle, against one KV head's wrong logits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.kinds.attention import Attention
from harness.kinds.rounding import as_cached
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import LOGIT_NOISE, Readout, Tracer

MAX_TABLE_SIZE = 2**22
MIN_LOGITS, MAX_LOGITS = 48, 256
FITTING_SHARE = 0.95
# A fit counts if chance would give one less often than e to the minus this.
MIN_EVIDENCE_NATS = 7.0
SLACK = 1.5  # A wrong computation rounds differently from the right one.


@dataclass(frozen=True)
class Fit:
    description: str
    tokens: tuple[int, int] | None = None
    mistake: str = "other"  # As in Fault.


@dataclass(frozen=True)
class _Family:
    """Holds one kind of mistake. `logits` is [observed logits, variants], and `name` describes a variant."""

    logits: np.ndarray
    name: Callable[[int], Fit]


class Reads:
    """Holds some of a request's logits as weighted means over the context, in [logit, query head, token]."""

    def __init__(self, tracer: Tracer, readout: Readout, errors: Errors, steps: np.ndarray) -> None:
        mixer = tracer.mixers[readout.layer]
        assert isinstance(mixer, Attention)
        self.window = mixer.window
        self.rounds_weights = mixer.scales.weight_noise > 0
        self.is_repetitive = errors.is_repetitive
        columns = tracer.columns[errors.banks]
        signs = tracer.signs[errors.banks]
        usable = np.isin(columns, readout.columns) & (signs != 0) & ~np.isnan(errors.residuals) & steps[:, None]
        rows, slots = np.nonzero(usable)
        sequence = errors.sequence[:-1]
        heads = np.arange(mixer.heads)[readout.heads]
        most = np.clip(MAX_TABLE_SIZE // (len(heads) * len(sequence)), MIN_LOGITS, MAX_LOGITS)
        chosen = np.unique(np.linspace(0, len(rows) - 1, min(len(rows), most)).astype(int))
        rows, slots = rows[chosen], slots[chosen]

        self.positions = errors.positions[rows]
        self.exact = errors.logits[rows, slots]
        self.reported = self.exact + errors.residuals[rows, slots]
        self.noise = tracer.bound * np.hypot(errors.scales[rows, slots], LOGIT_NOISE * self.reported)

        distinct_positions, row_of_logit = np.unique(self.positions, return_inverse=True)
        scores = mixer.scores(sequence, distinct_positions, mixer.keys(sequence))[heads]
        self.scores = scores.transpose(1, 0, 2)[row_of_logit].astype(np.float64)
        terms = mixer.term_table[heads][:, sequence].transpose(2, 0, 1)
        self.terms = terms[np.searchsorted(readout.columns, columns[rows, slots])] * signs[rows, slots, None, None]
        self.age = self.positions[:, None, None] - np.arange(len(sequence))
        self.visible = (self.age >= 0) & (self.age < (self.window or len(sequence)))
        self.visible &= np.isfinite(self.scores).any(axis=1, keepdims=True)
        self.sinks = np.full(len(heads), -np.inf) if mixer.sinks is None else mixer.sinks[readout.heads]

        self.peak = np.where(self.visible, self.scores, -np.inf).max(axis=-1, keepdims=True)
        self.any_weight = np.exp(np.minimum(self.scores - self.peak, 200))  # Also of tokens out of sight.
        self.weight = self.any_weight * self.visible
        self.sink_weight = np.exp(np.minimum(self.sinks[:, None] - self.peak, 200))
        self.mass = self.weight.sum(axis=-1, keepdims=True)
        self.total = (self.weight * self.terms).sum(axis=-1, keepdims=True)

    def logits(self, total: np.ndarray, mass: np.ndarray) -> np.ndarray:
        return (total / np.maximum(mass + self.sink_weight, 1e-300)).sum(axis=1)

    def by_block(self, per_token: np.ndarray, block_tokens: int) -> np.ndarray:
        """Splits the last axis into [block, slot]."""
        padded = np.pad(per_token, ((0, 0), (0, 0), (0, -per_token.shape[-1] % block_tokens)))
        return padded.reshape(*padded.shape[:2], -1, block_tokens)

    def with_blocks_times(self, factor: float, block_tokens: int) -> np.ndarray:
        """Returns the logits if one block's weight is multiplied by `factor`, for each block."""
        total = self.by_block(self.weight * self.terms, block_tokens).sum(axis=-1)
        mass = self.by_block(self.weight, block_tokens).sum(axis=-1)
        return self.logits(self.total + (factor - 1) * total, self.mass + (factor - 1) * mass)

    def with_mask(self, visible: np.ndarray) -> np.ndarray:
        weight = self.any_weight * visible
        return self.logits((weight * self.terms).sum(axis=-1, keepdims=True), weight.sum(axis=-1, keepdims=True))

    def with_score_factor(self, factor: float) -> np.ndarray:
        scores = np.where(self.visible, self.scores * factor, -np.inf)
        peak = scores.max(axis=-1)
        weight = np.exp(scores - peak[..., None])
        sink_weight = np.exp(np.minimum(self.sinks - peak, 200))
        return ((weight * self.terms).sum(axis=-1) / (weight.sum(axis=-1) + sink_weight)).sum(axis=1)


def _newest_first(reads: Reads, per_token: np.ndarray) -> np.ndarray:
    """Indexes by a token's age in place of its position."""
    places = reads.age  # Age and position swap by the same formula.
    return np.take_along_axis(per_token, np.maximum(places, 0), axis=-1) * (places >= 0)


def _windows(reads: Reads) -> _Family:
    def name(variant: int) -> Fit:
        window = variant + 1
        if reads.window is None:
            return Fit(f"only the last {window} tokens are read")
        if window > reads.positions.max():
            return Fit(f"the window of {reads.window} is ignored")
        return Fit(f"a window of {window} in place of {reads.window}")

    total = _newest_first(reads, reads.any_weight * reads.terms).cumsum(axis=-1)
    return _Family(reads.logits(total, _newest_first(reads, reads.any_weight).cumsum(axis=-1)), name)


def _single(logits: np.ndarray, description: str, mistake: str = "other") -> _Family:
    return _Family(logits.reshape(-1, 1), lambda _: Fit(description, None, mistake))


def _scales(reads: Reads) -> Iterator[_Family]:
    ratios = reads.reported / np.where(np.abs(reads.exact) > 10 * reads.noise, reads.exact, np.nan)
    if not np.isnan(ratios).all():
        factor = float(np.nanmedian(ratios))
        if abs(factor) > 0.005:
            yield _single(factor * reads.exact, f"values scaled by {factor:.3g}")
        else:  # Any wrong address into a fresh pool reads zeros.
            yield _single(factor * reads.exact, "values are zero", "foreign")

    low, high = -3.0, 3.0  # Narrowed on the logarithm of the factor.
    for _ in range(4):
        grid = np.linspace(low, high, 13)
        losses = [_loss(reads, reads.with_score_factor(math.exp(point))[:, None])[0] for point in grid]
        best = float(grid[np.argmin(losses)])
        low, high = best - (grid[1] - grid[0]), best + (grid[1] - grid[0])
    yield _single(reads.with_score_factor(math.exp(best)), f"scores scaled by {math.exp(best):.3g}")


def _block_fit(block: int, block_tokens: int, what: str, mistake: str = "other") -> Fit:
    first = block * block_tokens
    return Fit(f"tokens {first}-{first + block_tokens - 1} {what}", (first, first + block_tokens - 1), mistake)


def _of_blocks(reads: Reads, size: int) -> Iterator[_Family]:
    blocks_back = reads.positions[:, None, None] // size - np.arange(reads.age.shape[-1]) // size
    if reads.window:  # In a short answer, this is the loss of one block too.
        whole_blocks = reads.with_mask(reads.visible & (blocks_back < -(-reads.window // size)))
        yield _single(whole_blocks, "the window's oldest block is lost where it is not aligned", "window edge")
    yield _Family(reads.with_blocks_times(0, size), lambda block: _block_fit(block, size, "are lost"))
    yield _Family(reads.with_blocks_times(2, size), lambda block: _block_fit(block, size, "are read twice"))

    total = reads.by_block(reads.weight * reads.terms, size).sum(axis=-2)
    mass = reads.by_block(reads.weight, size).sum(axis=-2)
    without_slot = reads.logits(reads.total - total, reads.mass - mass)
    yield _Family(without_slot, lambda slot: Fit(f"slot {slot} of every block of {size} tokens is lost"))

    yield _single(reads.with_mask(reads.visible & (blocks_back > 0)), f"the last block of {size} tokens is lost")


def _in_place_of(reads: Reads, block: int, size: int) -> Iterator[_Family]:
    """Yields the mistakes that put something known into one block's slots."""
    slots = reads.by_block(reads.visible, size)[:, :, block, None]
    total = (reads.by_block(reads.any_weight * reads.terms, size) * slots).sum(axis=-1)
    mass = (reads.by_block(reads.any_weight, size) * slots).sum(axis=-1)
    other_total = reads.total - total[..., block, None]
    other_mass = reads.mass - mass[..., block, None]

    def name(source: int) -> Fit:
        return _block_fit(block, size, f"are read from tokens {source * size}-{source * size + size - 1}", "foreign")

    yield _Family(reads.logits(other_total + total, other_mass + mass), name)
    zero_mass = slots.sum(axis=-1) * np.exp(np.minimum(-reads.peak, 200))
    yield _Family(
        reads.logits(other_total, other_mass + zero_mass), lambda _: _block_fit(block, size, "are zero", "foreign")
    )


def _lost_tokens(reads: Reads, what: str) -> _Family:
    return _Family(reads.with_blocks_times(0, 1), lambda token: Fit(f"token {token} {what}", (token, token)))


def _families(reads: Reads, block_sizes: Sequence[int]) -> Iterator[_Family]:
    """Yields every kind of mistake. The simpler of two that say the same comes first."""
    if reads.rounds_weights:
        largest_so_far = np.maximum(np.maximum.accumulate(reads.weight, axis=-1), 1e-30)  # As in an online softmax.
        in_fp8 = (as_cached(reads.weight, "fp8", largest_so_far) * reads.terms).sum(axis=-1, keepdims=True)
        yield _single(reads.logits(in_fp8, reads.mass), "small attention weights underflow in fp8")
    if reads.is_repetitive:  # Any mistake that loses one of its few other tokens would fit.
        yield _lost_tokens(reads, "is lost, and perhaps more")
        return
    yield _windows(reads)
    yield from _scales(reads)
    if np.isfinite(reads.sinks).any():
        yield _single((reads.total / reads.mass).sum(axis=1), "the sinks are ignored")
    yield _single(reads.with_mask(reads.visible | (reads.age == -1)), "the causal mask lets the next token through")
    yield _lost_tokens(reads, "is lost")

    by_age = _newest_first(reads, reads.weight)
    without_age = reads.logits(reads.total - _newest_first(reads, reads.weight * reads.terms), reads.mass - by_age)
    yield _Family(without_age, lambda age: Fit(f"the token {age} back is lost" if age else "the current token is lost"))
    for size in block_sizes:
        yield from _of_blocks(reads, size)
    first_tokens = reads.logits((reads.weight * reads.terms).cumsum(axis=-1), reads.weight.cumsum(axis=-1))
    yield _Family(first_tokens, lambda last: Fit(f"only the first {last + 1} tokens are read", None, "truncated"))
    for size in block_sizes:
        for block in np.argsort(-foreign_block_evidence(reads, size))[:3].tolist():
            yield from _in_place_of(reads, block, size)


def _loss(reads: Reads, logits: np.ndarray) -> np.ndarray:
    return np.log1p(np.square(np.clip((logits - reads.reported[:, None]) / reads.noise[:, None], -1e9, 1e9))).sum(
        axis=0
    )


def exact_fit(reads: Reads, block_sizes: Sequence[int]) -> Fit | None:
    """Returns the first mistake that gives the reported logits to within rounding, where chance would not."""
    surprise = np.log(np.maximum(np.abs(reads.reported - reads.exact) / (SLACK * reads.noise), 1))
    for family in _families(reads, block_sizes):
        best = int(np.argmin(np.nan_to_num(_loss(reads, family.logits), nan=np.inf)))
        fits = np.abs(family.logits[:, best] - reads.reported) <= SLACK * reads.noise
        convincing = surprise[fits].sum() >= MIN_EVIDENCE_NATS + math.log(family.logits.shape[1])
        if convincing and fits.mean() >= FITTING_SHARE and surprise[fits].sum() >= FITTING_SHARE * surprise.sum():
            return family.name(best)
    return None


def foreign_block_evidence(reads: Reads, block_tokens: int) -> np.ndarray:
    """Says in nats, for each block, how much likelier the logits are if that block holds unknown contents.

    Its own share of each logit is then missing, and another of the usual size is there instead.
    """
    missing_share = reads.with_blocks_times(0, block_tokens) - reads.exact[:, None]
    in_sight = reads.by_block(reads.visible, block_tokens).max(axis=-1)[:, 0]
    usual_size = np.nanmedian(np.where(in_sight, np.abs(missing_share), np.nan), axis=1)
    spread = np.hypot(usual_size, reads.noise / 4)[:, None]
    residual = (reads.reported - reads.exact)[:, None]
    evidence = np.log1p(np.square(residual / spread)) - np.log1p(np.square((residual - missing_share) / spread))
    unexplained = ~in_sight & (np.abs(residual) > reads.noise[:, None])
    return np.where(unexplained, -3, evidence).sum(axis=0)
