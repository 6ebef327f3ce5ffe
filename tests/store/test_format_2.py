"""A stored run of format 2, which is never made again. Logs and replay bundles were left out of it."""

import kvharness
from harness.store.run import RunFolder
from tests.conftest import FIXTURES

STORED = FIXTURES / "format-2"


def test_it_opens_with_its_verdicts_answers_and_tracers():
    assert RunFolder(STORED).manifest().format == 2
    cells = kvharness.load_run(STORED).judged.cells
    assert [cell.verdict.status for cell in cells] == ["pass", "pass", "regression"]
    assert [cell.totals.answers.n for cell in cells] == [4, 4, 1]
    assert [cell.tracer.trace.wrong_steps for cell in cells] == [0, 0, 3946]
    assert cells[2].tracer.trace.fault.layers == (0, 1, 2, 3)


def test_its_report_is_rebuilt(cli, tmp_path):
    code, _, _ = cli("report", STORED, "--out", tmp_path)
    assert code == 1
    assert "3,946 of 3,946 steps are wrong" in (tmp_path / "index.html").read_text()
