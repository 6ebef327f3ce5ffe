"""History is green only if its newest run is, and a stored result never passes for a new one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Result
from harness.store.run import RunFolder
from tests import replayed_sweep
from tests.history.test_history import BROKEN, CELL, GAP, cached_night, cached_nights, real_night, started

INCONCLUSIVE = {"status": "inconclusive"}
PATCHED = "engine.env.PATCH=1"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweep(cli, monkeypatch):
    return replayed_sweep.ReplayedSweep(cli, monkeypatch)


def history(cli):
    return json.loads(cli("history", "--json")[1])


def assert_says(cli, code, cause):
    summary = history(cli)
    assert (summary["exit_code"], summary["status"]) == (code, {1: "regression", 3: "inconclusive"}[code])
    assert cause in summary["headline"] and cause in cli("history")[1]
    page = Path("reports/history/index.html").read_text()
    assert cause in page and '<h1 class="good"' not in page


@pytest.mark.parametrize("later_name", ["default", "later"])
def test_repeating_a_finished_sweep_keeps_its_start_and_the_later_regression(cli, sweep, later_name):
    assert sweep() == 0
    first_start = sweep.started_at()
    assert sweep(f"name={later_name}", PATCHED, cell=replayed_sweep.BROKEN) == 1
    assert (sweep(), sweep.launches, sweep.started_at()) == (0, 0, first_start)
    assert len(history(cli)["runs"]) == 2
    assert_says(cli, 1, "did not recover")
    assert (sweep("margin=5"), sweep.launches) == (0, 0)
    assert_says(cli, 1, "did not recover")


def test_a_resumed_sweep_is_new_only_in_what_it_measured(cli, sweep):
    assert sweep(cell=Result("error", "the port was taken")) == 3
    assert sweep("name=between", PATCHED) == 0
    assert (sweep(cell=replayed_sweep.BROKEN), sweep.launches) == (1, 1)
    assert sweep.started_at() > sweep.started_at("between")
    assert_says(cli, 1, "did not recover")


def test_a_borrowed_baseline_is_no_new_point(cli, sweep):
    assert sweep() == 0
    assert (sweep("name=second"), sweep.launches) == (0, 1)
    assert [series["points"] for series in history(cli)["series"]] == [1, 2]


def test_measuring_again_gives_a_new_start_and_keeps_the_old_figures(cli, sweep):
    assert sweep("remeasure=true") == 0
    first_start = sweep.started_at()
    assert (sweep("remeasure=true", cell=replayed_sweep.BROKEN), sweep.launches) == (1, 3)
    assert sweep.started_at() > first_start
    assert_says(cli, 1, "did not recover")


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:90])])
@pytest.mark.parametrize(
    "file", ["run.json", "exams/*", "cells/*9eb4aff5/result.json", "cells/base*/samples.jsonl", "ref*/*/probes.jsonl"]
)
def test_a_damaged_newest_run_is_no_pass(cli, file, spoil, cached):
    real_night(0)
    newest = real_night(1)
    if cached:
        assert history(cli)["exit_code"] == 0
    spoil(next(newest.path.glob(file)))
    assert_says(cli, 3, "runs/night 1")


def test_a_damaged_older_run_is_only_a_note(cli):
    index = real_night(0).path / "run.json"
    real_night(1)
    index.write_bytes(index.read_bytes()[:200])
    summary = history(cli)
    assert (summary["exit_code"], len(summary["skipped"])) == (0, 1)


def test_a_night_that_never_got_to_its_sweep_is_no_pass(cli):
    cached_night(0, {})
    Path("runs/nightly/n1").mkdir()
    Path("runs/nightly/n1/night.json").write_text(json.dumps({"started_at": started(1)}))
    assert_says(cli, 3, "runs/nightly/n1")
    cached_night(2, {})
    assert history(cli)["exit_code"] == 0


@pytest.mark.parametrize(
    ("nights", "code", "cause"),
    [
        ([INCONCLUSIVE] * 6, 3, "inconclusive in 1 cell"),
        ([{}] + [INCONCLUSIVE] * 6, 3, "inconclusive in 1 cell"),
        ([{}, GAP], 3, "could not measure 1 cell"),
        ([GAP, GAP], 3, "could not measure 1 cell"),
        ([INCONCLUSIVE, GAP | {"status": "unsupported"}], 3, "no run has passed"),
        ([{}, GAP | {"status": "unsupported"}], 3, "passed no cell"),
        ([BROKEN], 1, "from the first run on"),
        ([BROKEN, BROKEN, GAP], 1, "from the first run on"),
    ],
)
def test_the_absence_of_a_step_is_no_pass(cli, nights, code, cause):
    cached_nights(*nights)
    assert_says(cli, code, cause)


def test_a_known_failure_needs_no_verdict(cli):
    cached_night(0, {}, BROKEN | {"cell": replace(CELL, block_size=32), "excused": True})
    assert history(cli)["exit_code"] == 0


def test_a_refused_history_leaves_no_green_page(cli):
    cached_nights({}, {})
    assert history(cli)["exit_code"] == 0
    shutil.rmtree("runs/nightly")
    assert cli("history")[0] == 2
    assert "no stored run" in Path("reports/history/index.html").read_text()


@pytest.mark.parametrize("nights", [[{}, BROKEN], [BROKEN], [BROKEN, BROKEN, GAP]])
def test_a_regression_is_a_verdict(cli, nights):
    cached_nights(*nights)
    code, output, _ = cli("history")
    assert code == 1
    assert "No verdict" not in output + Path("reports/history/index.html").read_text()
    assert history(cli)["no_verdict"] == []


def test_what_was_not_measured_is_still_named_beside_a_regression(cli):
    never_measured = GAP | {"cell": replace(CELL, block_size=32)}
    cached_night(0, {}, never_measured)
    cached_night(1, BROKEN, never_measured)
    Path("runs/nightly/n2").mkdir()
    Path("runs/nightly/n2/night.json").write_text(json.dumps({"started_at": started(2)}))
    summary = history(cli)
    assert (summary["exit_code"], summary["no_verdict"]) == (1, [])
    assert "block_size=32" in summary["notes"][0] and "newest" in summary["notes"][1]


def test_a_named_backend_that_never_ran_is_no_pass(cli):
    cached_night(0, {}, GAP | {"status": "unsupported", "cell": replace(CELL, backend="TRITON_ATTN")})
    assert history(cli)["exit_code"] == 0
    run = RunFolder(Path("runs/nightly/n0"))
    manifest = replace(run.unlinked_manifest(), command="kvharness sweep backend=FLASHINFER,TRITON_ATTN")
    run.save_manifest(manifest, amend=True)
    assert_says(cli, 3, "backend=TRITON_ATTN")


@pytest.mark.parametrize("runs", ["runs", "missing"])
def test_a_page_that_is_not_a_history_is_left_alone(cli, runs):
    cached_night(0, {})
    Path("index.html").write_text("<title>kvharness: my notes</title>")
    code, _, error = cli("history", runs, "--out", ".")
    assert (code, "not a history page" in error) == (2, True)
    assert "my notes" in Path("index.html").read_text()
