from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Cell, Result
from harness.core.trace import Trace
from harness.engine.build import Build
from harness.engine.server import Timeouts
from harness.store.run import CellFolder
from harness.sweep import new_version
from harness.sweep.new_version import VersionCheck

CELL = Cell("model", "cpu", "gsm8k")
RIGHT = Result("measured", trace=Trace("", 0, bound=1, prefill_steps=99, decode_steps=99, complete=True))
WRONG = replace(RIGHT, trace=replace(RIGHT.trace, wrong_steps=1, largest_error=9))
CRASH = Result("error", "no such hook")


def pretend_version(monkeypatch, version):
    monkeypatch.setattr(new_version, "find_build", lambda *_: Build(Path("vllm"), {"vllm": version}))


@pytest.mark.parametrize(
    ("version", "healthy", "faulty", "launches", "problem"),
    [
        ("0.36.1.dev7", CRASH, CRASH, 0, None),
        ("0.99.0", RIGHT, WRONG, 2, None),
        ("0.99.0", WRONG, WRONG, 1, "simplest cell did not pass"),
        ("0.99.0", CRASH, WRONG, 1, "no such hook"),
        ("0.99.0", RIGHT, RIGHT, 2, "was not caught"),
        ("0.99.0", RIGHT, CRASH, 2, "was not caught"),
    ],
)
def test_a_newer_vllm_needs_a_pass_and_a_catch_once(monkeypatch, tmp_path, version, healthy, faulty, launches, problem):
    launched = []

    def run_tracer(cell, *_, **__):
        launched.append(cell)
        return faulty if cell.faulty else healthy

    pretend_version(monkeypatch, version)
    monkeypatch.setattr(new_version, "run_tracer", run_tracer)
    check = VersionCheck(None, Timeouts())
    for cell in (CELL, replace(CELL, block_size=48)):
        found = check.problem(cell, CellFolder(tmp_path), print)
        assert problem in found if problem else found is None
    assert len(launched) == launches


@pytest.mark.engine
@pytest.mark.long
def test_the_installed_vllm_would_pass_the_self_check(monkeypatch, tmp_path, launchers):
    pretend_version(monkeypatch, "0.99.0")
    assert VersionCheck(launchers, Timeouts()).problem(CELL, CellFolder(tmp_path), print) is None
    assert (tmp_path / "self-check" / "faulty" / "server.log").exists()
