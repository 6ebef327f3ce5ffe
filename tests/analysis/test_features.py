"""Features in a sweep's verdicts and report, from answers that an engine once gave."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest

from harness.analysis.judging import judge_run
from harness.core.cell import Activity, Cell, Extension
from harness.report.axes import axes_of, cell_names, varying
from harness.report.overview import where
from harness.report.page import index_html
from harness.store.run import RunFolder
from harness.verdict.floor import unmeasured_floor
from harness.verdict.judge import compare
from harness.verdict.records import Rules
from tests.replayed_sweep import BROKEN, HEALTHY, ReplayedSweep
from tests.verdict.test_verdict import marks, noisy, scored


@pytest.fixture
def sweep(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return ReplayedSweep(cli, monkeypatch)


def rows():
    return list(csv.DictReader(Path("reports/default/cells.csv").read_text().splitlines()))[1:]


@pytest.mark.parametrize(
    ("activity", "code", "words"),
    [
        (Activity(draft_tokens=40, accepted_tokens=9), 0, "9 of 40 draft tokens were accepted"),
        (Activity(draft_tokens=40, accepted_tokens=0), 3, "not shown to be active"),
        (None, 3, "no engine counted"),
    ],
)
def test_a_pass_needs_the_feature_to_have_done_something(sweep, activity, code, words):
    assert sweep("speculation=ngram", cell=replace(HEALTHY, activity=activity)) == code
    (row,) = rows()
    assert words in row["reason"]
    assert (row["speculation"], row["features_active"]) == ("ngram", str(code == 0).lower())


def test_a_flag_gets_a_column_and_a_place_in_where(sweep):
    results = iter([HEALTHY, BROKEN])
    assert sweep("flags.max-num-seqs=auto,4", cell=lambda: next(results)) == 1
    assert [row["flags.max-num-seqs"] for row in rows()] == ["auto", "4"]
    run = judge_run(RunFolder(Path("runs/default")))
    assert "has flags.max-num-seqs=4." in where(run, cell_names(run))
    assert "flags.max-num-seqs=auto" in cell_names(run)[run.cells[1].id].label
    assert "its config does not confirm it" in index_html(run)


def test_backends_from_yaml_files_are_one_axis():
    cells = [Cell("m", "cpu", "d", backend=name, extensions=(Extension(name),)) for name in "ab"]
    assert varying([axes_of(cell) for cell in cells]) == ["backend"]


def test_a_lossy_cell_is_not_held_to_the_noise_floor(sweep):
    assert sweep("kv_cache_dtype=auto,fp8", cell=BROKEN) == 1
    assert [row["status"] for row in rows()] == ["regression", "inconclusive"]
    assert len({row["baseline_cell"] for row in rows()}) == 1


def lossy(reference, cell, verified=False):
    return compare("baseline", reference, cell, unmeasured_floor(reference), Rules(), verified=verified, lossy=True)


@pytest.mark.parametrize(("right", "status"), [(980, "pass"), (950, "inconclusive"), (850, "regression")])
def test_a_lossy_cell_is_judged_by_the_margin(right, status):
    assert lossy(scored(marks(1000, 1319)), scored(marks(right, 1319)), verified=True).status == status


def test_without_a_score_a_lossy_cell_passes_on_its_tracer_alone():
    statuses = [lossy(noisy(0), noisy(1, offset=5), verified).status for verified in (False, True)]
    assert statuses == ["inconclusive", "pass"]
