"""The tracer's benchmarks take nothing for a success that is not one."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from benchmarks import lanes
from benchmarks.table import Options
from benchmarks.tracer import cells, faults, healthy, location, smallest
from benchmarks.tracer.cells import Cells, Outcome, Trial
from benchmarks.tracer.injected.base import FIRED
from benchmarks.tracer.injected.catalogue import FURTHER
from harness.core.trace import Trace

CAUGHT = Outcome("regression", margin=9, triggered=True, seconds_to_alarm=1)


def misses(benchmark, outcome, sample):
    """What the benchmark says if every cell has this outcome."""
    with patch.object(benchmark, "Cells") as cells:
        cells().verify = lambda trials: [outcome] * len(trials)
        return benchmark.measure(Options(None, sample=sample)).misses


@pytest.mark.parametrize(
    ("change", "missed_groups"),
    [
        ({}, 0),
        ({"margin": 0.2, "false_hit": True}, 0),
        ({"margin": 4.9}, 2),
        ({"status": "pass", "margin": 0.2}, 3),
        ({"status": "error"}, 3),
        ({"status": "unsupported"}, 3),
        ({"triggered": False}, 3),
    ],
)
def test_a_fault_needs_its_trigger_an_alarm_and_a_margin(change, missed_groups):
    assert len(misses(faults, replace(CAUGHT, **change), 1)) == missed_groups


def test_every_fault_has_its_first_try():
    first_tries = json.loads(faults.FIRST_TRY.read_text())["faults"]
    assert list(first_tries) == [fault.__name__ for fault in FURTHER]


@pytest.mark.parametrize("status", ["pass", "regression", "error", "inconclusive", "unsupported"])
def test_healthy_takes_nothing_but_passes(status, tmp_path):
    with patch.object(healthy, "in_lanes", lambda _, planned, __: [[Outcome(status)]] * len(planned)):
        assert bool(healthy.measure(Options(tmp_path, sample=1)).misses) == (status != "pass")


def test_a_gpu_has_one_lane():
    assert lanes.lanes_for(["platform=gpu"], 4) == 1
    assert lanes.lanes_for(["platform=cpu"], 4) == 4


def test_a_page_is_located_only_by_its_own_layer_and_block():
    place = location.draw_place(0)
    right = replace(CAUGHT, layers=[place.layer], block=place.first_token // location.BLOCK_TOKENS)
    assert not misses(location, right, 1)
    for change in ({"layers": [0, 1, 2, 3]}, {"block": right.block + 1}, {"block": None}, {"status": "error"}):
        assert misses(location, replace(right, **change), 1)


@pytest.mark.parametrize("status", ["pass", "error"])
def test_smallest_counts_each_position_that_was_not_caught(status):
    assert not misses(smallest, CAUGHT, 2)
    assert len(misses(smallest, replace(CAUGHT, status=status), 2)) == 8


def test_a_cell_runs_once_until_the_code_changes(monkeypatch, tmp_path):
    (tmp_path / "server.log").write_text(FIRED)
    cell = SimpleNamespace(
        cell=SimpleNamespace(faulty=False),
        directory=tmp_path,
        verdict=SimpleNamespace(status="regression", reason=""),
        result=SimpleNamespace(trace=Trace("", seed=0, bound=0.5, largest_error=3)),
    )
    sweeps = []
    monkeypatch.setattr(cells, "sweep", lambda *_: sweeps.append(1) or SimpleNamespace(cells=[cell]))
    (outcome,) = Cells(tmp_path).verify([Trial("a", [])])
    assert (outcome.caught, outcome.margin) == (True, 6)
    assert Cells(tmp_path).verify([Trial("a", [])]) == [outcome]
    assert len(sweeps) == 1

    monkeypatch.setattr(cells, "code_stamp", lambda _: "edited")
    (tmp_path / "server.log").write_text("")
    assert not Cells(tmp_path).verify([Trial("a", [])])[0].caught


@pytest.mark.parametrize("max_lanes", [1, 2])
def test_lanes_do_each_job_once_and_keep_the_order(tmp_path, max_lanes):
    def run(job, _):
        (tmp_path / job).touch(exist_ok=False)
        return job.upper()

    assert lanes.in_lanes(run, list("abcde"), max_lanes) == list("ABCDE")
    assert sorted(path.name for path in tmp_path.iterdir()) == list("abcde")
