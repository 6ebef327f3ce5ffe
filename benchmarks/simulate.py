"""Error rates and power of the accuracy verdict, by simulation through the production tests.

Both runs of a healthy pair are drawn alike. A sweep's cells share one baseline, as real ones do.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import combinations, product
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.table import Options, Table
from harness.util.errors import UsageError
from harness.util.files import read_jsonl
from harness.verdict.paired import raises_alarm
from harness.verdict.records import SHARES, Rules

QUESTIONS = 1319
FILTERS = 2
SWEEPS = 2000
TRIALS = 1000
STRICT_MISSES = 0.05  # Of the right answers, those that the strict filter does not find.
TYPICAL = "score 0.8, 4% flips"
rng = np.random.default_rng(0)

Run = np.ndarray  # [filter, question], right or wrong


def _alarm(baseline: Run, cell: Run, cells: int) -> bool:
    """The final test, or an early stop at any look."""
    rules = Rules(comparisons=cells)
    flips = zip(np.cumsum(baseline & ~cell, axis=1), np.cumsum(~baseline & cell, axis=1), strict=True)
    return any(raises_alarm(lost, gained, FILTERS, rules) for lost, gained in flips)


def _noisy_run(score: float, flips: float) -> Run:
    """Twice `flips` of the questions are coin tosses, so that two runs differ on `flips` of them."""
    place = np.random.default_rng(1).random((2, QUESTIONS))
    chance = np.where(place[0] < 2 * flips, 0.5, place[0] < score + flips)
    right = rng.random(QUESTIONS) < chance
    return np.stack([right, right & (place[1] > STRICT_MISSES)])


def _published() -> dict[str, np.ndarray]:
    rows = [row for _, row in read_jsonl(Path(os.environ["GSM8K_DIR"], "example_model_solutions.jsonl"))]
    models = [key for key, value in rows[0].items() if isinstance(value, dict)]
    return {model: np.array([row[model]["is_correct"] for row in rows]) for model in models}


def _mixed_run(one: np.ndarray, other: np.ndarray) -> Run:
    """Each answer from either of two published models: the harshest noise, with real question difficulties."""
    return np.stack([np.where(rng.random(len(one)) < 0.5, one, other)] * FILTERS)


def _dropped(run: Run, score: float, drop: float) -> Run:
    return run & (rng.random(run.shape[1]) > drop / score)


def _false_alarms(draw: Callable[[], Run], cells: int) -> tuple[float, bool]:
    sweeps = 3 * SWEEPS if cells == 1 else SWEEPS
    alarms = 0
    for _ in range(sweeps):
        baseline = draw()
        alarms += any(_alarm(baseline, draw(), cells) for _ in range(cells))
    allowed = Rules.false_alarm_rate * (SHARES["accuracy"] + SHARES["early accuracy"])
    exceeded = stats.binomtest(alarms, sweeps, allowed, alternative="greater").pvalue < 0.01
    return alarms / sweeps, exceeded


def _drop_seen(draw: Callable[[], Run], cells: int) -> str:
    """The drop, to a tenth of a point, that raises the alarm in 80% of trials."""
    score = float(np.mean([draw()[0].mean() for _ in range(100)]))
    low, high = 0, 128
    while high - low > 1:
        tenths = (low + high) // 2
        seen = sum(_alarm(draw(), _dropped(draw(), score, tenths / 1000), cells) for _ in range(TRIALS))
        if seen >= 0.8 * TRIALS:
            high = tenths
        else:
            low = tenths
    return f"{high / 10:.1f}"


def measure(options: Options) -> Table:
    if not os.getenv("GSM8K_DIR"):
        raise UsageError("set GSM8K_DIR to a folder with example_model_solutions.jsonl")
    sources = {f"score 0.8, {flips:.0%} flips": partial(_noisy_run, 0.8, flips) for flips in (0.01, 0.04, 0.08)}
    published = _published()
    for one, other in combinations(published, 2):
        if one.split("_")[1] == other.split("_")[1]:
            flips = np.mean(published[one] != published[other]) / 2
            sources[f"{one} / {other}, {flips:.0%} flips"] = partial(_mixed_run, published[one], published[other])

    table = Table("The accuracy verdict", ["data", "cells", "false alarms", "drop seen, in points"])
    rates = []
    drops = {}
    for (name, draw), cells in product(sources.items(), (1, 12)):
        rate, exceeded = _false_alarms(draw, cells)
        rates.append(rate)
        drops[name, cells] = _drop_seen(draw, cells)
        table.rows.append([name, cells, f"{rate:.2%}", drops[name, cells]])
        if exceeded:
            table.misses.append(f"{name}: {rate:.2%} false alarms")
    table.figures["False alarms a sweep, where 1% is allowed"] = f"{max(rates):.1%} or less"
    table.figures["The drop that is seen 80% of the time, at 4% flips"] = (
        f"{drops[TYPICAL, 1]} points; {drops[TYPICAL, 12]} in a sweep of 12 cells"
    )
    table.notes.append(
        f"Simulated runs of {QUESTIONS:,} questions go through the product's own tests, with a look after every "
        "question. Healthy pairs flip 1% to 15% of their answers; the noisiest mix the model solutions that gsm8k's "
        "authors published. No flip rate has been measured on a GPU."
    )
    return table
