import json
import subprocess
import sys

import pytest

from harness.api.verify import as_sweep
from harness.report.status import status_json

pytestmark = pytest.mark.engine

SMALL = ("dtype=bfloat16", "engine.max_model_len=512", "engine.pool_tokens=2048", "engine.args='--max-num-seqs 40'")


@pytest.fixture(scope="module")
def verified(sweep):
    cells = ("window=120", "window_layers=alternate", "padding=align", "fault=none,window-span")
    run = sweep(*as_sweep(*SMALL, *cells))
    return run, json.loads(status_json(run))["cells"]


def test_a_healthy_cell_passes_alone_and_the_scheduler_confirms_its_conditions(verified):
    run, (healthy, _) = verified
    assert not any(cell.is_baseline for cell in run.cells)
    assert (healthy["status"], healthy["detectors"]) == ("pass", ["tracer"])
    conditions = healthy["tracer"]["conditions"]
    for condition in ("resumed after preemption", "recycled blocks", "last block of the pool", "later prefill chunk"):
        assert conditions[condition] > 0


def test_a_fault_is_placed_in_the_layer_that_has_it(verified):
    run, (_, broken) = verified
    assert (run.exit_code, broken["status"]) == (1, "regression")
    assert broken["tracer"]["times_bound"] > 5
    assert broken["tracer"]["fault"]["layers"] == [1]
    assert "oldest block is lost" in broken["reason"]


@pytest.mark.long
def test_the_replay_script_starts_the_server_and_follows_the_fault(verified):
    run, (_, broken) = verified
    script = broken["tracer"]["replay"]
    assert subprocess.run([sys.executable, script]).returncode == 1
    case = run.cells[1].directory / "replay" / "case.json"
    case.write_text(case.read_text().replace('"window-span"', '""'))
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_padded_splits_beside_window_layers_are_refused_with_the_reason(sweep):
    cell = ("backend=paged", "block_size=32", "padding=align", "window=120", "window_layers=alternate")
    (refused,) = sweep(*as_sweep(*SMALL, *cell)).cells
    assert refused.verdict.status == "unsupported"
    assert "split" in refused.verdict.reason
