"""What a sweep says while it works, and how often it reads and judges what is stored."""

import os
from collections import Counter
from dataclasses import replace

import pytest
from rich.console import Console

from harness.analysis.judging import Judge
from harness.config.grid import expand
from harness.store.run import CellFolder
from harness.sweep import main
from harness.sweep.workers import dispatch
from tests.replayed_sweep import BROKEN, ONE_CELL, ReplayedSweep
from tests.sabotage import wait_for

STOPPED = replace(BROKEN, evidence=replace(BROKEN.evidence, stopped_early=True))


@pytest.fixture
def replayed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ReplayedSweep(cli, monkeypatch)


def test_a_phase_reaches_a_pipe_before_its_work_starts(replayed, monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)

    def stop_with_what_was_printed(*_):
        raise RuntimeError(os.read(reader, 1000).decode())

    monkeypatch.setattr("harness.sweep.plan.build_question_set", stop_with_what_was_printed)
    grid = expand(ONE_CELL)
    with os.fdopen(reader), os.fdopen(writer, "w") as pipe, pytest.raises(RuntimeError, match="Loading the questions"):
        main.run_sweep(grid, Console(file=pipe), None)


@pytest.mark.parametrize("with_workers", [False, True])
def test_a_stored_cell_is_judged_once_and_its_baseline_is_not_read_for_each(replayed, monkeypatch, with_workers):
    grid = "block_size=16,32,48,64,80"
    assert replayed(grid, cell=STOPPED) == 1
    calls = Counter()
    judge, load, measure = Judge.cell, CellFolder.load, main._measure

    def counted_measure(*args):
        with monkeypatch.context() as patch:
            patch.setattr(Judge, "cell", lambda *given: calls.update(["judged"]) or judge(*given))
            patch.setattr(CellFolder, "load", lambda folder: calls.update([folder.path.name[:8]]) or load(folder))
            measure(*args)

    monkeypatch.setattr(main, "_measure", counted_measure)
    monkeypatch.setattr(main, "needs_workers", lambda _: with_workers)
    assert (replayed(grid), replayed.launches) == (1, 0)
    assert calls["judged"] == 5
    assert calls["baseline"] <= 3


def test_a_workers_phase_is_printed_while_it_still_runs(replayed, cli, monkeypatch):
    def run_job(jobs, position, env):
        jobs.post_phase(f"job {position}: sending probes")
        wait_for(lambda: not any(jobs.path.glob("phases/*")))

    monkeypatch.setattr(main, "needs_workers", lambda _: True)
    monkeypatch.setattr(dispatch, "run_job", run_job)
    monkeypatch.setattr(dispatch, "PHASE_POLL_S", 0.01)
    _, *printed = cli("sweep", *ONE_CELL)
    relayed = [line for line in "".join(printed).splitlines() if line.startswith("job ")]
    assert relayed == ["job 0: sending probes", "job 1: sending probes"]
