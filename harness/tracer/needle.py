"""Takes a second look at the token of a long context that seems to be lost.

Among thousands of tokens, one that is lost moves each step by less than the bound. Many steps together point to it, but
that sum is no verdict, since a healthy kernel's rounding may add up too. It only says where to put a needle: one token
in a context that otherwise repeats another. A query that attends to the needle is then held against the usual bound.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from harness.core.trace import Round, TracerRequest
from harness.kinds.attention import Attention
from harness.kinds.tokens import VOCABULARY_SIZE, next_bank
from harness.tracer.hypotheses import Reads
from harness.tracer.model.adapter import adapted
from harness.tracer.model.errors import Errors
from harness.tracer.model.oracle import Readout, Tracer

MIN_CONTEXT = 1200  # In shorter ones, the usual steps show a lost token by themselves.
MIN_STEPS = 32
LAST_STEPS = 256
EXAMINED_READOUTS = 2
MIN_SIGMAS = 4.5  # A healthy engine seldom gets there, and then it only costs some prefill.
DECODE_STEPS = 48
FILLER = 0
MAX_NEEDLES = 8  # A token that occurs several times in a context is suspect at each place.
TOKENS_PER_SAMPLE = 8192  # A sample of a longer context holds fewer logits, so more samples are taken.
MAX_SAMPLES = 4


@dataclass(frozen=True)
class SuspectToken:
    readout: Readout
    position: int
    sigmas: float


def is_long(errors: Errors) -> bool:
    return errors.positions[-1] >= MIN_CONTEXT and len(errors.positions) >= MIN_STEPS


def _noisiest_readouts(tracer: Tracer, errors: Errors, steps: np.ndarray) -> list[Readout]:
    readout_of_logit = tracer.readout_of_column[tracer.columns[errors.banks]]
    listed = ~np.isnan(errors.residuals) & (tracer.signs[errors.banks] != 0) & steps[:, None]
    by_logit = errors.by_logit
    noise = {}
    for at, readout in enumerate(tracer.readouts):
        own_errors = by_logit[listed & (readout_of_logit == at)]
        if len(own_errors) and isinstance(tracer.mixers[readout.layer], Attention):
            noise[at] = np.square(own_errors).mean()
    return [tracer.readouts[at] for at in sorted(noise, key=noise.__getitem__, reverse=True)[:EXAMINED_READOUTS]]


def _sigmas(samples: list[Reads], size: int) -> np.ndarray:
    """Says for each run of `size` tokens how far its loss correlates with the errors beyond chance."""
    agreement = variance = np.zeros(1)
    for reads in samples:
        errors = (reads.reported - reads.exact) / reads.noise
        effects = (reads.with_blocks_times(0, size) - reads.exact[:, None]) / reads.noise[:, None]
        effects = np.clip(effects, -1, 1)  # Or a few sharp steps would decide alone.
        effects *= reads.by_block(reads.visible, size).any(axis=(1, 3))
        agreement = agreement + errors @ effects
        variance = variance + np.square(effects).sum(axis=0) * np.square(errors).mean()
    return agreement / np.sqrt(variance + 1e-12)


def suspects_of(tracer: Tracer, errors: Errors, block_tokens: int) -> list[SuspectToken]:
    """Lists the tokens that seem lost, the likeliest first. A block's likeliest token stands for it."""
    age = np.arange(len(errors.positions))[::-1]
    last_steps = age < LAST_STEPS
    sample_count = min(math.ceil(len(errors.sequence) / TOKENS_PER_SAMPLE), MAX_SAMPLES)
    suspects = []
    for readout in _noisiest_readouts(tracer, errors, last_steps):
        shares = [last_steps & (age % sample_count == share) for share in range(sample_count)]
        samples = [Reads(tracer, readout, errors, steps) for steps in shares]
        by_token = _sigmas(samples, 1)
        for size, sigmas in ((1, by_token), (block_tokens, _sigmas(samples, block_tokens))):
            for run in np.argsort(-sigmas)[:MAX_NEEDLES].tolist():
                position = run * size + int(by_token[run * size : (run + 1) * size].argmax())
                suspects.append(SuspectToken(readout, position, sigmas[run]))
    likely = [suspect for suspect in suspects if suspect.sigmas >= MIN_SIGMAS]
    return sorted(likely, key=lambda suspect: -suspect.sigmas)


def _query_for(tracer: Tracer, suspect: SuspectToken, context: np.ndarray) -> int:
    """Finds the token that scores this needle furthest above all else, and has a logit that shows it."""
    readout = suspect.readout
    mixer = tracer.mixers[readout.layer]
    assert isinstance(mixer, Attention)
    head = readout.heads.start
    all_keys = mixer.keys(context)
    keys = all_keys[head * len(all_keys) // mixer.heads]
    vocabulary = np.arange(VOCABULARY_SIZE)
    queries = mixer.queries_of(vocabulary, np.full_like(vocabulary, len(context)))[head]

    rivals = queries @ keys.mean(axis=0) + math.log(len(context))
    for other in np.flatnonzero(context != FILLER):
        if other != suspect.position:
            rivals = np.logaddexp(rivals, queries @ keys[other])
    leads = queries @ keys[suspect.position] - rivals
    shows_it = np.isin(tracer.columns[next_bank(vocabulary), 1:], readout.columns).any(axis=1)
    return int(np.where(shows_it, leads, -np.inf).argmax())


def needle_round(tracer: Tracer, request: TracerRequest, errors: Errors, block_tokens: int) -> Round | None:
    """Fills the cache with needles and decodes. Each needle's query then comes alone, and at a chunk's end."""
    tracer = adapted(tracer, request.adapter)
    context = np.full((len(errors.sequence) - DECODE_STEPS - 1) // block_tokens * block_tokens, FILLER)
    needles: list[SuspectToken] = []
    for suspect in suspects_of(tracer, errors, block_tokens):
        if len(needles) < MAX_NEEDLES and suspect.position < len(context) and context[suspect.position] == FILLER:
            needles.append(suspect)
            context[suspect.position] = FILLER + len(needles)
    if not needles:
        return None

    filling = TracerRequest((*context.tolist(), FILLER), DECODE_STEPS, salt=request.salt, adapter=request.adapter)
    requests = [filling]
    for needle in needles:
        query = _query_for(tracer, needle, context)
        for tail in ((query,), (FILLER, query)):
            requests.append(replace(filling, prompt=(*context.tolist(), *tail), max_tokens=1, after_tokens=1))
    return Round(tuple(requests))
