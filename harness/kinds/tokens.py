"""Defines the tracer's vocabulary, and how its hidden state is laid out.

The embedding fills the first READ_SIZE dimensions, and every layer reads only those. Each layer writes to dimensions of
its own after them, and only the output head reads these. So no layer sees another's rounding.

The vocabulary is cut into banks. A token's embedding rules out all but the next bank, so the top BANK_SIZE logprobs
are all the logits there are, and greedy decoding walks through the banks without ever settling on one token. Only a
recurrent state that sums one token many times can lift another bank's token over its penalty.
"""

from functools import cache

import numpy as np

BANK_BITS = 7
BANK_SIZE = 16
BANKS = 2**BANK_BITS
VOCABULARY_SIZE = BANKS * BANK_SIZE

ONE = 0  # 1 for every token.
OFFSET = 1  # -1, 0 or 1: moves all of a query's scores far down or up, which softmax must ignore.
NEXT_BANK = slice(2, 2 + BANK_BITS)
QUERY = slice(NEXT_BANK.stop, 32)  # Signs, times the token's sharpness.
CONTENT = slice(32, 64)  # Signs, from which keys and values are made.
READ_SIZE = CONTENT.stop

# Flat queries see a fault anywhere a little. Sharp ones see a few tokens each, however long the context.
SHARPNESS = (0, 0, 0.5, 0.5, 1, 1, 2, 2)
# Only flat queries have one. Their scores are all equal, so it does not matter in what precision a kernel keeps them.
OFFSETS = (-1, -1, 0, 1)


def bank_bits(banks: np.ndarray) -> np.ndarray:
    return np.where(banks[:, None] >> np.arange(BANK_BITS) & 1, 1.0, -1.0)


def bits_apart(banks: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (BANK_BITS - bank_bits(banks) @ bank_bits(others).T) / 2


def next_bank(tokens: np.ndarray) -> np.ndarray:
    return (tokens // BANK_SIZE + 1) % BANKS


@cache
def embedding() -> np.ndarray:
    rng = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every numpy.
    rows = rng.choice([-1.0, 1.0], (VOCABULARY_SIZE, READ_SIZE))
    rows[:, ONE] = 1
    sharpness = rng.choice(SHARPNESS, VOCABULARY_SIZE)
    rows[:, OFFSET] = rng.choice(OFFSETS, VOCABULARY_SIZE) * (sharpness == 0)
    rows[:, NEXT_BANK] = bank_bits(next_bank(np.arange(VOCABULARY_SIZE)))
    rows[:, QUERY] *= sharpness[:, None]
    return rows.astype(np.float32)


def sparse_signs(rng: np.random.RandomState, rows: int, columns: slice, width: int, terms: int = 16) -> np.ndarray:
    """Draws `terms` signs a row. On signs, 16 of them give even numbers up to 16, which fp8 holds exactly."""
    weights = np.zeros((rows, width), np.float32)
    chosen = rng.rand(rows, columns.stop - columns.start).argsort(axis=1)[:, :terms] + columns.start
    np.put_along_axis(weights, chosen, rng.choice([-1.0, 1.0], chosen.shape), axis=1)
    return weights
