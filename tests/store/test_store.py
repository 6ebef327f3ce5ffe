import csv
import gc
import json

import pytest

from harness.analysis.judging import judge_run
from harness.analysis.totals import totals_of
from harness.store.run import CellFolder, RunFolder
from harness.util.errors import UsageError


def test_a_run_of_format_1_opens_whole(stored_run):
    run = judge_run(RunFolder(stored_run))
    assert [cell.verdict.status for cell in run.cells] == ["pass", "pass", "regression", "unsupported", "unsupported"]
    assert run.cells[2].cell.fault == "kernel-block-size"
    evidence = run.cells[1].result.evidence
    assert (len(evidence.samples), len(evidence.timings), evidence.geometry.attention.kernel_block_tokens) == (2, 2, 16)
    assert evidence.waves and evidence.conditions and len(run.cells[1].question_set.questions) == 2


def test_saving_and_loading_changes_nothing(stored_run):
    run = RunFolder(stored_run)
    result = run.cell(run.manifest().entries[1].id).load()
    run.cell("copy").save(result)
    assert run.cell("copy").load() == result


def test_a_bom_crlf_and_blank_lines_change_nothing_and_damage_is_located(stored_run):
    run = RunFolder(stored_run)
    folder = run.cell(run.manifest().entries[1].id)
    result, path = folder.load(), folder.path / "samples.jsonl"
    first, second = path.read_bytes().splitlines()
    for start in (b"\r\n", b"\xef\xbb\xbf"):
        path.write_bytes(start + first + b"\r\n\r\n" + second + b"\r\n")
        assert folder.load() == result
    for damaged, message in (
        (second[:50], "line 2: damaged"),
        (b'{"id": []}', "line 2: damaged .id"),
        (b"\xff", "UTF-8"),
    ):
        path.write_bytes(first + b"\n" + damaged)
        with pytest.raises(UsageError, match=message):
            folder.load()
    assert gc.isenabled()


def test_a_judged_cell_drops_its_logprobs_and_keeps_its_figures(stored_run):
    baseline, healthy, broken, *_ = judge_run(RunFolder(stored_run)).cells
    assert baseline.result == CellFolder(baseline.directory).load()
    assert {len(completion.steps) for completion in healthy.result.evidence.completions} <= {0, 1}
    assert healthy.totals == totals_of(CellFolder(healthy.directory).load().evidence)
    assert broken.differences(baseline.result.evidence).count == 1
    assert baseline.floor.peaks and healthy.floor == baseline.floor


def test_report_rebuilds_from_the_store(cli, stored_run, tmp_path):
    assert cli("report", stored_run, "--out", tmp_path / "out")[0] == 1
    with (tmp_path / "out" / "cells.csv").open() as table:
        healthy, broken = (float(row["divergence_share_of_bound"]) for row in list(csv.DictReader(table))[1:3])
    assert healthy < 0.1 and broken > 1
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"index.html", "summary.md", "junit.xml", "status.json", "cells.csv"}


def test_an_unfinished_cell_is_an_error_and_a_cut_file_is_named(stored_run):
    cell = judge_run(RunFolder(stored_run)).cells[1].directory
    (cell / "samples.jsonl").write_text((cell / "samples.jsonl").read_text().split("\n")[0])
    with pytest.raises(UsageError, match="holds 1 of 2"):
        judge_run(RunFolder(stored_run))
    (cell / "result.json").unlink()
    assert judge_run(RunFolder(stored_run)).cells[1].verdict.status == "error"


def test_a_newer_format_and_a_folder_that_is_no_run_are_refused(cli, stored_run):
    (stored_run / "run.json").write_text(json.dumps({"format": 99}))
    for folder, message in ((stored_run, "format 99"), (stored_run.parent, "not a stored run")):
        code, _, error = cli("report", folder)
        assert (code, message in error) == (2, True)


def test_two_sweeps_cannot_share_a_name(stored_run):
    with (
        RunFolder(stored_run).locked(),
        pytest.raises(UsageError, match="another sweep"),
        RunFolder(stored_run).locked(),
    ):
        pass
