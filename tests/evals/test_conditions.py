from dataclasses import replace

import pytest

from harness.core.evidence import BEYOND_WINDOW, PROBED_CONDITIONS, Evidence, Geometry, GroupGeometry
from harness.evals.probes import confirm
from harness.store.run import RunFolder

FULL = Geometry(groups=(GroupGeometry("FullAttentionSpec", 2),))
SLIDING = Geometry(groups=(GroupGeometry("SlidingWindowSpec", 2, window_tokens=40),))


def uncovered(evidence):
    return tuple(condition.name for condition in evidence.uncovered)


@pytest.mark.parametrize(("geometry", "may_have_window"), [(FULL, False), (SLIDING, True), (Geometry(), True)])
def test_without_probes_or_counters_no_condition_that_the_model_can_meet_is_covered(geometry, may_have_window):
    expected = tuple(name for name in PROBED_CONDITIONS if may_have_window or name != BEYOND_WINDOW)
    assert uncovered(Evidence(geometry)) == expected
    assert uncovered(Evidence(geometry, conditions=confirm({}, (), geometry))) == expected


def test_a_stored_run_of_a_model_without_a_window_lacks_nothing(stored_run):
    run = RunFolder(stored_run)
    baseline, *_, refused = (run.cell(entry.id).load().evidence for entry in run.manifest().entries)
    assert uncovered(baseline) == uncovered(refused) == ()
    assert uncovered(replace(baseline, geometry=SLIDING)) == (BEYOND_WINDOW,)
