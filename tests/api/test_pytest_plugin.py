import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Result
from tests.replayed_sweep import BROKEN, HEALTHY, ONE_CELL

TOO_FEW_ANSWERS = replace(HEALTHY, evidence=replace(HEALTHY.evidence, samples=(), waves=()))


def test_a_passing_backend_passes_and_leaves_the_current_folder_alone(replayed, assert_sweep_passes):
    replayed.cell = HEALTHY
    result = assert_sweep_passes(*ONE_CELL)
    assert list(result.cells.status) == ["pass", "pass"]
    assert result.report.is_file()
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("answers", "keys", "evidence"),
    [
        (BROKEN, {}, ": regression\n  reason: .* nats .*\n  detectors: divergence\n"),
        (Result("error", "the engine ran out of memory"), {}, ": error\n  reason: .*out of memory"),
        (TOO_FEW_ANSWERS, {}, ": inconclusive\n"),
        (
            iter([HEALTHY, Result("unsupported", "no such block size")]).__next__,
            {"block_size": [32, 48]},
            "^1 cell did not pass\n.*b48.*: unsupported\n  reason: no such block size",
        ),
    ],
)
def test_anything_but_a_pass_fails_with_its_evidence(replayed, assert_sweep_passes, answers, keys, evidence):
    replayed.cell = answers
    with pytest.raises(AssertionError, match=evidence) as failure:
        assert_sweep_passes(*ONE_CELL, **keys)
    assert "rerun: kvharness sweep " in str(failure.value)
    assert Path(str(failure.value).rpartition("Report: ")[2]).is_file()


def test_a_dry_run_is_no_pass(assert_sweep_passes):
    with pytest.raises(AssertionError, match="planned"):
        assert_sweep_passes(*ONE_CELL, dry_run=True)


def test_loading_the_plugin_imports_nothing_else():
    script = "import sys, pytest; old = {*sys.modules}; import kvharness.pytest_plugin; print(*{*sys.modules} - old)"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert set(done.stdout.split()) == {"kvharness", "kvharness.pytest_plugin"}
