"""What can go wrong around a real engine. Each time the cell is an error with its cause, and nothing is lost."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from harness.analysis.judging import judge_run
from harness.config.grid import literal
from harness.store import run as store
from harness.store.run import RunFolder
from harness.util.errors import UsageError
from tests import sabotage
from tests.sabotage import SHORT, alive, cells, orders, wait_for

pytestmark = pytest.mark.engine

CAUSES = {
    "die at start": "sabotaged at start",
    "die": "EngineCore",
    "hang": "no reply for 6 s",
    "return 500": "HTTP 500",
    "cut a stream": "the stream was cut",
    "send NaN": "NaN",
}
MISHAPS = ("name=mishaps", *cells(len(CAUSES) + 1))


@pytest.fixture(autouse=True)
def interruptible():
    """A shell's background job starts with SIGINT ignored, and hands that on to its children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def engines():
    return alive(child for child in psutil.Process().children(recursive=True) if "VLLM" in child.name())


def statuses(run):
    return [cell.verdict.status for cell in run.cells]


def reported(workspace, name):
    return json.loads((workspace / "reports" / name / "status.json").read_text())


@pytest.fixture(scope="module")
def mishaps(sweep, tiny_model):
    with orders(tiny_model, dict(enumerate(CAUSES, 1))):
        return sweep(*MISHAPS, "request_timeout_s=6")


@pytest.mark.parametrize("order", CAUSES)
def test_a_failing_engine_is_an_error_with_its_cause_and_its_log(mishaps, order):
    cell = mishaps.cells[list(CAUSES).index(order) + 1]
    assert cell.verdict.status == "error"
    assert CAUSES[order] in cell.verdict.reason
    assert "APIServer" in cell.result.log_tail
    assert bool(cell.result.crashes) == (order in ("die at start", "die", "hang"))


def test_the_sweep_goes_on_and_the_same_command_makes_up_for_them(sweep, mishaps):
    assert (statuses(mishaps)[-1], mishaps.exit_code, engines()) == ("pass", 3, [])
    again = sweep(*MISHAPS)
    assert set(statuses(again)) == {"pass"}
    assert [again.cells[at].result for at in (0, -1)] == [mishaps.cells[at].result for at in (0, -1)]


def test_an_engine_that_cannot_get_its_memory(sweep):
    run = sweep("name=memory", *SHORT, "baseline.engine.args=''", f"engine.args='--kv-cache-memory-bytes={2**50}'")
    assert statuses(run) == ["pass", "error"]
    assert "memory" in run.cells[1].verdict.reason
    assert not engines()


def test_a_kill_by_the_kernel_for_want_of_memory_is_named(sweep, tiny_model, monkeypatch):
    monkeypatch.setattr("harness.engine.run._oom_kills", lambda: int((tiny_model / sabotage.REACHED).exists()))
    with orders(tiny_model, {1: "die"}):
        assert "ran out of memory" in sweep("name=killed", *cells(1)).cells[1].verdict.reason


def test_the_budget_stops_an_engine_in_mid_cell(sweep, tiny_model, monkeypatch):
    class TimerOfTheSabotage(threading.Timer):
        def run(self):
            wait_for(lambda: self.finished.is_set() or (tiny_model / sabotage.REACHED).exists())
            if not self.finished.is_set():
                self.function(*self.args)

    monkeypatch.setattr(threading, "Timer", TimerOfTheSabotage)
    with orders(tiny_model, {1: "wait"}):
        cell = sweep("name=late", *cells(1), "budget_minutes=600").cells[1]
    assert cell.verdict.reason.startswith("stopped: budget_minutes=600 was spent")
    assert "APIServer" in cell.result.log_tail and not engines()


def test_a_model_that_cannot_be_downloaded(sweep):
    run = sweep("name=absent", *SHORT, "model=kvharness/no-such-model")
    assert (statuses(run), run.exit_code) == (["error", "error"], 3)
    assert run.cells[0].verdict.reason.startswith("the model could not be downloaded")


def test_a_full_disk_is_reported_and_leaves_no_half_written_result(sweep, workspace, monkeypatch):
    write_atomic = store.write_atomic

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fills(path, content):
        with monkeypatch.context() as patch:
            if path.name == "samples.jsonl" and content and "integrated" in path.parent.name:
                patch.setattr(os, "fsync", no_space)
            write_atomic(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store, "write_atomic", fills)
        sweep("name=full", *SHORT)
    status = reported(workspace, "full")
    assert (status["status"], [cell["status"] for cell in status["cells"]]) == ("error", ["pass", "error"])
    assert "No space left" in status["cells"][1]["reason"]
    assert not list((workspace / "runs" / "full").rglob("*.partial"))
    assert statuses(sweep("name=full", *SHORT)) == ["pass", "pass"]


def test_ctrl_c_and_a_second_sweep_of_the_same_name(sweep, tiny_model, workspace):
    refusals = []

    def meddle():
        wait_for((tiny_model / sabotage.REACHED).exists)
        try:
            with RunFolder(workspace / "runs" / "interrupted").locked():
                pass
        except UsageError as error:
            refusals.append(str(error))
        os.kill(os.getpid(), signal.SIGINT)

    with orders(tiny_model, {1: "wait"}), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=meddle, daemon=True).start()
        sweep("name=interrupted", *cells(1))
    assert "another sweep is writing" in refusals[0]
    assert not engines()
    cut = judge_run(RunFolder(workspace / "runs" / "interrupted")).cells[1]
    assert cut.verdict.reason.startswith("interrupted") and "APIServer" in cut.result.log_tail
    assert reported(workspace, "interrupted")["status"] == "error"
    assert statuses(sweep("name=interrupted", *cells(1))) == ["pass", "pass"]


MOMENTS = {
    "before any engine": lambda run, model: (run / "run.json").exists(),
    "as an engine starts": lambda run, model: list(run.glob("cells/*integrated*/server.log")),
    "between two cells": lambda run, model: list(run.glob("cells/*integrated*/result.json")),
    "in mid-cell": lambda run, model: (model / sabotage.REACHED).exists(),
}


@pytest.mark.long
@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_engine_and_loses_no_cell(sweep, quick, tiny_model, workspace, ending, moment):
    name = f"{ending} {moment}"
    run, lines = workspace / "runs" / name, [literal("name", name), *cells(2)]
    command = [sys.executable, "-m", "harness", "sweep", *quick, *lines]
    with orders(tiny_model, {2: "wait"}), subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as harness:
        wait_for(lambda: MOMENTS[moment](run, tiny_model) or harness.poll() is not None)
        family = psutil.Process(harness.pid).children(recursive=True)
        finished = {path: path.read_bytes() for path in run.glob("cells/*/result.json")}
        harness.send_signal(signal.Signals[ending])
        assert "Traceback" not in harness.communicate()[1]
    assert harness.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 130)
    wait_for(lambda: not alive(family), 60)
    assert reported(workspace, name)["status"] == "error"
    last = judge_run(RunFolder(run)).cells[-1]
    assert last.verdict.status == "error"
    assert moment != "in mid-cell" or "APIServer" in last.result.log_tail
    assert statuses(sweep(*lines)) == ["pass"] * 3
    assert {path: path.read_bytes() for path in finished} == finished
