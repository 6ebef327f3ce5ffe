"""How a tracer's result enters a sweep's verdicts."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from harness.core.cell import Result
from tests.replayed_sweep import RIGHT_TRACE, WRONG_TRACE, ReplayedSweep


def spoiled(**changes):
    return replace(RIGHT_TRACE, trace=replace(RIGHT_TRACE.trace, **changes))


@pytest.fixture
def sweep_with(cli, monkeypatch, tmp_path):
    """The exit code, and the statuses of the baseline and the cell. Their real models are healthy."""
    monkeypatch.chdir(tmp_path)

    def run(of_baseline, of_cell):
        code = ReplayedSweep(cli, monkeypatch)(tracer=of_cell, baseline_tracer=of_baseline)
        cells = json.loads(Path("reports/default/status.json").read_text())["cells"]
        return code, [cell["status"] for cell in cells]

    return run


@pytest.mark.parametrize(
    ("tracer", "code", "status"),
    [
        (RIGHT_TRACE, 0, "pass"),
        (WRONG_TRACE, 1, "regression"),
        (spoiled(false_hits=("16 tokens came from the cache",)), 1, "regression"),
        (spoiled(complete=False), 3, "error"),
        (spoiled(decode_steps=3), 3, "inconclusive"),
        (Result("error", "the engine died"), 3, "error"),
        (Result("unsupported", "no tracer mirrors this model"), 0, "pass"),
    ],
)
def test_a_cell_is_no_better_than_its_tracer(sweep_with, tracer, code, status):
    assert sweep_with(RIGHT_TRACE, tracer) == (code, ["pass", status])


def test_a_baseline_that_fails_its_tracer_is_a_regression_and_no_reference(sweep_with):
    assert sweep_with(WRONG_TRACE, RIGHT_TRACE) == (1, ["regression", "inconclusive"])
