"""Healthy engines over seeds, geometries, dtypes, kernels and allocators. Every run has to pass."""

import random
from itertools import product

from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.base import MODELS
from benchmarks.tracer.table import Table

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


def _row(dtype: str, outcomes: list[Outcome]) -> list[object]:
    statuses = [outcome.status for outcome in outcomes]
    steps = sum(outcome.steps for outcome in outcomes)
    largest = max(outcome.margin for outcome in outcomes)
    return [dtype, len(outcomes), statuses.count("pass"), statuses.count("regression"), f"{steps:,}", f"{largest:.1%}"]


def measure(cells: Cells, sample: int | None) -> Table:
    header = ["dtype", "runs", "passes", "alarms", "steps checked", "largest error, of the bound"]
    table = Table("Healthy runs", header)
    runs = sample or RUNS
    drawn = [draw_overrides(run) for run in range(runs)]
    trials = [Trial("healthy", [f"{key}={value}" for key, value in overrides.items()]) for overrides in drawn]
    by_dtype: dict[str, list[Outcome]] = {}
    for overrides, trial, outcome in zip(drawn, trials, cells.verify(trials), strict=True):
        by_dtype.setdefault(str(overrides["dtype"]), []).append(outcome)
        if outcome.status != "pass":
            table.misses.append(f"`{' '.join(trial.overrides)}`: {outcome.status}: {outcome.reason}")

    table.rows = [_row(dtype, outcomes) for dtype, outcomes in by_dtype.items()]
    table.notes.append(
        f"Each run is a new engine with its own seed. Both kernels, both allocators and {len(GEOMETRIES)} geometries "
        "take turns; block size, padding, chunk size and window are drawn. To save time, all but "
        f"{runs // FULL_SIZE_EVERY} runs have {SMALL_LAYERS} layers, contexts of at most {max(SHORT_CONTEXTS)} tokens, "
        f"at most {max(FEW_SEQUENCES)} sequences, a pool of {SMALL_POOL_TOKENS:,} tokens "
        f"and `tracer.effort={SMALL_EFFORT}`."
    )
    return table
