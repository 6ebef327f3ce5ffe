"""A failure outlives the next sweep, and history's cache hides no damage."""

from pathlib import Path

import pytest

from harness.analysis.failures import keep_failures
from harness.analysis.judging import judge_run
from harness.store.figures import find_runs
from harness.store.run import RunFolder
from tests.analysis.stored import BROKEN, CRASH, WRONG, store, swept, verified
from tests.replayed_sweep import BROKEN as BROKEN_ANSWERS
from tests.replayed_sweep import ReplayedSweep


def with_log_and_replay(folder):
    folder.log.write_text("the log")
    folder.replay.mkdir()
    (folder.replay / "replay.py").write_text("the replay")


@pytest.mark.parametrize("failure", [verified(WRONG), verified(CRASH), swept(BROKEN), swept(tracer=WRONG)])
def test_a_failure_is_kept_once_as_a_run_of_its_own(tmp_path, failure):
    run = store(tmp_path, failure, verified())
    with_log_and_replay(run.cell("cell-0"))
    verdict = judge_run(run).cells[-2].verdict
    kept = RunFolder(keep_failures(run))
    assert keep_failures(run) is None

    run.cell("cell-0").begin(failure[0].cell)
    assert (judge_run(kept).cells[-1].id, judge_run(kept).cells[-1].verdict) == ("cell-0", verdict)
    assert kept.cell("cell-0").log.read_text() == "the log"
    assert (kept.cell("cell-0").replay / "replay.py").read_text() == "the replay"
    assert list(find_runs(tmp_path)) == [run]

    run.cell("cell-0").save(CRASH)
    assert keep_failures(run) not in (None, kept.path)


def test_nothing_is_kept_of_a_passing_run_or_an_empty_folder(tmp_path):
    assert keep_failures(store(tmp_path / "run", swept())) is None
    assert keep_failures(RunFolder(tmp_path / "new")) is None
    assert not list(tmp_path.rglob("failed"))


def test_a_damaged_index_loses_no_replay(tmp_path):
    run = store(tmp_path, verified(WRONG))
    with_log_and_replay(run.cell("cell-0"))
    (tmp_path / "run.json").write_text("{")
    assert (RunFolder(keep_failures(run)).cell("cell-0").replay / "replay.py").read_text() == "the replay"


def test_a_sweep_keeps_the_failure_that_it_measures_again(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    sweep = ReplayedSweep(cli, monkeypatch)
    assert (sweep(cell=BROKEN_ANSWERS), sweep("remeasure=true")) == (1, 0)
    (kept,) = Path("runs/default/failed").iterdir()
    assert judge_run(RunFolder(kept)).exit_code == 1


@pytest.mark.parametrize("damaged", ["old", "new"])
def test_history_names_a_cut_tracer_result_despite_its_cache(cli, tmp_path, damaged):
    for name, day in (("old", "01"), ("new", "02")):
        store(tmp_path / "runs" / name, swept(), started_at=f"2025-01-{day}T00:00:00+00:00")
    history = ("history", tmp_path / "runs", "--out", tmp_path / "out")
    assert cli(*history)[0] == 0
    result = tmp_path / "runs" / damaged / "cells/cell-0/tracer/result.json"
    result.write_text(result.read_text()[:100])
    code, output, error = cli(*history)
    assert "tracer/result.json: damaged" in "".join((output + error).split("\n"))
    assert code != 0 or damaged == "old"
