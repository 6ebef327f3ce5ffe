"""Healthy engines over seeds, geometries, dtypes, kernels and allocators. Every run has to pass."""

import random
from itertools import product

from benchmarks.table import Options, Table
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.base import MODELS

RUNS = 300
DTYPES = ("bfloat16", "float16", "float32")
ENGINES = list(product(("sdpa", "paged"), ("integrated", "stock"), DTYPES))
DEFAULT_MODEL = "default"
# Their number shares no factor with that of ENGINES, so each meets each.
GEOMETRIES = (DEFAULT_MODEL, "two-heads", "mha-32", "mqa-128", "gqa-80", "gqa-256", "gqa-20")
FULL_SIZE_EVERY = 23
SHORT_CONTEXTS = (256, 384, 512)
FEW_SEQUENCES = (8, 16, 24)
SMALL_POOL_TOKENS = 3072
SMALL_EFFORT = 0.2
SMALL_LAYERS = 2

HYBRID_RUNS = 24
HYBRIDS = list(product(("tiny-granite-4.0-h", "tiny-falcon-h1"), ("stock", "aggregate"), DTYPES))


def draw_overrides(run: int) -> dict[str, object]:
    rng = random.Random(run)
    backend, allocator, dtype = ENGINES[run % len(ENGINES)]
    overrides: dict[str, object] = {
        "tracer.seed": run,
        "dtype": dtype,
        "backend": backend,
        "allocator": allocator,
        "block_size": rng.choice((16, 16, 32, 48, 128)),
        "padding": rng.choice(("none", "none", "align", "double")),
        "engine.chunk_tokens": rng.choice((96, 256, 512)),
    }
    geometry = GEOMETRIES[run % len(GEOMETRIES)]
    if geometry != DEFAULT_MODEL:
        overrides["model"] = MODELS / geometry
    if rng.random() < 0.4:
        overrides["window"] = rng.choice((33, 64, 120))
        overrides["window_layers"] = rng.choice(("all", "alternate"))
    if backend == "paged" and ("window" in overrides or overrides["padding"] != "none"):
        overrides["block_size"] = 16  # vLLM splits neither a padded page nor a window layer's block.
    if (run + 1) % FULL_SIZE_EVERY:
        overrides["tracer.effort"] = SMALL_EFFORT
        overrides["tracer.layers"] = SMALL_LAYERS
        overrides["engine.max_model_len"] = rng.choice(SHORT_CONTEXTS)
        overrides["engine.args"] = f"'--max-num-seqs {rng.choice(FEW_SEQUENCES)}'"
        overrides["engine.pool_tokens"] = SMALL_POOL_TOKENS
    return overrides


def draw_hybrid_overrides(run: int) -> dict[str, object]:
    """At full size, since a state's rounding grows with the context."""
    rng = random.Random(run)
    model, block_policy, dtype = HYBRIDS[run % len(HYBRIDS)]
    return {
        "tracer.seed": run,
        "dtype": dtype,
        "model": model,
        "block_size": "auto",
        "block_policy": block_policy,
        "prefix_caching": rng.choice(("on", "off")),
    }


def _row(layers: str, dtype: str, outcomes: list[Outcome]) -> list[object]:
    statuses = [outcome.status for outcome in outcomes]
    steps = sum(outcome.steps for outcome in outcomes)
    largest = max(outcome.margin for outcome in outcomes)
    counts = [len(outcomes), statuses.count("pass"), statuses.count("regression")]
    return [layers, dtype, *counts, f"{steps:,}", f"{largest:.1%}"]


def measure(options: Options) -> Table:
    cells = Cells(options.folder, options.overrides, options.lanes)
    sample = options.sample
    header = ["layers", "dtype", "runs", "passes", "alarms", "steps checked", "largest error, of the bound"]
    table = Table("Healthy runs", header)
    runs = sample or RUNS
    drawn = [("attention", draw_overrides(run)) for run in range(runs)]
    drawn += [("Mamba-2 hybrid", draw_hybrid_overrides(run)) for run in range(runs * HYBRID_RUNS // RUNS)]
    trials = [Trial("healthy", [f"{key}={value}" for key, value in overrides.items()]) for _, overrides in drawn]
    by_row: dict[tuple[str, str], list[Outcome]] = {}
    for (layers, overrides), trial, outcome in zip(drawn, trials, cells.verify(trials), strict=True):
        by_row.setdefault((layers, str(overrides["dtype"])), []).append(outcome)
        if outcome.status != "pass":
            table.misses.append(f"`{' '.join(trial.overrides)}`: {outcome.status}: {outcome.reason}")

    table.rows = [_row(*row, outcomes) for row, outcomes in by_row.items()]
    outcomes = [outcome for row in by_row.values() for outcome in row]
    alarms = sum(outcome.status == "regression" for outcome in outcomes)
    table.figures["The tracer's false alarms"] = f"{alarms} in {len(outcomes)} healthy runs"
    table.figures["The largest error"] = f"{max(outcome.margin for outcome in outcomes):.0%} of the bound"
    table.notes.append(
        f"Each run is a new engine with its own seed. Both kernels, both allocators and {len(GEOMETRIES)} geometries "
        "take turns; block size, padding, chunk size and window are drawn. To save time, all but "
        f"{runs // FULL_SIZE_EVERY} runs have {SMALL_LAYERS} layers, contexts of at most {max(SHORT_CONTEXTS)} tokens, "
        f"at most {max(FEW_SEQUENCES)} sequences, a pool of {SMALL_POOL_TOKENS:,} tokens "
        f"and `tracer.effort={SMALL_EFFORT}`. The hybrids are at full size, under two block policies."
    )
    return table
