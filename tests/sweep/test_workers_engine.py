"""Real sweeps through workers: side by side, on a local Ray cluster, and under submitit's local executor."""

import os
import threading

import psutil
import pytest

from harness.sweep.workers import dispatch
from tests import sabotage
from tests.sabotage import SHORT, alive, cells, orders, wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.long,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores"),
]

GRID = (*SHORT, "padding=align", "fault=none,padded-page-stride", "reuse_baselines=false")


def verdicts(run):
    return [(cell.cell, cell.verdict.status, cell.verdict.detectors) for cell in run.cells]


@pytest.mark.parametrize("launcher", ["ray", "local"])
def test_a_launcher_gives_the_verdicts_of_a_plain_run(sweep, launcher):
    plain = sweep("name=plain", *GRID)
    assert [cell.verdict.status for cell in plain.cells] == ["pass", "pass", "regression"]
    assert verdicts(sweep(f"name={launcher}", f"launcher={launcher}", "cores=1", *GRID)) == verdicts(plain)


@pytest.mark.parametrize("how", ["parallel=2", "launcher=ray", "launcher=local"])
def test_cells_have_cores_of_their_own_and_a_lost_worker_costs_only_its_cell(sweep, tiny_model, how):
    lines, seen = (f"name=lost-{how.replace('=', '-')}", how, "cores=1", *cells(2)), {}

    def workers():
        return [child for child in psutil.Process().children(recursive=True) if is_worker(child)]

    def is_worker(process):
        return any("workers.worker" in word for word in (process.cmdline() if alive([process]) else ()))

    def lose_a_worker():
        reached = tiny_model / sabotage.REACHED
        engine = psutil.Process(int(wait_for(lambda: reached.exists() and reached.read_text())))
        worker = next(parent for parent in engine.parents() if is_worker(parent))
        seen.update(engine=engine.cpu_affinity(), tree=worker.children(recursive=True))
        seen["others"] = [other.cpu_affinity() for other in workers() if other != worker]
        # Under a launcher its own process dies, as when a node does.
        (worker if how == "parallel=2" else worker.parent()).kill()

    with orders(tiny_model, {1: "wait"}):
        threading.Thread(target=lose_a_worker, daemon=True).start()
        run = sweep(*lines)
    assert [cell.verdict.status for cell in run.cells] == ["pass", "error", "pass"]
    assert run.cells[1].verdict.reason.startswith("its worker was lost")
    assert "APIServer" in run.cells[1].result.log_tail
    assert len(seen["engine"]) == 1 and seen["engine"] not in seen["others"]
    assert {cell.hardware.rpartition(", ")[2] for cell in run.cells} == {"1 cores"}
    wait_for(lambda: not alive(seen["tree"]), 60)
    if how != "parallel=2":
        again = sweep(*lines)
        assert [cell.verdict.status for cell in again.cells] == ["pass"] * 3
        assert [again.cells[at].result for at in (0, 2)] == [run.cells[at].result for at in (0, 2)]


def test_a_cell_that_lands_on_other_hardware_gets_a_baseline_from_there(sweep, monkeypatch):
    run_job, cores = dispatch.run_job, sorted(os.sched_getaffinity(0))

    def on_two_kinds(jobs, position, env):
        os.sched_setaffinity(0, cores[: 1 if position == 2 else 2])  # Of this thread, and so of its worker.
        run_job(jobs, position, env)

    monkeypatch.setattr(dispatch, "run_job", on_two_kinds)
    monkeypatch.setattr("harness.sweep.main.needs_workers", lambda _: True)
    run = sweep("name=mixed", *cells(2))
    assert [(cell.is_baseline, cell.hardware[-7:], cell.verdict.status) for cell in run.cells] == [
        (True, "2 cores", "pass"),
        (False, "2 cores", "pass"),
        (True, "1 cores", "pass"),
        (False, "1 cores", "pass"),
    ]
    assert [cell.baseline_id for cell in run.cells[1::2]] == [cell.id for cell in run.cells[::2]]
    monkeypatch.setattr(dispatch, "run_job", None)
    assert sweep("name=mixed", *cells(2)).cells == run.cells
