"""From the wrong logits of a check to the layer, the KV head and the block that they come from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.core.trace import Fault
from harness.kinds.attention import Attention
from harness.tracer.hypotheses import Fit, Reads, exact_fit, foreign_block_evidence
from harness.tracer.limits import COMMON_BLOCK_TOKENS
from harness.tracer.model.adapter import adapted
from harness.tracer.model.oracle import Readout
from harness.tracer.tally import Tally, Victim

EXAMINED_VICTIMS = 4
STEPS_THAT_SHOW_A_BLOCK = 200
MIN_FOREIGN_NATS = 10.0
MIN_LEAD_NATS = 5.0  # Over the next likeliest block.


def _pool_block(victim: Victim, token: int, block_tokens: int) -> int | None:
    """The id of the block that held this token, where all layers share one table."""
    piece = victim.piece_at(int(victim.errors.positions[victim.wrong][0]))
    if piece is None or len(piece.tables) != 1 or token // block_tokens >= len(piece.tables[0]):
        return None
    return piece.tables[0][token // block_tokens]


def _worst_readout(tally: Tally, victim: Victim) -> Readout | None:
    """The attention heads with the most wrong logits in this request."""
    tracer = tally.tracer
    readouts = tracer.readout_of_column[tracer.columns[victim.errors.banks]]
    wrong = (victim.errors.by_logit > tracer.bound) & ~victim.errors.gross[:, None]
    for at, _ in Counter(readouts[wrong].tolist()).most_common():
        if isinstance(tracer.mixers[tracer.readouts[at].layer], Attention):
            return tracer.readouts[at]
    return None


def _foreign(tally: Tally, victim: Victim, readout: Readout, block_sizes: Sequence[int]) -> tuple[float, Fit] | None:
    """The block that fits best, with its lead. The steps between wrong ones tell as much as these do."""
    steps = np.cumsum(victim.wrong) > 0
    steps &= np.isin(victim.one_token, victim.one_token[victim.wrong]) & ~victim.errors.gross
    reads = Reads(adapted(tally.tracer, victim.request.adapter), readout, victim.errors, steps)
    evidence = {size: foreign_block_evidence(reads, size) for size in block_sizes}
    size = max(evidence, key=lambda size: evidence[size].max())
    runner_up, best = np.sort(np.append(evidence[size], 0))[-2:]
    if best < MIN_FOREIGN_NATS or best - runner_up < MIN_LEAD_NATS:
        return None
    first = int(evidence[size].argmax()) * size
    last = first + size - 1
    return best - runner_up, Fit(f"tokens {first}-{last} seem to hold something else (no exact fit)", (first, last))


def _explain(tally: Tally) -> tuple[Fit, Victim] | None:
    block_sizes = sorted(set(tally.limits.block_tokens or COMMON_BLOCK_TOKENS))
    suspects = [(victim, _worst_readout(tally, victim)) for victim in tally.victims]
    suspects.sort(key=lambda suspect: suspect[0].errors.is_repetitive)  # The others tell more.
    examined = [(victim, readout) for victim, readout in suspects if readout][:EXAMINED_VICTIMS]
    for victim, readout in examined:
        reads = Reads(
            adapted(tally.tracer, victim.request.adapter), readout, victim.errors, victim.wrong & ~victim.errors.gross
        )
        if fit := exact_fit(reads, block_sizes):
            return fit, victim

    leads = []
    for victim, readout in examined:
        if victim.errors.is_repetitive:
            break
        if lead := _foreign(tally, victim, readout, block_sizes):
            leads.append((lead, victim))
        elif victim.wrong.sum() >= STEPS_THAT_SHOW_A_BLOCK:  # So more than one block is wrong.
            break
    if not leads:
        return None
    (_, fit), victim = max(leads, key=lambda each: each[0][0])
    return fit, victim


def locate(tally: Tally) -> Fault | None:
    if not tally.victims:
        return None
    tracer = tally.tracer
    wrong_readouts = [tracer.readouts[at] for at in np.flatnonzero(tally.largest.max(axis=(0, 2)) > tracer.bound)]
    steps = sum(tally.steps_by_conditions.values())
    counts = tally.coverage().counts
    fault = Fault(
        layers=tuple(sorted({readout.layer for readout in wrong_readouts})),
        kv_heads=tuple(sorted({readout.group for readout in wrong_readouts})),
        phase=" and ".join(phase for phase in ("prefill", "decode") if tally.wrong_by_phase[phase]),
        contexts=(tally.wrong_contexts[0], tally.wrong_contexts[1]),
        conditions=tuple(name for name in counts if name in (tally.wrong_conditions or ()) and counts[name] < steps),
        nan=tally.nan,
    )
    with np.errstate(all="ignore"):  # A mistake may leave a head nothing to attend to.
        explanation = _explain(tally)
    if explanation is None:
        return fault
    fit, victim = explanation
    fault = replace(fault, hypothesis=fit.description, tokens=fit.tokens)
    if fit.tokens is None or not tally.limits.block_tokens:
        return fault
    block_tokens = tally.limits.block
    return replace(
        fault, block=fit.tokens[0] // block_tokens, pool_block=_pool_block(victim, fit.tokens[0], block_tokens)
    )
