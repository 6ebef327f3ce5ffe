"""Error rates and power of the accuracy verdict, by simulation through the production tests.

Both runs of a healthy pair are drawn alike. A sweep's cells share one baseline, as real ones do.
Arguments: stored runs, whose flip rates are simulated too.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common import print_table
from harness.analysis.judging import judge_run
from harness.store.run import RunFolder
from harness.util.files import read_jsonl
from harness.verdict.budget import SHARES, alpha
from harness.verdict.paired import first_call, raises_alarm
from harness.verdict.records import Rules

QUESTIONS = 1319
FILTERS = 2
SWEEPS = 2000
TRIALS = 1000
STRICT_MISSES = 0.05  # Of the right answers, those that the strict filter does not find.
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


def _measured(folder: Path) -> tuple[float, float]:
    """The score and the flip rate of the noisiest comparison in a stored, healthy run."""
    comparisons = [comparison for cell in judge_run(RunFolder(folder)).cells for comparison in cell.verdict.comparisons]
    scores = [score for comparison in comparisons for score in comparison.scores]
    noisiest = max(scores, key=lambda score: score.lost + score.gained)
    return noisiest.reference_score, (noisiest.lost + noisiest.gained) / noisiest.n


def _published() -> dict[str, np.ndarray]:
    rows = [row for _, row in read_jsonl(Path(os.environ["GSM8K_DIR"], "example_model_solutions.jsonl"))]
    models = [key for key, value in rows[0].items() if isinstance(value, dict)]
    return {model: np.array([row[model]["is_correct"] for row in rows]) for model in models}


def _mixed_run(one: np.ndarray, other: np.ndarray) -> Run:
    """Each answer from either of two published models: the harshest noise, with real question difficulties."""
    return np.stack([np.where(rng.random(len(one)) < 0.5, one, other)] * FILTERS)


def _dropped(run: Run, score: float, drop: float) -> Run:
    return run & (rng.random(run.shape[1]) > drop / score)


def _false_alarms(draw: Callable[[], Run], cells: int) -> tuple[str, bool]:
    sweeps = 3 * SWEEPS if cells == 1 else SWEEPS
    alarms = 0
    for _ in range(sweeps):
        baseline = draw()
        alarms += any(_alarm(baseline, draw(), cells) for _ in range(cells))
    allowed = Rules.false_alarm_rate * (SHARES["accuracy"] + SHARES["early accuracy"])
    exceeded = stats.binomtest(alarms, sweeps, allowed, alternative="greater").pvalue < 0.01
    return f"{alarms / sweeps:.2%}", exceeded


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


def _questions_to_call(score: float, cells: int) -> int:
    """How many questions suffice for 95% of collapses to 2%."""
    level = alpha(Rules(comparisons=cells), "early accuracy", FILTERS)
    calls = []
    for _ in range(10 * TRIALS):
        before = rng.random(256) < score
        after = rng.random(256) < 0.02
        calls.append(first_call(np.cumsum(before & ~after), np.cumsum(~before & after), level) or QUESTIONS)
    return int(np.percentile(calls, 95, method="higher"))


def main() -> int:
    if not os.getenv("GSM8K_DIR"):
        print("Set GSM8K_DIR to a folder with example_model_solutions.jsonl.", file=sys.stderr)
        return 2
    sources = {f"score 0.8, {flips:.0%} flips": partial(_noisy_run, 0.8, flips) for flips in (0.01, 0.04, 0.08)}
    for folder in sys.argv[1:]:
        score, flips = _measured(Path(folder))
        sources[f"as measured: score {score:.2f}, {flips:.1%} flips"] = partial(_noisy_run, score, flips)
    published = _published()
    for one, other in combinations(published, 2):
        if one.split("_")[1] == other.split("_")[1]:
            flips = np.mean(published[one] != published[other]) / 2
            sources[f"{one} / {other}, {flips:.0%} flips"] = partial(_mixed_run, published[one], published[other])
    rows = []
    exceeded = False
    for name, draw in sources.items():
        single_rate, single_exceeded = _false_alarms(draw, 1)
        sweep_rate, sweep_exceeded = _false_alarms(draw, 12)
        rows.append([name, single_rate, sweep_rate, _drop_seen(draw, 1), _drop_seen(draw, 12)])
        exceeded |= single_exceeded or sweep_exceeded
    print_table(["data", "false alarms, 1 cell", "12 cells", "drop seen, 1 cell", "12 cells"], rows)
    calls = [[score, _questions_to_call(score, 1), _questions_to_call(score, 12)] for score in (0.8, 0.45)]
    print_table(["baseline", "questions to call a collapse, 1 cell", "12 cells"], calls)
    return int(exceeded)


if __name__ == "__main__":
    sys.exit(main())
