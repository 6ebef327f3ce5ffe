"""From history to a run's own report, and what history says has changed."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.analysis.judging import judge_run
from harness.core.cell import Extension, Result
from harness.core.settings import TRACER
from harness.core.trace import Trace
from harness.history.changes import FINGERPRINT
from harness.report.figures import record
from harness.store.figures import page_path, save_page
from harness.store.records import Entry, Manifest
from harness.store.run import RunFolder
from harness.verdict.records import Rules
from tests.history import test_history
from tests.history.test_history import (
    BROKEN,
    CELL,
    GAP,
    cached_night,
    cached_nights,
    changes,
    real_night,
    started,
    steps,
)

history = test_history.history
in_tmp_path = test_history.in_tmp_path
OUT = Path("reports/history")


def page():
    return (OUT / "index.html").read_text()


def prune(run):
    for name in ("cells", "references", "exams"):
        shutil.rmtree(run.path / name)


def amend(night, **fields):
    run = RunFolder(Path("runs/nightly", f"n{night}"))
    manifest = run.unlinked_manifest()
    entries = tuple(replace(entry, **fields) for entry in manifest.entries)
    run.save_manifest(replace(manifest, entries=entries), amend=True)


def traced_night(night, times_bound):
    run = RunFolder(Path("runs", f"t{night}"))
    cell = replace(CELL, dataset=TRACER)
    entry = Entry("cell-0", cell, TRACER, (f"dataset={TRACER}", "block_size=16"))
    run.save_manifest(Manifest(run.path.name, started(night), "H100", "kvharness verify", Rules(), (entry,)))
    wrong_steps = int(times_bound > 1)
    trace = Trace("{}", 0, 6.0, (), 50, 100, 100, wrong_steps, 6 * times_bound, complete=True)
    run.cell(entry.id).begin(cell)
    run.cell(entry.id).save(Result("measured", finished_at=started(night), trace=trace))
    return run


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_recovered_event_leads_to_the_cell_of_a_pruned_night_from_a_moved_folder(history):
    runs = [real_night(night, broken=night == 1) for night in range(3)]
    for night, run in enumerate(runs):
        cell = run.cell(run.manifest().entries[1].id)
        cell.save(replace(cell.load(), finished_at=started(night)))
    history()
    prune(runs[1])
    shutil.rmtree(OUT)
    step = history()["steps"][0]
    assert (step["state"], step["first_run"]["pruned"], step["run_before"]["pruned"]) == ("recovered", True, False)
    assert step["evidence"].endswith(f".html#cell-{step['cell_id']}")
    moved = Path(shutil.move(OUT, "an artifact")).resolve()
    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "args": ["--disable-background-networking"]}
        tab = playwright.chromium.launch(**options).new_page(offline=True)
        for link, status in (("first bad run", "regression"), ("last good run", "pass"), ("well again", "pass")):
            tab.goto((moved / "index.html").as_uri())
            tab.get_by_text("Recovered: status").first.click()
            expect(tab.locator(".event").first).to_contain_text("The answers and logs of night 1 have been deleted")
            tab.get_by_role("link", name=link).first.click()
            expect(tab.get_by_role("dialog").locator("h2")).to_contain_text(status)


def test_a_page_that_is_gone_or_would_show_another_measurement_is_not_linked(history):
    first, second = traced_night(0, 0.3), traced_night(1, 40)
    record(second, judge_run(second))
    second.save_manifest(replace(second.manifest(), started_at=started(2)), remeasure=True)
    traced_night(2, 0.3).path.rename("elsewhere")
    second.cell("cell-0").save(RunFolder(Path("elsewhere")).cell("cell-0").load())
    (step,) = history()["steps"]
    assert (step["state"], step["evidence"]) == ("recovered", None)
    assert "No page of t1 was kept" in page()
    assert len(list(OUT.glob("runs/*.html"))) == 2

    (OUT / "runs" / "mine.html").touch()
    page_path(first, first.manifest()).write_bytes(b"cut")
    shutil.rmtree(first.path / "cells")
    history()
    assert "No page of t0, t1 was kept" in page()
    assert len(list(OUT.glob("runs/*.html"))) == 2 and (OUT / "runs" / "mine.html").exists()


def test_a_change_of_code_is_listed_beside_a_change_of_settings(history):
    cached_nights({}, BROKEN | {"id": "cell0-1"})
    amend(1, overrides=("probes.enabled=false",))
    assert list(changes(history()["steps"][0])) == ["probes.enabled", FINGERPRINT]
    amend(0, fingerprints={"vLLM's code": "aa", "installed packages": "cc"})
    amend(1, fingerprints={"vLLM's code": "bb", "installed packages": "cc"})
    assert changes(history()["steps"][0]) == {"vLLM's code": ("aa", "bb"), "probes.enabled": ("unset", "false")}


def test_an_edited_yaml_file_and_the_baselines_own_build_are_changes_too(history):
    for night, status in enumerate(({}, BROKEN)):
        cell = replace(CELL, extensions=(Extension("mine", env={"PAD": str(night)}),))
        cached_night(night, status | {"cell": cell, "id": f"cell-{night}"}, {"id": "baseline"})
        run = RunFolder(Path("runs/nightly", f"n{night}"))
        manifest = run.unlinked_manifest()
        entry, baseline = manifest.entries
        shared = {"installed packages": f"p{night}"}
        entry = replace(entry, fingerprints={"vLLM's code": "aa"} | shared)
        baseline = replace(baseline, baseline_id=None, fingerprints={"vLLM's code": f"b{night}"} | shared)
        run.save_manifest(replace(manifest, entries=(entry, baseline)), amend=True)
    listed = list(changes(history()["steps"][0]))
    assert listed == ["installed packages", "in its baseline, vLLM's code", "definition of mine"]


def test_only_a_figure_from_an_earlier_run_is_dated(history):
    cached_nights({}, {})
    history()
    assert 'class="old"' not in page()
    cached_night(2, GAP | {"status": "regression", "accuracy": 0.0, "stopped_early": True})
    history()
    assert "<b>0.0%</b></figcaption>" in page()
    assert '<b>3,000 tok/s</b> <span class="old">on 2026-03-02 02:00</span>' in page()


@pytest.mark.parametrize(
    ("errors", "code", "expected"),
    [
        ([0.01, 0.01, 0.01, 0.3, 0.3, 0.3], 0, []),
        ([0.3] * 5 + [0.9] * 3, 1, [("tracer_times_bound", "standing", "t4", "t5")]),
        ([0.3, 40], 1, [("status", "standing", "t0", "t1")]),
    ],
)
def test_cells_of_verify_are_followed_by_their_error(history, errors, code, expected):
    for night, error in enumerate(errors):
        traced_night(night, error)
    result = history()
    assert (result["exit_code"], steps(result)[:1]) == (code, expected)
    assert result["series"][0]["last"]["tracer_times_bound"] == pytest.approx(errors[-1])
    assert page().count("<svg") == 1 and "not measured" not in page()
    if errors[-1] == 0.9:
        assert result["steps"][0]["next"] == ["kvharness verify block_size=16 name=recheck"]


def test_each_point_is_named_and_leads_to_a_report_that_leads_back(history):
    for night, error in enumerate((0.1, 0.2, 0.3)):
        run = traced_night(night, error)
        record(run, judge_run(run))
        save_page(run, run.manifest(), f"<main>night {night}".encode())
    history()
    points = re.findall(r'<a href="([^"#]+)#cell-cell-0"><title>([^<]+)</title>', page())
    assert points[1][1] == "runs/t1 (2026-03-02 02:00 UTC): pass, 20% of the bound"
    for night, (address, _) in enumerate(points):
        report = (OUT / address).read_text()
        assert report.endswith(f"night {night}") and 'href="../index.html"' in report
    assert len(points) == 3


def test_the_prefill_side_and_the_pipeline_make_series_of_their_own(history):
    pair = replace(CELL, kv_connector="NixlConnector", tp=2)
    cells = (pair, replace(pair, prefill=replace(pair, tp=1)), replace(pair, pp=2))
    for night in range(2):
        cached_night(night, *({"cell": cell} for cell in cells[:: (-1) ** night]))
    names = [(series["cell"], series["points"]) for series in history()["series"]]
    assert [points for _, points in names] == [2, 2, 2]
    assert "prefill.tp=1" in names[1][0] and "pp=2" in names[2][0]
