"""Holds a server's logprobs against the oracle, along the server's own tokens."""

import hashlib
import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from harness.kinds.tokens import BANK_SIZE, BANKS, VOCABULARY_SIZE, next_bank
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.precision import float16_sum_allowance

GROSS_ERROR = 100.0  # Stands for an error that has no size, such as NaN.
MIN_LISTED = 2
MEMO_STEPS = 200_000
SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8}
COARSEST_STEP = 0.01
CERTAIN_LOGPROB = 1e-3
MAX_ROUNDED_LOGPROB = 100.0
MAX_DECIMALS = 4  # Finer rounding is far below every bound.
TOKEN_LABEL = re.compile(r"\W*(?:t(?P<tag>[0-9a-f]{4})_|token_id:)(?P<id>\d{1,9})")

Top = Mapping[str, float | None] | None
Logits = tuple[np.ndarray, np.ndarray, np.ndarray]  # The banks, logits and scales of an Exact.


class NotThisTracer(Exception):
    """The server answers with another model's tokens."""


class UnusableAnswer(Exception):
    pass


class Labels(dict[str, int]):
    """Finds token ids by the names that a server gives them."""

    def __init__(self, tag: str) -> None:
        self.tag = tag

    def __missing__(self, label: str) -> int:
        parts = TOKEN_LABEL.fullmatch(label)
        if not parts or parts["tag"] not in (None, self.tag) or int(parts["id"]) >= VOCABULARY_SIZE:
            raise NotThisTracer(f"it answers with the token {label[:40]!r}, which this tracer does not have")
        self[label] = int(parts["id"])
        return self[label]


