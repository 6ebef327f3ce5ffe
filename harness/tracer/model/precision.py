"""Says how far logits may be off if attention adds up its values in float16, one token after the other.

llama.cpp's flash attention does so on a CPU. That error has a shape which a wrong address lacks. It is nothing in a
short context, and nothing for a flat query, whose weights are 1 and whose values are halves that float16 adds exactly.
"""

import numpy as np
from numpy.linalg import norm

from harness.kinds.attention import Attention
from harness.kinds.rounding import ROUNDOFF
from harness.kinds.tokens import QUERY
from harness.tracer.model.oracle import Tracer

EXACT_SUMS = 256  # Sums of this typical size stay below 1,024, up to which float16 holds every half.
MARGIN = 5.0  # Times the estimate. The errors of such sums have a long tail.
STEPS_AT_ONCE = 16


def _by_head(mixer: Attention, sequence: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Estimates the error of each head's share of a logit, as [heads, positions]."""
    sequence = sequence[: positions[-1] + 1]
    weights = mixer.weights(sequence, positions)
    order = np.argsort(sequence)
    _, starts = np.unique(sequence[order], return_index=True)

    def total(sizes: np.ndarray) -> np.ndarray:
        """Adds terms of random signs. Copies of one token have the same sign."""
        return norm(np.add.reduceat(sizes[..., order], starts, axis=-1), axis=-1, keepdims=True)

    running_sum = total(weights)
    step = ROUNDOFF["float16"] * running_sum
    error = total(np.minimum(weights, step)) * mixer.term_table.std(axis=(1, 2))[:, None, None]
    # A term below the step is dropped. Such tokens have like keys, hence like values, and so their losses add up.
    dropped = np.where(weights < step, weights, 0) @ mixer.term_table[:, sequence]
    error += np.sqrt(np.square(dropped).mean(axis=-1, keepdims=True))
    is_flat = (mixer.inputs[sequence[positions], QUERY.start, None] == 0) & (mixer.slopes is None)
    error[is_flat & (running_sum < EXACT_SUMS * weights.max(axis=-1, keepdims=True))] = 0
    return error[..., 0]


def float16_sum_allowance(tracer: Tracer, sequence: np.ndarray, positions: np.ndarray, banks: np.ndarray) -> np.ndarray:
    """Returns the most that such sums add to the error of these steps' logits, as [positions, BANK_SIZE]."""
    by_column = np.zeros((len(positions), tracer.write_size))
    for layer, mixer in enumerate(tracer.mixers):
        if not isinstance(mixer, Attention):
            continue
        parts = np.split(positions, range(STEPS_AT_ONCE, len(positions), STEPS_AT_ONCE))
        by_head = np.hstack([_by_head(mixer, sequence, part) for part in parts])
        for readout in tracer.readouts:
            if readout.layer == layer:
                by_column[:, readout.columns] = norm(by_head[readout.heads], axis=0)[:, None]
    return MARGIN * np.take_along_axis(by_column, tracer.columns[banks], axis=1) * np.abs(tracer.signs[banks])
