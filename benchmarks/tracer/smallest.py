"""The smallest fault seen by context length: one token or one block that is lost in a single layer."""

import random

from benchmarks.table import Options, Table
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.base import MODELS
from benchmarks.tracer.injected.misread import Place

LOST_BY_CONTEXT = {512: "token", 2048: "token", 8192: "token", 32_768: "block"}
SHOWN_CONTEXTS = (8192, 32_768)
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


def _trial(context: int, seed: int) -> Trial:
    overrides = [
        f"model={MODELS / 'two-heads'}",
        f"engine.max_model_len={context}",
        f"engine.args='--max-num-seqs {MAX_SEQUENCES}'",
        f"tracer.seed={seed}",
    ]
    return Trial.misread(draw_place(context, LOST_BY_CONTEXT[context], seed), overrides)


def measure(options: Options) -> Table:
    cells = Cells(options.folder, options.overrides, options.lanes)
    sample = options.sample
    table = Table("The smallest fault seen", ["context", "lost in one layer", "caught", "times the bound"])
    longest_first = sorted(LOST_BY_CONTEXT, reverse=True)  # So that the lanes end together.
    trials = [(context, _trial(context, seed)) for context in longest_first for seed in range(sample or POSITIONS)]
    by_context: dict[int, list[Outcome]] = {}
    for (context, trial), outcome in zip(trials, cells.verify([trial for _, trial in trials]), strict=True):
        by_context.setdefault(context, []).append(outcome)
        if not outcome.caught:
            table.misses.append(f"{trial.place}: {outcome.status}: {outcome.reason}")

    for context, outcomes in sorted(by_context.items()):
        caught = f"{sum(outcome.caught for outcome in outcomes)} of {len(outcomes)}"
        margins = ", ".join(f"{outcome.margin:.1f}" for outcome in outcomes)
        table.rows.append([f"{context:,}", f"one {LOST_BY_CONTEXT[context]}", caught, margins])
        if context in SHOWN_CONTEXTS:
            table.figures[f"One {LOST_BY_CONTEXT[context]} lost of {context:,}"] = f"caught in {caught} trials"
    table.notes.append(
        f"Each position is one cell in bfloat16 whose `max_model_len` is the context, with {LAYERS} layers of 2 heads "
        f"on 1 KV head of size 64, blocks of {SIZES['block']} and at most {MAX_SEQUENCES} sequences. The loss lies at "
        "random in the first seven eighths of the context, and occurs only in its last sixteenth."
    )
    return table
