import csv
import gc
import json
import multiprocessing
import os
import pickle
import shutil
from dataclasses import replace

import pytest

from harness.analysis.judging import floor_of, judge_run
from harness.core.evidence import Step
from harness.report.write import write_report
from harness.store.run import RunFolder
from harness.util import forked
from harness.util.errors import UsageError


def test_a_run_of_format_1_opens_whole(stored_run):
    run = judge_run(RunFolder(stored_run))
    assert [cell.verdict.status for cell in run.cells] == ["pass", "pass", "regression", "unsupported", "unsupported"]
    assert run.cells[2].cell.fault == "kernel-block-size"
    evidence = run.cells[1].result.evidence
    assert (len(evidence.samples), len(evidence.timings), evidence.geometry.attention.kernel_block_tokens) == (2, 2, 16)
    assert evidence.waves and evidence.conditions and len(run.cells[1].exam.questions) == 2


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


def test_a_run_too_large_to_hold_leaves_memory_and_reads_the_same(stored_run):
    def steps_in_memory():
        gc.collect()
        return sum(type(found) is Step for found in gc.get_objects())

    before = steps_in_memory()
    released = judge_run(RunFolder(stored_run), held_bytes=0)
    few = steps_in_memory() - before
    held = judge_run(RunFolder(stored_run))
    assert few < (steps_in_memory() - before) / 20
    assert released == held == pickle.loads(pickle.dumps(released))
    evidence = released.cells[1].result.evidence
    assert replace(evidence, timings=()).waves == held.cells[1].result.evidence.waves != ()


def test_a_report_needs_no_released_list_and_a_changed_one_is_refused(stored_run, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.report.page.MAX_PLOTTED_FAMILIES", 0)
    runs = {"released": judge_run(RunFolder(stored_run), held_bytes=0), "held": judge_run(RunFolder(stored_run))}
    shutil.rmtree(stored_run / "cells")
    for name, run in runs.items():
        write_report(run, tmp_path / name)
    for path in (tmp_path / "held").iterdir():
        assert path.read_bytes() == (tmp_path / "released" / path.name).read_bytes()
    assert runs["held"].cells[1].result.evidence.samples
    with pytest.raises(UsageError, match="changed or removed after its run was judged"):
        len(runs["released"].cells[1].result.evidence.samples)


def test_each_judged_cell_has_its_familys_floor(stored_run):
    run = RunFolder(stored_run)
    floor = floor_of(run, run.manifest().entries[1])
    assert floor.peaks and all(cell.floor == floor for cell in judge_run(run).cells)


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


def test_workers_give_the_same_run_pass_on_damage_and_are_gone_afterwards(stored_run, monkeypatch):
    monkeypatch.setattr(forked, "_cores", lambda: 2)
    monkeypatch.setattr(forked, "CHUNK", 1)
    with forked.forked_map(lambda _: os.getpid(), range(2)) as pids:
        assert os.getpid() not in pids
    held = judge_run(RunFolder(stored_run))
    assert judge_run(RunFolder(stored_run), held_bytes=100_000) == held
    (held.cells[1].directory / "probes.jsonl").write_text("{")
    with pytest.raises(UsageError, match="line 1: damaged"):
        judge_run(RunFolder(stored_run), held_bytes=0)
    assert not multiprocessing.active_children()