@dataclass(frozen=True)
class Errors:
    """Has one row for each checked step, whose input is the token at `positions`. Other axes are the bank's tokens.

    `residuals` is reported minus exact, and NaN for a token that was not listed. `gross` marks steps whose logprobs are
    NaN, list another bank's token without cause, or rank another token above the one that was chosen.
    """

    sequence: np.ndarray
    prompt_tokens: int
    positions: np.ndarray
    banks: np.ndarray
    logits: np.ndarray
    residuals: np.ndarray
    scales: np.ndarray
    gross: np.ndarray
    nan: bool
    rounded_to: str = ""  # The precision of the logprobs, where it is less than float32's.
    imprecise_steps: int = 0  # They are within the bound only since `scales` allow for sums in float16.
    wrong_token: str = ""  # Why the first token that its request does not allow is wrong. Its step is gross.

    @property
    def answer(self) -> tuple[int, ...]:
        return tuple(self.sequence[self.prompt_tokens :].tolist())

    @property
    def by_logit(self) -> np.ndarray:
        return np.minimum(np.nan_to_num(np.abs(self.residuals) / self.scales), GROSS_ERROR)

    @property
    def by_step(self) -> np.ndarray:
        return np.where(self.gross, GROSS_ERROR, self.by_logit.max(axis=1))

    @property
    def is_repetitive(self) -> bool:
        """Says whether most of a long sequence is one token, as around needles."""
        return np.bincount(self.sequence).max() > max(len(self.sequence) // 2, BANKS)

    @property
    def decodes(self) -> np.ndarray:
        return self.positions >= self.prompt_tokens


class _Memo:
    """Keeps a tracer's latest logits, since a workload repeats prompts and a grid repeats its workload."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.kept: OrderedDict[bytes, Logits] = OrderedDict()
        self.steps = 0

    def logits(self, tokens: np.ndarray, positions: np.ndarray) -> Logits:
        key = hashlib.sha256(tokens[: positions[-1] + 1].tobytes() + positions.tobytes()).digest()
        if key not in self.kept:
            exact = self.tracer.exact(tokens, positions)
            self.kept[key] = exact.banks, exact.logits, exact.scales
            self.steps += len(positions)
        self.kept.move_to_end(key)
        found = self.kept[key]
        while self.steps > MEMO_STEPS:
            _, (banks, _, _) = self.kept.popitem(last=False)
            self.steps -= len(banks)
        return found


_memo_of = lru_cache(maxsize=4)(_Memo)


def _exact_logits(tracer: Tracer, tokens: np.ndarray, positions: np.ndarray, prompt_tokens: int) -> Logits:
    """Asks for an echoed prompt apart from its answer, in which two healthy engines may differ."""
    in_prompt = positions < prompt_tokens - 1
    parts = []
    for part in (positions[in_prompt], positions[~in_prompt]):
        if len(part):
            parts.append(_memo_of(tracer).logits(tokens, part))
    banks, logits, scales = map(np.concatenate, zip(*parts, strict=True))
    return banks, logits, scales


def _rounding(reported: np.ndarray) -> tuple[str, float, float]:
    """Finds the precision that all these logprobs have. Returns its name, and its relative and absolute step.

    A step that is certain of one token is left out, since its logprobs are as round as its logits.
    """
    is_certain = (reported > -CERTAIN_LOGPROB).any(axis=1, keepdims=True)
    logprobs = reported[(reported > -MAX_ROUNDED_LOGPROB) & ~is_certain]
    name = ""
    relative = absolute = 0.0
    if not len(logprobs):
        return name, relative, absolute
    for decimals in range(MAX_DECIMALS, -1, -1):
        if np.allclose(logprobs, logprobs.round(decimals), rtol=0, atol=1e-12):
            absolute = 10.0**-decimals
            name = f"steps of {absolute:g}"
    if absolute > COARSEST_STEP and len(logprobs) >= BANK_SIZE:  # Fewer may be so round by chance.
        raise UnusableAnswer(f"the server rounds its logprobs to {name}")
    significands, _ = np.frexp(logprobs)
    for dtype, bits in SIGNIFICANT_BITS.items():
        if not (np.ldexp(significands, bits) % 1).any():
            relative = 2.0 ** (1 - bits)
            name = dtype
    return name, relative, absolute


def _anchored(
    reported: np.ndarray, logits: np.ndarray, scales: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Takes the constant by which logprobs differ from logits from an anchor: the listed token with the least noise.

    Returns the residuals, the anchors, and how much of each residual the logprobs' rounding `steps` can explain.
    """
    anchors = np.where(np.isnan(reported), np.inf, scales).argmin(axis=-1, keepdims=True)
    residuals = reported - logits
    residuals -= np.take_along_axis(residuals, anchors, axis=-1)
    return residuals, anchors, np.maximum(steps, np.take_along_axis(steps, anchors, axis=-1))


def _is_off(
    listed: Mapping[int, float], ranks: int, logits: np.ndarray, scales: np.ndarray, bound: float, steps: np.ndarray
) -> bool:
    """Says whether logprobs differ from the whole vocabulary's logits, or one is not among its highest `ranks`."""
    ids = np.array(list(listed))
    residuals, anchor, rounding = _anchored(np.array(list(listed.values())), logits[ids], scales[ids], steps)
    allowed = bound * np.hypot(scales[ids], scales[ids[anchor]]) + rounding
    lowest_listed = (logits[ids] + bound * scales[ids] + rounding).min()
    lowest_ranked = np.sort(logits - bound * scales)[-ranks]
    return bool((np.abs(residuals) > allowed).any() or lowest_listed < lowest_ranked)


def with_float16_sums(tracer: Tracer, errors: Errors) -> Errors:
    """Judges the steps that are past the bound again, allowing for a kernel that adds up values in float16."""
    rows = (errors.by_step > tracer.bound) & ~errors.gross
    if not rows.any():
        return errors
    allowance = float16_sum_allowance(tracer, errors.sequence, errors.positions[rows], errors.banks[rows])
    anchors = np.where(errors.residuals[rows] == 0, allowance, np.inf).min(axis=1, keepdims=True)
    scales = errors.scales.copy()
    scales[rows] += np.hypot(allowance, anchors) / tracer.bound
    allowed = replace(errors, scales=scales)
    return replace(allowed, imprecise_steps=int((allowed.by_step[rows] <= tracer.bound).sum()))


def measure_errors(
    tracer: Tracer,
    labels: Labels,
    sequence: Sequence[int],
    prompt_tokens: int,
    tops: Mapping[int, Top],
    is_greedy: bool = True,
    min_listed: int = MIN_LISTED,
) -> Errors:
    """Measures a prompt and its answer. `tops` holds, by position, the logprobs of the token that follows it."""
    tokens = np.array(sequence)
    positions = np.array(sorted(tops))
    reported = np.full((len(positions), BANK_SIZE), np.nan)
    gross = np.zeros(len(positions), bool)
    nan = False
    beyond_the_bank: dict[int, tuple[dict[int, float], int]] = {}
    first_tokens = (next_bank(tokens[positions]) * BANK_SIZE).tolist()
    for row, position in enumerate(positions.tolist()):
        top = tops[position] or {}
        if len(top) < min_listed:
            raise UnusableAnswer(f"the server sent no top logprobs for position {position}")
        following = sequence[position + 1]
        is_likeliest = is_greedy and position + 1 >= prompt_tokens
        listed: dict[int, float] = {}
        for label, logprob in top.items():
            token = labels[label]
            slot = token - first_tokens[row]
            if logprob is None or not math.isfinite(logprob):
                gross[row] = nan = True
                continue
            is_ranked = is_likeliest or token != following  # The token that follows is listed whatever its rank.
            if is_ranked:
                listed[token] = logprob
            if 0 <= slot < BANK_SIZE:
                reported[row, slot] = logprob
            elif is_ranked:
                beyond_the_bank[row] = listed, len(top)
        if is_likeliest and not gross[row]:
            gross[row] = following not in listed or listed[following] < max(listed.values())

    rounded_to, relative_step, absolute_step = _rounding(reported)
    if beyond_the_bank:
        exact = tracer.exact(tokens, positions[list(beyond_the_bank)])
        all_logits, all_scales = tracer.of_all_banks(exact, list(range(len(beyond_the_bank))))
        for index, (row, (listed, ranks)) in enumerate(beyond_the_bank.items()):
            steps = relative_step * np.abs(list(listed.values())) + absolute_step
            gross[row] |= _is_off(listed, ranks, all_logits[index], all_scales[index], tracer.bound, steps)

    banks, logits, scales = _exact_logits(tracer, tokens, positions, prompt_tokens)
    steps = relative_step * np.abs(np.nan_to_num(reported)) + absolute_step
    residuals, anchors, rounding = _anchored(reported, logits, scales, steps)
    anchor_scales = np.where(anchors == 0, 0, np.take_along_axis(scales, anchors, axis=1))
    scales = np.hypot(scales, anchor_scales) + rounding / tracer.bound
    errors = Errors(tokens, prompt_tokens, positions, banks, logits, residuals, scales, gross, nan, rounded_to)
    if tracer.spec.float16_sums:
        return with_float16_sums(tracer, errors)
    return errors
