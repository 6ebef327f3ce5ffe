"""Which launches a sweep makes, over answers that an engine once gave."""

import asyncio
import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Result
from harness.core.trace import Fault
from harness.sweep import plan
from tests.replayed_sweep import BROKEN, HEALTHY, ONE_CELL, RIGHT_TRACE, WRONG_TRACE, ReplayedSweep

CRASH = Result("error", "the engine died", command="vllm serve", crashes=1)
PARTIAL = replace(RIGHT_TRACE, trace=replace(RIGHT_TRACE.trace, not_mirrored=("the draft model",)))
ALL = ["baseline", "floor", "paged"]
TRACER_CELL = ("platform=cpu", "backend=paged", "block_size=32", "padding=none")


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ReplayedSweep(cli, monkeypatch)


def cells(name="default"):
    return json.loads(Path("reports", name, "status.json").read_text())["cells"]


@pytest.mark.parametrize(
    ("overrides", "tracer", "probed"),
    [
        ([], RIGHT_TRACE, []),
        ([], PARTIAL, ALL),
        ([], Result("unsupported", "no tracer mirrors this model"), ALL),
        (["tracer.enabled=false"], RIGHT_TRACE, ALL),
        (["probes.enabled=true"], RIGHT_TRACE, ALL),
        (["probes.enabled=false"], PARTIAL, []),
    ],
)
def test_probes_are_sent_only_where_no_tracer_stands_for_the_cell(sweep, overrides, tracer, probed):
    sweep(*overrides, tracer=tracer)
    assert sweep.probed == probed


def test_a_stored_baseline_answers_the_probes_once_a_cell_needs_them(sweep):
    assert (sweep(), sweep.probed) == (0, [])
    sweep("block_size=32,64", tracer=PARTIAL)
    assert (sweep.tracers, sweep.probed) == (1, ALL)
    sweep("block_size=32,64")
    assert (sweep.tracers, sweep.launches) == (0, 0)


def test_a_cell_that_the_engine_refuses_costs_the_baseline_no_probes(sweep):
    refused = Result("unsupported", "by design", command="vllm serve", seconds=1)
    sweep(tracer=refused, cell=refused)
    assert "baseline" not in sweep.probed


def test_a_tracer_that_passed_before_and_crashes_is_tried_again_and_keeps_both_logs(sweep):
    assert (sweep("name=new", tracer=CRASH), sweep.tracers) == (3, 2)
    assert sweep("name=main") == 0
    results = iter([CRASH, RIGHT_TRACE])
    assert sweep("name=patch", "against=runs/main", tracer=lambda: next(results)) == 0
    assert sweep("name=twice", "against=runs/main", tracer=CRASH) == 1
    logs = Path("runs/patch").rglob("cells/paged-*/tracer/server.log")
    assert sorted(log.read_text() for log in logs) == ["tracer 1", "tracer 2"]


def test_the_budget_stops_a_running_cell_and_the_same_command_carries_on(sweep, monkeypatch):
    def endless():
        monkeypatch.setattr(plan.SweepPlan, "seconds_left", lambda _: -1)
        asyncio.run(asyncio.Event().wait())

    def last_tracer_ends():
        monkeypatch.setattr(plan.SweepPlan, "seconds_left", lambda _: next(left))
        return RIGHT_TRACE

    left = iter([999] * 4 + [1, 1])  # It is asked twice for a launch: the baseline, its floor, then the cell.
    monkeypatch.setattr(plan.SweepPlan, "seconds_left", lambda _: 999)
    assert sweep("budget_minutes=5", tracer=last_tracer_ends, cell=endless) == 3
    assert cells()[1]["reason"].startswith("stopped: budget_minutes=5 was spent")
    assert (sweep("budget_minutes=5"), sweep.launches) == (3, 0)
    monkeypatch.setattr(plan.SweepPlan, "seconds_left", lambda _: 999)
    assert (sweep("budget_minutes=5"), sweep.launches) == (0, 1)


def test_verify_launches_only_tracers_and_records_what_was_typed(sweep, cli):
    assert cli("verify", *TRACER_CELL)[0] == 0
    assert (sweep.tracers, sweep.launches) == (1, 0)
    command = json.loads(Path("runs/verify/run.json").read_text())["command"]
    assert shlex.split(command) == ["kvharness", "verify", *TRACER_CELL]


def test_a_dry_run_estimates_each_cell(tmp_path):
    import kvharness

    def minutes(*overrides):
        return list(kvharness.sweep(*ONE_CELL, *overrides, dry_run=True).cells["minutes"])

    baseline, floor, cell = minutes()
    assert 0 < floor < baseline < cell
    assert minutes("limit=200")[2] > 3 * cell
    assert minutes("timing.output_tokens=1")[2] < cell < minutes("timing.starts=3")[2]
    assert 30 < minutes("tracer.minutes=30")[2] < 32
    assert "over budget_minutes" in kvharness.sweep(*ONE_CELL, "budget_minutes=0.1", dry_run=True).reason


def test_repeating_verify_keeps_the_failure_and_the_run_that_it_came_from(sweep, cli):
    sweep.tracer = WRONG_TRACE
    assert cli("verify", *TRACER_CELL)[0] == 1
    (cell,) = Path("runs/verify/cells").iterdir()
    (cell / "replay").mkdir()
    (cell / "replay" / "replay.py").write_text("the first")
    sweep.tracer = RIGHT_TRACE
    assert cli("verify", *TRACER_CELL)[0] == 0
    (kept,) = Path("runs/verify/failed").iterdir()
    assert (kept / "cells" / cell.name / "replay" / "replay.py").read_text() == "the first"
    assert cli("report", kept, "--out", "kept")[0] == 1


def test_a_known_bug_in_both_tracers_neither_spoils_nor_fakes_a_reproduction(sweep, cli):
    Path("known.yaml").write_text(
        "- {cell: {platform: cpu}, signature: {first_context: 1}, reason: stale, link: 'https://example.org'}"
    )

    def reproduce(first_context, broken):
        fault = Fault((0,), (0,), "decode", (first_context, 36))
        sweep.tracer = sweep.baseline_tracer = replace(WRONG_TRACE, trace=replace(WRONG_TRACE.trace, fault=fault))
        sweep.cell = iter([broken, HEALTHY]).__next__
        return cli("reproduce", "dirty-tail", *ONE_CELL, "known_failures=known.yaml", "remeasure=true")[0]

    assert [reproduce(1, BROKEN), reproduce(1, HEALTHY), reproduce(17, BROKEN)] == [0, 3, 1]
