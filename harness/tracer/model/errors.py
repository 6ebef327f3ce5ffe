"""A server's logprobs, held against the oracle along the server's own tokens."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.kinds.tokens import BANK_SIZE, BANKS, VOCABULARY_SIZE, next_bank
from harness.tracer.model.oracle import Tracer

GROSS_ERROR = 100.0  # Stands for an error that has no size, such as NaN.
MIN_LISTED = 2
TOKEN_LABEL = re.compile(r"\W*(?:t(?P<tag>[0-9a-f]{4})_|token_id:)(?P<id>\d{1,9})")

Top = Mapping[str, float | None] | None


class NotThisTracer(Exception):
    """The server answers with another model's tokens."""


class UnusableAnswer(Exception):
    pass


class Labels(dict[str, int]):
    """Token ids by the names that a server gives them."""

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
    """One row for each checked step, whose input is the token at `positions`. Other axes are the bank's tokens.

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

    @property
    def by_logit(self) -> np.ndarray:
        return np.minimum(np.nan_to_num(np.abs(self.residuals) / self.scales), GROSS_ERROR)

    @property
    def by_step(self) -> np.ndarray:
        return np.where(self.gross, GROSS_ERROR, self.by_logit.max(axis=1))

    @property
    def is_repetitive(self) -> bool:
        """Whether most of a long sequence is one token, as around needles."""
        return np.bincount(self.sequence).max() > max(len(self.sequence) // 2, BANKS)

    @property
    def decodes(self) -> np.ndarray:
        return self.positions >= self.prompt_tokens


def _anchored_residuals(reported: np.ndarray, logits: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Logprobs give logits up to a constant. It is taken from the anchor: the listed token with the least noise."""
    anchors = np.where(np.isnan(reported), np.inf, scales).argmin(axis=-1, keepdims=True)
    residuals = reported - logits
    return residuals - np.take_along_axis(residuals, anchors, axis=-1), anchors


def _is_off(listed: Mapping[int, float], ranks: int, logits: np.ndarray, scales: np.ndarray, bound: float) -> bool:
    """Whether these logprobs differ from the whole vocabulary's logits, or one is not among its highest `ranks`."""
    ids = np.array(list(listed))
    residuals, anchor = _anchored_residuals(np.array(list(listed.values())), logits[ids], scales[ids])
    allowed = bound * np.hypot(scales[ids], scales[ids[anchor]])
    lowest_listed = (logits + bound * scales)[ids].min()
    lowest_ranked = np.sort(logits - bound * scales)[-ranks]
    return bool((np.abs(residuals) > allowed).any() or lowest_listed < lowest_ranked)


def measure_errors(
    tracer: Tracer, labels: Labels, sequence: Sequence[int], prompt_tokens: int, tops: Mapping[int, Top]
) -> Errors:
    """`sequence` is the prompt and the answer. `tops` holds, by position, the logprobs of the token that follows it."""
    tokens = np.array(sequence)
    positions = np.array(sorted(tops))
    reported = np.full((len(positions), BANK_SIZE), np.nan)
    gross = np.zeros(len(positions), bool)
    nan = False
    beyond_the_bank: dict[int, tuple[dict[int, float], int]] = {}
    first_tokens = (next_bank(tokens[positions]) * BANK_SIZE).tolist()
    for row, position in enumerate(positions.tolist()):
        top = tops[position] or {}
        if len(top) < MIN_LISTED:
            raise UnusableAnswer(f"the server sent no top logprobs for position {position}")
        following = sequence[position + 1]
        generated = position + 1 >= prompt_tokens
        listed: dict[int, float] = {}
        for label, logprob in top.items():
            token = labels[label]
            slot = token - first_tokens[row]
            if logprob is None or not math.isfinite(logprob):
                gross[row] = nan = True
                continue
            is_ranked = generated or token != following  # A prompt's own token is listed whatever its rank.
            if is_ranked:
                listed[token] = logprob
            if 0 <= slot < BANK_SIZE:
                reported[row, slot] = logprob
            elif is_ranked:
                beyond_the_bank[row] = listed, len(top)
        if generated and not gross[row]:
            gross[row] = following not in listed or listed[following] < max(listed.values())

    exact = tracer.exact(tokens, positions)
    if beyond_the_bank:
        all_logits, all_scales = tracer.of_all_banks(exact, list(beyond_the_bank))
        for row, logits, scales in zip(beyond_the_bank, all_logits, all_scales, strict=True):
            gross[row] |= _is_off(*beyond_the_bank[row], logits, scales, tracer.bound)

    residuals, anchors = _anchored_residuals(reported, exact.logits, exact.scales)
    anchor_scales = np.where(anchors == 0, 0, np.take_along_axis(exact.scales, anchors, axis=1))
    scales = np.hypot(exact.scales, anchor_scales)
    return Errors(tokens, prompt_tokens, positions, exact.banks, exact.logits, residuals, scales, gross, nan)
