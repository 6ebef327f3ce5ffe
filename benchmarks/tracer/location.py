"""How often a fault of one page is put in the right layer and block."""

import random

from benchmarks.table import Options, Table
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.misread import KINDS, Place

TRIALS = 32
MIN_SHARE = 0.9
# Of the default model's tracer, in the benchmark's cell.
LAYERS = 4
KV_HEADS = 3
BLOCK_TOKENS = 16
BLOCKS = 2048 // BLOCK_TOKENS


def draw_place(trial: int) -> Place:
    """The kinds take turns, in one KV head and then in all."""
    rng = random.Random(trial)
    in_one_head = trial // len(KINDS) % 2 == 0
    return Place(
        kind=KINDS[trial % len(KINDS)],
        first_token=rng.randrange(BLOCKS) * BLOCK_TOKENS,
        tokens=BLOCK_TOKENS,
        layer=rng.randrange(LAYERS),
        kv_head=rng.randrange(KV_HEADS) if in_one_head else None,
    )


def is_located(place: Place, outcome: Outcome) -> bool:
    """Naming other layers besides the right one does not count."""
    right_block = outcome.block == place.first_token // BLOCK_TOKENS
    return outcome.caught and list(outcome.layers) == [place.layer] and right_block


def _row(kind: str, trials: list[tuple[Place, Outcome]]) -> list[object]:
    caught = [(place, outcome) for place, outcome in trials if outcome.caught]
    right_heads = 0
    for place, outcome in caught:
        kv_heads = range(KV_HEADS) if place.kv_head is None else [place.kv_head]
        right_heads += list(outcome.kv_heads) == list(kv_heads)
    located = sum(is_located(*trial) for trial in trials)
    wrong_blocks = sum(outcome.block not in (None, place.first_token // BLOCK_TOKENS) for place, outcome in caught)
    return [kind, len(trials), len(caught), right_heads, f"{located} ({located / len(trials):.0%})", wrong_blocks]


def measure(options: Options) -> Table:
    cells = Cells(options.folder, options.overrides, options.lanes)
    sample = options.sample
    header = ["the page is", "trials", "caught", "right KV heads", "right layer and block", "another block named"]
    table = Table("Where a single page's fault is put", header)
    places = [draw_place(trial) for trial in range(sample or TRIALS)]
    outcomes = cells.verify([Trial.misread(place, [f"tracer.seed={seed}"]) for seed, place in enumerate(places)])
    trials = list(zip(places, outcomes, strict=True))
    for place, outcome in trials:
        if not outcome.ran:
            table.misses.append(f"{place}: {outcome.status}: {outcome.reason}")

    for kind in KINDS[: len(trials)]:
        table.rows.append(_row(kind, [trial for trial in trials if trial[0].kind == kind]))
    table.rows.append(_row("any of these", trials))
    located = sum(is_located(*trial) for trial in trials)
    table.figures["The right layer and block are named"] = f"{located} of {len(trials)} trials"
    share = located / len(trials)
    if share < MIN_SHARE:
        table.misses.append(f"the right layer and block in {share:.0%} of the trials")
    table.notes.append(
        f"Each trial is one default cell in bfloat16, with its own seed. The fault is in one of {LAYERS} layers, in "
        f"one of {KV_HEADS} KV heads or in all, and in one of the {BLOCKS} blocks along every sequence. "
        "A trial stops at its first alarm, as `verify` does, so the rest of the workload had no part in placing it. "
        f"The target is {MIN_SHARE:.0%}."
    )
    return table
