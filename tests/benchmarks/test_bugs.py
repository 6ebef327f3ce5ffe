from pathlib import Path

import pytest

from benchmarks.bugs import BUGS, result_of
from benchmarks.common import as_sweep
from benchmarks.tracer.cells import ONE_CELL, Outcome
from harness.config.grid import expand

ROOT = Path(__file__).parents[2]
PLAIN = BUGS[0]
CRASH = next(bug for bug in BUGS if bug.crash)
UNDONE = next(bug for bug in BUGS if bug.undone)


@pytest.mark.parametrize(
    ("bug", "outcome", "is_caught"),
    [
        (PLAIN, Outcome("regression"), True),
        (PLAIN, Outcome("pass"), False),
        (PLAIN, Outcome("error", "AssertionError"), False),
        (CRASH, Outcome("error", "AssertionError"), True),
        (CRASH, Outcome("error", "the port was taken"), False),
        (UNDONE, Outcome("regression", triggered=True), True),
        (UNDONE, Outcome("regression"), False),
    ],
)
def test_only_the_bugs_own_failure_counts_as_a_catch(bug, outcome, is_caught):
    assert (result_of(bug, outcome) == "caught") == is_caught


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_bug_is_one_cell(bug):
    assert len(expand(as_sweep(*ONE_CELL, *bug.overrides)).entries) == 1


def test_a_fuzzing_preset_lasts_an_hour(monkeypatch):
    monkeypatch.chdir(ROOT)
    grid = expand(as_sweep("experiment=fuzz"), ROOT / "benchmarks" / "conf")
    assert len(grid.entries) * grid.config.tracer.minutes >= 60
