"""Tests accuracy question by question. Only flips count: `lost` (right to wrong) and `gained`."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy import optimize, stats

from harness.core.evidence import Evidence
from harness.verdict.records import PairedScore, Rules, alpha

POWER = 0.8
MIN_REFERENCE_SCORE = 0.1
# Under each alternative, the share of flips that are losses; and the stake on it.
BETS, STAKES = np.array([0.8, 0.97]), np.array([0.1, 0.9])


def first_call(lost: np.ndarray, gained: np.ndarray, level: float) -> int | None:
    """Returns after how many questions a collapse is called, given running totals of flips.

    The staked likelihood ratio is a supermartingale while losses are no likelier than gains. So by
    Ville's inequality it ever reaches 1/level with probability at most `level`, however often we
    look.
    """
    log_ratios = np.outer(lost, np.log(2 * BETS)) + np.outer(gained, np.log(2 * (1 - BETS)))
    called = np.logaddexp(*(log_ratios + np.log(STAKES)).T) >= -math.log(level)
    return int(called.argmax()) + 1 if called.any() else None


@cache
def _limits(count: int, n: int, tail: float) -> tuple[float, float]:
    return tuple(stats.binomtest(count, n).proportion_ci(1 - 2 * tail, method="exact"))


def drop_bound(lost: int, gained: int, n: int, tail: float) -> float:
    """Bounds the drop from above, by the exact limits of both flip rates combined with MOVER."""
    loss = lost / n
    gain = gained / n
    above = _limits(lost, n, tail)[1] - loss
    below = gain - _limits(gained, n, tail)[0]
    opposition = math.sqrt(loss * gain / ((1 - loss) * (1 - gain))) if lost and gained else 0.0
    return loss - gain + math.sqrt(above**2 + below**2 + 2 * opposition * above * below)


@cache
def p_value(lost: int, gained: int) -> float:
    """Runs McNemar's exact test, one-sided."""
    return float(stats.binomtest(lost, lost + gained, alternative="greater").pvalue) if lost else 1.0


@cache
def detectable_losses(noise_each_way: int, level: float) -> float:
    """Returns the expected number of extra losses that the exact test sees with probability POWER."""
    gains = np.arange(2 * noise_each_way + 20)
    chance = stats.poisson.pmf(gains, noise_each_way)
    too_few_losses = stats.nbinom.isf(level, gains + 1, 0.5)

    def power_gap(extra: float) -> float:
        return float(chance @ stats.poisson.sf(too_few_losses, noise_each_way + extra)) - POWER

    return optimize.brentq(power_gap, 0, 2 * too_few_losses[-1] + 10)


def raises_alarm(losses: np.ndarray, gains: np.ndarray, filters: int, rules: Rules) -> bool:
    """Runs the exact test at the end, and the sequential one at every point of these running totals."""
    at_the_end = p_value(int(losses[-1]), int(gains[-1])) <= alpha(rules, "accuracy", filters)
    return at_the_end or first_call(losses, gains, alpha(rules, "early accuracy", filters)) is not None


def paired_score(name: str, pairs: Sequence[tuple[bool, bool]], filters: int, rules: Rules) -> PairedScore:
    """Scores `pairs`, which say in the seeded order whether the reference and the cell were right."""
    before, after = np.asarray(pairs, dtype=bool).T
    losses = np.cumsum(before & ~after)
    gains = np.cumsum(~before & after)
    n = len(pairs)
    lost = int(losses[-1])
    gained = int(gains[-1])
    right = int(before.sum())
    detectable = detectable_losses(min(lost, gained), alpha(rules, "accuracy", filters))
    return PairedScore(
        filter=name,
        n=n,
        reference_score=right / n,
        score=float(after.mean()),
        lost=lost,
        gained=gained,
        drop_interval=(-drop_bound(gained, lost, n, 0.025), drop_bound(lost, gained, n, 0.025)),
        drop_bound=drop_bound(lost, gained, n, 0.05),
        p_value=p_value(lost, gained),
        detectable_drop=detectable / n if detectable <= right else None,
        # A score that has less than the margin to lose stays inside it however broken the cell is.
        has_power=bool(right / n >= MIN_REFERENCE_SCORE and _limits(right, n, 0.05)[0] > rules.margin_points / 100),
        alarm=raises_alarm(losses, gains, filters, rules),
        called_after=first_call(losses, gains, alpha(rules, "early accuracy", filters)),
    )


def paired_scores(reference: Evidence, cell: Evidence, rules: Rules) -> tuple[tuple[PairedScore, ...], int]:
    """Pairs the scores under each filter, and counts the cell's questions that lack a partner under any."""
    before = {(sample.id, sample.prompt_hash): sample.correct for sample in reference.samples}
    pairs: dict[str, list[tuple[bool, bool]]] = {}
    for sample in (*cell.samples, *reference.samples):
        for name in sample.correct:
            pairs.setdefault(name, [])
    unpaired = 0
    for sample in cell.samples:
        old_marks = before.pop((sample.id, sample.prompt_hash), {})
        shared = old_marks.keys() & sample.correct.keys()
        for name in shared:
            pairs[name].append((old_marks[name], sample.correct[name]))
        if not shared or shared != pairs.keys():
            unpaired += 1
    scored = [name for name in pairs if pairs[name]]
    return tuple(paired_score(name, pairs[name], len(scored), rules) for name in scored), unpaired
