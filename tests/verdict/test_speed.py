"""The intervals of paired timings, on simulated machines. benchmarks/turns.py checks them on engines."""

from dataclasses import replace

import numpy as np
import pytest

from harness.core.evidence import Evidence, TimedBatch, TimedRequest
from harness.verdict.records import Rules
from harness.verdict.speed import compare_speed
from tests.report_data import BUSY, QUIET


def timed(theirs, ours, side_by_side=True, contention=None):
    """Both sides give seconds, as [start][repeat]."""

    def batches(seconds, reference):
        for (start, repeat), each in np.ndenumerate(np.array(seconds, float)):
            requests = (TimedRequest(100 * each, 1000 * each, (), 32, 6),)
            yield TimedBatch(1, repeat, each, requests, contention, start, reference)

    own, others = tuple(batches(ours, "")), tuple(batches(theirs, "baseline"))
    return Evidence(timings=own, reference_timings=others, side_by_side=side_by_side)


def throughput(evidence, gate=False):
    return compare_speed("baseline", Evidence(), evidence, Rules(), gate)[1]


def test_drift_cancels_and_one_start_leaves_room_for_another():
    found = throughput(timed([[1, 2, 3]], [[1.25, 2.5, 3.75]]))
    assert (found.ratio, found.direction) == (pytest.approx(0.8), "slower")
    assert found.ratio_interval == pytest.approx((0.774, 0.827), abs=0.001)


def test_starts_that_agree_narrow_the_interval_and_others_widen_it():
    def width(factors):
        low, high = throughput(timed([[1, 1]] * len(factors), [[factor] * 2 for factor in factors])).interval
        return high / low

    assert width([1, 1, 1]) < width([1]) < 1.2 < width([0.9, 1, 1.1])


@pytest.mark.parametrize(
    ("starts", "side_by_side", "of_starts"), [(1, True, 0.01), (3, True, 0.01), (5, True, 0.05), (2, False, 0.2)]
)
def test_intervals_of_identical_cells_hold_1(starts, side_by_side, of_starts):
    rng = np.random.RandomState(0)

    def holds():
        drift = rng.normal(0, 0.3, (starts, 6))
        sides = np.exp(drift + rng.normal(0, of_starts, (2, starts, 1)) + rng.normal(0, 0.03, (2, starts, 6)))
        low, high = throughput(timed(*sides, side_by_side)).interval
        return low < 1 < high

    assert 0.9 <= np.mean([holds() for _ in range(100)]) < 1


def test_one_pair_of_alternating_starts_has_no_interval():
    found = throughput(timed([[1, 1, 1]], [[2, 2, 2]], side_by_side=False))
    assert (found.interval, found.direction) == (None, "")


@pytest.mark.parametrize(
    ("ours", "contention", "alarm"),
    [
        ([[1.5, 3.01, 4.5]] * 2, None, True),
        ([[1.5, 3.01, 4.5]] * 2, BUSY, False),
        ([[1.05, 2.1, 3.15]] * 2, None, False),
        ([[1, 2, 3], [2, 4, 6]], None, False),
    ],
)
def test_an_alarm_needs_every_start_past_the_margin_on_a_quiet_machine(ours, contention, alarm):
    evidence = timed([[1, 2, 3]] * 2, ours, contention=contention)
    assert throughput(evidence, gate=True).alarm == alarm
    assert not throughput(evidence).alarm


@pytest.mark.parametrize("side_by_side", [True, False])
def test_one_disturbed_batch_of_many_spoils_only_alternating_starts(side_by_side):
    evidence = timed([[1] * 30], [[2] * 30], side_by_side, QUIET)
    first, *rest = evidence.timings
    evidence = replace(evidence, timings=(replace(first, contention=BUSY), *rest))
    assert throughput(evidence, gate=True).alarm == side_by_side


def test_another_reference_is_compared_by_its_own_timings():
    evidence = timed([[1, 1.01]], [[2, 2.01]])
    _, found = compare_speed("anchor", replace(evidence, reference_timings=()), evidence, Rules(), gate=True)
    assert (found.ratio, found.paired, found.alarm) == (1, False, False)
