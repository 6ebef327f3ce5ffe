import pytest

from benchmarks.table import Table
from benchmarks.turns import BASELINE, CONTROL, add_changes, change, labelled_cells
from harness.config.grid import expand
from harness.core.evidence import TimedBatch, TimedRequest


def batch(seconds):
    return TimedBatch(1, 0, seconds, (TimedRequest(500 * seconds, 1000 * seconds, (1.0,), 4, 2),))


def drifting_launch(slowdowns):
    """The machine gets three times slower within the launch."""
    return [{label: batch(pace * factor) for label, factor in slowdowns.items()} for pace in (1, 2, 3)]


def test_drift_cancels_and_what_differs_between_launches_widens_the_interval():
    alike = [drifting_launch({BASELINE: 1, "cell": 1.1})] * 3
    unlike = [drifting_launch({BASELINE: 1, "cell": factor}) for factor in (1, 1.1, 1.21)]
    assert change(alike, "cell", 1, "ttft_p50_ms") == pytest.approx((0.1, 0))
    assert change(alike, "cell", 1, "output_tokens_per_s") == pytest.approx((1 / 1.1 - 1, 0))
    assert change(unlike, "cell", 1, "ttft_p50_ms") == pytest.approx((0.1, 0.267), abs=0.001)


@pytest.mark.parametrize(("factor", "agree"), [(1.02, True), (1.04, False), (0.96, False)])
def test_two_baselines_have_to_agree(factor, agree):
    launches = [drifting_launch({BASELINE: 1, CONTROL: factor})] * 2
    table = Table("Turns", [])
    add_changes(table, "model", launches, [1])
    assert bool(table.misses) != agree


def test_cells_are_labelled_by_what_tells_them_apart():
    (group,) = expand(["platform=cpu", "backend=sdpa", "block_size=16", "padding=none,align"]).groups
    assert list(labelled_cells(group)) == [BASELINE, CONTROL, "padding=none", "padding=align"]
