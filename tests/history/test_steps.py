"""The search for levels, on seeded noise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.history.steps import Sensitivity, find_levels

TIMING = Sensitivity(material=0.1, usual_noise=0.04)


def starts(values, sensitivity=TIMING):
    return [level.start for level in find_levels(np.array(values, dtype=float), sensitivity)]


@pytest.mark.parametrize("spread", [0, 0.03, 0.15])
def test_healthy_years_with_slow_nights_have_one_level(spread):
    rng = np.random.default_rng(0)
    for _ in range(20):
        values = rng.normal(0, spread, 365)
        values[rng.integers(0, 360, 4)] += 0.7
        assert starts(values) == [0]


def test_steps_are_placed_exactly_in_noise():
    values = np.random.default_rng(1).normal(0, 0.03, 365)
    values[100:200] += 0.3
    values[362:] += 0.3
    values[[50, 101]] += 1
    assert starts(values) == [0, 100, 200, 362]


def test_a_step_needs_both_size_and_significance():
    assert starts([0] * 100 + [0.09] * 100) == [0]
    assert starts([0] * 100 + [0.11] * 100) == [0, 100]
    assert starts([0] * 3 + [0.11] * 3) == [0]


def test_slow_drift_shows_as_a_step():
    assert len(starts(np.linspace(0, 0.3, 365))) > 1


def test_a_good_run_between_two_collapses_is_a_level():
    assert starts([0] * 9 + [1] * 4 + [0] + [1] * 2, Sensitivity(0.02, 0.005, min_runs=1)) == [0, 9, 13, 14]


@settings(max_examples=100)
@given(st.lists(st.sampled_from([0, 0.05, 0.2, 1, 50]), min_size=1, max_size=30), st.sampled_from([1, 3]))
def test_levels_cover_any_sequence_in_order(values, min_runs):
    levels = find_levels(np.array(values, dtype=float), Sensitivity(0.1, 0.01, min_runs))
    assert [index for level in levels for index in level.indices] == list(range(len(values)))
    assert all(level.stop > level.start for level in levels)
