"""The smallest fault seen by context length: one token or one block that is lost in a single layer."""

import random
from collections.abc import Sequence

from benchmarks.tracer.cells import Cells
from benchmarks.tracer.injected.base import MODELS
from benchmarks.tracer.injected.misread import Place
from benchmarks.tracer.table import Table

LOST_BY_CONTEXT = {512: "token", 2048: "token", 8192: "token", 32_768: "block"}
CONTEXTS = tuple(LOST_BY_CONTEXT)
POSITIONS = 3
LAYERS = 4
SIZES = {"token": 1, "block": 16}
MAX_SEQUENCES = 16


def draw_place(context: int, size: str, trial: int) -> Place:
    """Lost only in the last sixteenth of the context, so that no shorter one gives it away."""
    rng = random.Random(f"{context} {size} {trial}")
    tokens = SIZES[size]
    return Place(
        kind="lost",
        first_token=rng.randrange(context * 7 // 8 // tokens) * tokens,
        tokens=tokens,
        layer=rng.randrange(LAYERS),
        from_context=context * 15 // 16,
    )


def _rate(cells: Cells, table: Table, context: int, size: str, positions: int) -> str:
    overrides = [
        f"model={MODELS / 'two-heads'}",
        f"engine.max_model_len={context}",
        f"engine.args='--max-num-seqs {MAX_SEQUENCES}'",
    ]
    outcomes = []
    for trial in range(positions):
        place = draw_place(context, size, trial)
        outcome = cells.verify_misread(place, [*overrides, f"tracer.seed={trial}"])
        outcomes.append(outcome)
        if not outcome.caught:
            table.misses.append(f"{place}: {outcome.status}: {outcome.reason}")
    margins = [outcome.margin for outcome in outcomes]
    caught = sum(outcome.caught for outcome in outcomes)
    return f"{caught} of {positions} ({min(margins):.1f} to {max(margins):.1f})"


def measure(cells: Cells, sample: int | None, contexts: Sequence[int] = CONTEXTS) -> Table:
    table = Table("The smallest fault seen", ["context", "lost in one layer", "caught (times the bound)"])
    for context in contexts:
        size = LOST_BY_CONTEXT[context]
        table.rows.append([f"{context:,}", f"one {size}", _rate(cells, table, context, size, sample or POSITIONS)])
    table.notes.append(
        f"Each position is one cell in bfloat16 whose `max_model_len` is the context, with {LAYERS} layers of 2 heads "
        f"on 1 KV head of size 64, blocks of {SIZES['block']} and at most {MAX_SEQUENCES} sequences. The loss lies at "
        "random in the first seven eighths of the context, and occurs only in its last sixteenth."
    )
    return table
