"""Traces the wrong logits of a check to the rank, the layer, the KV head and the block that they come from."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.core.evidence import Geometry
from harness.core.trace import Fault
from harness.kinds.attention import Attention
from harness.tracer.conditions import all_conditions
from harness.tracer.hypotheses import Fit, Reads, exact_fit, foreign_block_evidence
from harness.tracer.limits import COMMON_BLOCK_TOKENS
from harness.tracer.model.adapter import adapted
from harness.tracer.model.errors import with_float16_sums
from harness.tracer.model.oracle import Readout
from harness.tracer.tally import Tally, Victim, pieces_by_position

EXAMINED_VICTIMS = 4
STEPS_THAT_SHOW_A_BLOCK = 200
MIN_FOREIGN_NATS = 10.0
MIN_LEAD_NATS = 5.0  # Over the next likeliest block.


def _pool_block(victim: Victim, token: int, block_tokens: int) -> int | None:
    """Returns the id of the block that held this token, where all layers share one table."""
    piece = pieces_by_position(victim.pieces).get(int(victim.errors.positions[victim.wrong][0]))
    if piece is None or len(piece.tables) != 1 or token // block_tokens >= len(piece.tables[0]):
        return None
    return piece.tables[0][token // block_tokens]


def _worst_readout(tally: Tally, victim: Victim) -> Readout | None:
    """Returns the attention heads with the most wrong logits in this request."""
    tracer = tally.tracer
    readouts = tracer.readout_of_column[tracer.columns[victim.errors.banks]]
    wrong = (victim.errors.by_logit > tracer.bound) & ~victim.errors.gross[:, None]
    for at, _ in Counter(readouts[wrong].tolist()).most_common():
        if isinstance(tracer.mixers[tracer.readouts[at].layer], Attention):
            return tracer.readouts[at]
    return None


def _foreign(tally: Tally, victim: Victim, readout: Readout, block_sizes: Sequence[int]) -> tuple[float, Fit] | None:
    """Returns the block that fits best, with its lead. The steps between wrong ones tell as much as these."""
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
    description = f"tokens {first}-{last} seem to hold something else (no exact fit)"
    return best - runner_up, Fit(description, (first, last), "foreign")


def _is_imprecise(tally: Tally, victim: Victim) -> bool:
    oracle = adapted(tally.tracer, victim.request.adapter)
    return with_float16_sums(oracle, victim.errors).imprecise_steps == victim.wrong.sum()


def _explain(tally: Tally) -> tuple[Fit, Victim] | None:
    block_sizes = sorted(set(tally.limits.block_tokens or COMMON_BLOCK_TOKENS))
    suspects = [(victim, _worst_readout(tally, victim)) for victim in tally.victims]
    suspects.sort(key=lambda suspect: suspect[0].errors.is_repetitive)  # The others tell more.
    examined = [(victim, readout) for victim, readout in suspects if readout][:EXAMINED_VICTIMS]
    for victim, readout in examined:
        oracle = adapted(tally.tracer, victim.request.adapter)
        reads = Reads(oracle, readout, victim.errors, victim.wrong & ~victim.errors.gross)
        if fit := exact_fit(reads, block_sizes):
            return fit, victim
    if not tally.tracer.spec.float16_sums and all(_is_imprecise(tally, victim) for victim in tally.victims):
        return Fit("lost precision, no more than if values are added up in float16"), tally.victims[0]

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


def _ranks_of_heads(tally: Tally, geometry: Geometry, readout: Readout) -> set[int]:
    """Returns the workers that hold this layer and this share of its heads."""
    tp = geometry.tp or 1
    groups = sum(other.layer == readout.layer for other in tally.tracer.readouts)
    shares = range(readout.group * tp // groups, math.ceil((readout.group + 1) * tp / groups))
    dcp = geometry.dcp or 1  # The heads of one rank read the caches of all ranks in its group.
    dcp_groups = {share // dcp for share in shares}
    ranks = set()
    for worker in geometry.workers:
        has_layer = readout.layer in worker.layer_indices or not worker.layer_indices
        if worker.role == geometry.role and has_layer and worker.rank % tp // dcp in dcp_groups:
            ranks.add(worker.rank)
    return ranks


def _ranks(tally: Tally, geometry: Geometry, wrong_readouts: list[Readout], fault: Fault) -> tuple[int, ...]:
    """Names the workers whose caches the wrong logits read. Under dcp, a token's position decides its rank."""
    if (geometry.tp or 1) * (geometry.pp or 1) == 1:
        return ()
    ranks: set[int] = set()
    for readout in wrong_readouts:
        ranks |= _ranks_of_heads(tally, geometry, readout)
    dcp = geometry.dcp or 1
    interleave = geometry.dcp_interleave or 1
    first, last = fault.tokens or (0, dcp * interleave)
    shortest = fault.contexts[0]
    if 1 < shortest <= dcp * interleave and (shortest - 1) % interleave == 0:
        first = last = shortest - 1  # Contexts were right for as long as they left this token's rank empty.
    holders = {position // interleave % dcp for position in range(first, last + 1)}
    return tuple(sorted(rank for rank in ranks if rank % dcp in holders))


def _common_conditions(tally: Tally) -> tuple[str, ...]:
    """Lists the conditions that held at every wrong step, and not at every step."""
    steps = tally.prefill_steps + tally.decode_steps
    common = []
    for condition in all_conditions(tally.limits):
        if condition in (tally.wrong_conditions or ()) and tally.steps_by_condition[condition] < steps:
            common.append(condition)
    return tuple(common)


def _with_explanation(tally: Tally, fault: Fault) -> Fault:
    with np.errstate(all="ignore"):  # A mistake may leave a head nothing to attend to.
        explanation = _explain(tally)
    if explanation is None:
        return fault
    fit, victim = explanation
    fault = replace(fault, hypothesis=fit.description, tokens=fit.tokens, mistake=fit.mistake)
    if fit.tokens is None or not tally.limits.block_tokens:
        return fault
    first = fit.tokens[0]
    return replace(fault, block=first // tally.limits.block, pool_block=_pool_block(victim, first, tally.limits.block))


def locate(tally: Tally, geometry: Geometry) -> Fault | None:
    if not tally.victims:
        return None
    tracer = tally.tracer
    is_wrong = tally.largest.max(axis=(0, 2)) > tracer.bound
    wrong_readouts = [tracer.readouts[index] for index in np.flatnonzero(is_wrong)]
    fault = Fault(
        layers=tuple(sorted({readout.layer for readout in wrong_readouts})),
        kv_heads=tuple(sorted({readout.group for readout in wrong_readouts})),
        phase=" and ".join(phase for phase in ("prefill", "decode") if tally.wrong_by_phase[phase]),
        contexts=(tally.wrong_contexts[0], tally.wrong_contexts[1]),
        conditions=_common_conditions(tally),
        nan=tally.nan,
    )
    fault = _with_explanation(tally, fault)
    return replace(fault, ranks=_ranks(tally, geometry, wrong_readouts, fault))
