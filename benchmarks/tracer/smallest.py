"""The smallest fault seen by context length: one lost token or one lost block, in all layers or in one."""

import random
from collections.abc import Sequence
from itertools import product
from statistics import median

from benchmarks.tracer.cells import Cells
from benchmarks.tracer.injected.base import MODELS
from benchmarks.tracer.injected.misread import Place
from benchmarks.tracer.table import Table

CONTEXTS = (128, 512, 2048, 8192, 32_768)
POSITIONS = 4
LAYERS = 4
SIZES = {"token": 1, "block": 16}
AIMS = {"token": 8192, "block": 32_768}
MAX_SEQUENCES = 16


def draw_place(context: int, size: str, in_one_layer: bool, trial: int) -> Place:
    """Lost only in the last sixteenth of the context, so that no shorter one gives it away."""
    rng = random.Random(f"{context} {size} {in_one_layer} {trial}")
    tokens = SIZES[size]
    return Place(
        kind="lost",
        first_token=rng.randrange(context * 7 // 8 // tokens) * tokens,
        tokens=tokens,
        layer=rng.randrange(LAYERS) if in_one_layer else None,
        from_context=context * 15 // 16,
    )


def _rate(cells: Cells, table: Table, context: int, size: str, in_one_layer: bool, positions: int) -> str:
    overrides = [
        f"model={MODELS / 'two-heads'}",
        f"engine.max_model_len={context}",
        f"engine.args='--max-num-seqs {MAX_SEQUENCES}'",
    ]
    outcomes = []
    for trial in range(positions):
        place = draw_place(context, size, in_one_layer, trial)
        outcome = cells.verify_misread(place, [*overrides, f"tracer.seed={trial}"])
        outcomes.append(outcome)
        if not outcome.ran or (context <= AIMS[size] and not outcome.caught):
            table.misses.append(f"{place}: {outcome.status}: {outcome.reason}")
    caught = sum(outcome.caught for outcome in outcomes)
    return f"{caught} of {positions} ({median(outcome.margin for outcome in outcomes):.1f})"


def measure(cells: Cells, sample: int | None, contexts: Sequence[int] = CONTEXTS) -> Table:
    columns = list(product(SIZES, (False, True)))
    header = [f"one {size} in {'one layer' if in_one_layer else 'all layers'}" for size, in_one_layer in columns]
    table = Table("The smallest fault seen", ["context", *header])
    for context in contexts:
        rates = [_rate(cells, table, context, *column, sample or POSITIONS) for column in columns]
        table.rows.append([f"{context:,}", *rates])
    table.notes.append(
        "Positions caught, and in brackets the median of the largest error over the bound. Each position is one cell "
        f"in bfloat16 whose `max_model_len` is the context, with {LAYERS} layers of 2 heads on 1 KV head of size 64, "
        f"blocks of {SIZES['block']} and at most {MAX_SEQUENCES} sequences. The loss lies at random in the first seven "
        "eighths of the context, and occurs only in its last sixteenth. The targets are every position of a token up "
        f"to {AIMS['token']:,}, and of a block up to {AIMS['block']:,}."
    )
    return table
