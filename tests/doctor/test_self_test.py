import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Activity, Result
from harness.doctor import self_test
from harness.engine.preflight import BackendAnswer
from tests.replayed_sweep import RIGHT_TRACE, WRONG_TRACE

CRASH = Result("error", "the engine died", crashes=1)


@pytest.fixture
def replayed(cli, tmp_path, monkeypatch):
    """The command without engines: its exit code and its file."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, healthy=RIGHT_TRACE, broken=WRONG_TRACE):
        def run_tracer(cell, *_):
            result = broken if cell.faulty else healthy
            if isinstance(result, BaseException):
                raise result
            return result

        monkeypatch.setattr(self_test, "run_tracer", run_tracer)
        code = cli("doctor", "--self-test", *flags)[0]
        return code, json.loads(Path("reports/self-test.json").read_text())

    return run


@pytest.mark.parametrize(
    ("results", "code", "reason"),
    [
        ({}, 0, "on 3 backends"),
        ({"healthy": WRONG_TRACE}, 1, "answers wrongly without a fault"),
        ({"broken": RIGHT_TRACE}, 1, "passes with the fault"),
        ({"broken": CRASH}, 3, "the engine died"),
        ({"healthy": Result("unsupported", "refused")}, 3, "refused"),
    ],
)
def test_only_a_passing_healthy_cell_and_a_caught_broken_one_pass(replayed, results, code, reason):
    exit_code, stored = replayed("--platform", "cpu", **results)
    assert (exit_code, stored["status"] == "pass", reason in stored["reason"]) == (code, code == 0, True)


def test_an_interrupt_or_a_mistake_leaves_no_earlier_pass(replayed, cli):
    assert replayed("--platform=CPU", "--backend", "SDPA")[0] == 0
    code, stored = replayed("--platform=cpu", broken=KeyboardInterrupt())
    assert (code, stored["status"], len(stored["cells"])) == (130, "error", 1)
    replayed("--platform=cpu")
    code, stored = replayed("--backend", "no-such")
    assert (code, stored["status"]) == (2, "error")
    assert cli("doctor", "--self-test", "--out", ".")[0] == cli("doctor", "--backend", "sdpa")[0] == 2


def test_a_backend_that_the_installation_lacks_is_no_pass_but_one_that_the_gpu_rules_out_is(replayed, monkeypatch):
    def ask_backends(cells, _):
        return [mla if "MLA" in cell.backend else BackendAnswer() for cell in cells]

    mla = BackendAnswer(refusal="not on this GPU")
    replaying = replace(RIGHT_TRACE, activity=Activity(graph_replays=9))
    monkeypatch.setattr(self_test, "gpus", lambda: ("a GPU",))
    monkeypatch.setattr(self_test, "ask_backends", ask_backends)
    monkeypatch.setattr(self_test, "flashinfer_lacks", lambda _: ["nvcc"])
    monkeypatch.setattr(self_test.os, "sched_getaffinity", lambda _: range(16))
    code, stored = replayed(healthy=replaying)
    assert {cell["backend"] for cell in stored["cells"]} == {"TRITON_ATTN", "FLASH_ATTN", "FLEX_ATTENTION"}
    assert (code, len(stored["cells"]), "nvcc" in stored["skipped"]["FLASHINFER"]) == (3, 6, True)
    monkeypatch.setattr(self_test, "flashinfer_lacks", lambda _: [])
    assert replayed(healthy=replaying)[0] == 0
    assert replayed(healthy=replace(RIGHT_TRACE, activity=Activity(graph_replays=0)))[0] == 3
    assert replayed("--backend", "flashmla")[0] == 3
    mla = BackendAnswer(unknown="this machine lacks the library", lacks_library=True)
    code, stored = replayed(healthy=replaying)
    assert (code, stored["reason"]) == (3, "TRITON_MLA could not be tested: this machine lacks the library")


@pytest.mark.engine
@pytest.mark.long
def test_a_real_backend_without_the_libraries_that_the_pack_lacks(tmp_path):
    blocked = ("lm_eval", "datasets", "pandas", "matplotlib", "ruptures")
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import harness.__main__"
    flags = ["doctor", "--self-test", "--platform=cpu", "--backend=paged", "--json", "--out", tmp_path / "out.json"]
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored == json.loads(done.stdout)
    assert [cell["status"] for cell in stored["cells"]] == ["pass", "regression"]
