"""Devices and placement, with a script in the place of nvidia-smi."""

import io
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
import submitit
from rich.console import Console

from harness.config.grid import expand, literal
from harness.config.parallelism import needs_workers, width
from harness.core.cell import Result
from harness.core.evidence import Evidence, Geometry
from harness.engine.build import gpus, hardware
from harness.engine.devices import VISIBLE
from harness.store.run import RunFolder
from harness.sweep import plan, reuse
from harness.sweep.main import run_sweep
from harness.sweep.workers import slots
from harness.sweep.workers.cluster import cluster, launcher_settings
from harness.sweep.workers.jobs import WorkerLost, job_folder, run_job
from tests.conftest import ONE_CELL, SMALL_MODEL

NAMES = ["NVIDIA H100"] * 3 + ["NVIDIA A100"] * 2


@pytest.fixture
def five_gpus(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    rows = [f"{index}, GPU-{index}0ab, 580.1, {name}" for index, name in enumerate(NAMES)]
    program.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv(VISIBLE, raising=False)


def configured(*overrides):
    grid = expand(["platform=gpu", *ONE_CELL, *overrides])
    return grid.config, grid.groups[0].entries[0].cell


def test_only_visible_gpus_count(five_gpus, monkeypatch):
    assert (width(configured()[0]), width(configured("parallel=2")[0])) == (5, 2)
    monkeypatch.setenv(VISIBLE, "GPU-40ab,0,9,1")
    assert gpus() == ("NVIDIA A100", "NVIDIA H100")
    monkeypatch.setenv(VISIBLE, "3")
    assert (hardware("gpu"), needs_workers(configured()[0])) == ("NVIDIA A100", False)


@pytest.mark.parametrize(
    ("overrides", "needed"),
    [
        (["tp=2"], 2),
        (["tp=2", "engine.args='--pipeline-parallel-size=2 -dp 2'"], 8),
        (["engine.args='-tp 4'"], 4),
        (["tp=2", "pp=2"], 4),
        (["tp=2", "kv_connector=NixlConnector"], 4),
        (["tp=2", "kv_connector=NixlConnector", "prefill.tp=1"], 3),
    ],
)
def test_a_cell_needs_a_gpu_for_every_rank(overrides, needed):
    assert slots.gpus_needed(configured(*overrides)[1]) == needed


def test_a_cell_takes_gpus_of_one_kind_from_those_that_it_lists(five_gpus, tmp_path):
    everything, listed = (slots.devices_for(configured(*lines)[1]) for lines in ([], ["devices=[2,4]"]))
    with ExitStack() as held:
        taken = [held.enter_context(slots.reserve(everything, 2, tmp_path)) for _ in range(2)]
        taken.append(held.enter_context(slots.reserve(listed, 1, tmp_path)))
    assert [[device.token for device in slot] for slot in taken] == [["0", "1"], ["3", "4"], ["2"]]
    assert not slots.fits(listed, 2) and not slots.fits(everything, 4)


def test_no_device_ever_has_two_holders(five_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "POLL_S", 0.005)
    devices, holders, peaks = slots.devices_for(configured()[1]), Counter(), []

    def hold(count):
        with slots.reserve(devices, count, tmp_path) as taken:
            holders.update(taken)
            time.sleep(0.02)
            peaks.append(max(holders[device] for device in taken))
            holders.subtract(taken)

    threads = [threading.Thread(target=hold, args=(count,)) for count in [1, 2, 3] * 4]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert peaks == [1] * 12


def test_a_ray_task_asks_for_its_cells_gpus():
    assert launcher_settings(*configured("launcher=ray", "tp=2"))["ray"]["remote"]["num_gpus"] == 2


def test_the_slurm_preset_gives_an_sbatch_file_with_the_cells_gpus(tmp_path, monkeypatch):
    scripts = []

    def refuse(executor, *_):
        scripts.append(executor._executor._make_submission_file_text("true", "job"))
        raise ConnectionError

    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(submitit.AutoExecutor, "map_array", refuse)
    config, cell = configured("launcher=slurm", "tp=4", "hydra.launcher.partition=gpu")
    with job_folder(RunFolder(tmp_path)) as jobs, cluster(config, jobs) as submit, pytest.raises(ConnectionError):
        submit(0, cell)
    assert {"#SBATCH --gpus-per-node=4", "#SBATCH --partition=gpu"} <= set(scripts[0].splitlines())


def test_a_job_that_outlives_its_sweep_starts_nothing(tmp_path):
    with job_folder(RunFolder(tmp_path)) as jobs:
        assert jobs.leased
    with pytest.raises(WorkerLost, match="no sweep"):
        run_job(jobs, 0, {})


def test_what_the_backends_refuse_is_never_launched(five_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv(VISIBLE, "0,1")
    monkeypatch.setattr(plan, "declared_refusals", lambda cells, _: ["declared"] * len(cells))
    monkeypatch.setattr("harness.sweep.workers.dispatch.run_job", None)
    folders = [literal("runs_dir", tmp_path / "runs"), literal("reports_dir", tmp_path / "reports")]
    grid = expand([*ONE_CELL, "dataset=builtin-word-problems", "limit=1", "accuracy=shared", *folders])
    run = run_sweep(grid, Console(file=io.StringIO()), None)
    assert [(cell.verdict.status, cell.verdict.reason) for cell in run.cells] == [("unsupported", "declared")] * 2
    assert (run.exit_code, run.hardware) == (3, "NVIDIA H100")


def test_a_result_is_stale_once_the_hubs_cache_holds_another_revision(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "/cache/snapshots/new/config.json")
    cell = configured(f"model={SMALL_MODEL}")[1]
    old, new = (Result("measured", evidence=Evidence(Geometry(model_revision=name))) for name in ("old", "new"))
    assert (reuse.is_current(cell, old), reuse.is_current(cell, new)) == (False, True)
    assert reuse.is_current(replace(cell, args=("--revision=old",)), old)
