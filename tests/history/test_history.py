"""`kvharness history` over stored runs: copies of a real one, and long stretches of cached figures."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from playwright.sync_api import sync_playwright

from harness.analysis.judging import judge_run
from harness.core.cell import Cell, Result
from harness.core.known_failure import KnownFailure
from harness.history import runs as loading
from harness.report import figures as recording
from harness.store.figures import Figures, load_figures, save_figures
from harness.store.records import Entry, Manifest
from harness.store.run import RunFolder
from harness.verdict.records import Rules
from tests.conftest import FIXTURES
from tests.report_data import HOSTILE

CELL = Cell("org/model", "gpu", "gsm8k", backend="FLASHINFER", block_size=16)
HEALTHY = Figures("pass", "H100", "", "", False, False, 1319, 0.8, 0.01, 0.01, 40.0, 3000.0, {"vLLM": "0.30.0"})
SLOW = {"output_tokens_per_s": 2000.0}
BROKEN = {"status": "regression", "reason": "logprobs left the bound"}
GAP = {"status": "error", "accuracy": None, "divergence_nats": None, "ttft_p50_ms": None, "output_tokens_per_s": None}


def started(night):
    return (datetime(2026, 3, 1, 2, tzinfo=UTC) + timedelta(days=night)).isoformat()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def history(cli):
    def run(*args):
        code, out, _ = cli("history", "--json", *args)
        found = json.loads(out)
        assert found["exit_code"] == code
        return found

    return run


def cached_night(night, *cells, name=None):
    """Each cell is a dict of the fields of Figures that differ from HEALTHY, with optionally `cell` and `id`."""
    entries, figures = [], {}
    for number, changes in enumerate(map(dict, cells)):
        cell_id = changes.pop("id", f"cell{number}-0")
        entries.append(Entry(cell_id, changes.pop("cell", CELL), "exam", ("name=old", "block_size=16"), "baseline"))
        figures[cell_id] = replace(HEALTHY, **{"finished_at": started(night)} | changes)
    run = RunFolder(Path("runs/nightly", name or f"n{night}"))
    manifest = Manifest(run.path.name, started(night), "head node", "", Rules(), tuple(entries))
    run.save_manifest(manifest)
    save_figures(run, manifest, figures)


def cached_nights(*nights):
    for night, changes in enumerate(nights):
        cached_night(night, changes)


def steps(found):
    return [(s["metric"], s["state"], s["run_before"]["name"], s["first_run"]["name"]) for s in found["steps"]]


def changes(step):
    return {change["what"]: (change["before"], change["after"]) for change in step["changes"]}


def real_night(night, broken=False):
    """The stored run once more. When `broken`, its healthy cell answers as its faulty one did, on a new build."""
    run = RunFolder(shutil.copytree(FIXTURES / "format-1", Path("runs", f"night {night}")))
    # Its own command names a backend that could not run, which would leave it without a verdict.
    manifest = replace(run.manifest(), name=run.path.name, started_at=started(night), command="kvharness sweep")
    run.save_manifest(manifest)
    healthy, faulty = (run.cell(entry.id) for entry in manifest.entries[1:3])
    result = (faulty if broken else healthy).load()
    used = replace(result.evidence.geometry, model_revision="aaa")
    if broken:
        used = replace(used, vllm_version="0.31.0", torch_version="2.14.0", model_revision="bbb")
    healthy.save(replace(result, evidence=replace(result.evidence, geometry=used), driver="590" if broken else "580"))
    return run


@pytest.mark.parametrize("diagnosable", [True, False])
def test_diagnose_is_offered_only_for_what_it_can_reduce(history, diagnosable):
    cached_nights({}, BROKEN | {"diagnosable": diagnosable})
    Path("runs/nightly/n1/cells/cell0-0").mkdir(parents=True)
    with patch.object(loading, "check_whole"):
        (command,) = history()["steps"][0]["next"]
    assert command.startswith("kvharness diagnose") == diagnosable


def test_the_first_bad_run_and_its_changes_are_named_and_the_next_command_confirms_it(cli, history):
    for night in range(3):
        real_night(night, broken=night == 2)
    found = history()
    assert (found["exit_code"], steps(found)[0]) == (1, ("status", "standing", "night 1", "night 2"))
    assert changes(found["steps"][0]) == {
        "vLLM": ("0.30.0", "0.31.0"),
        "torch": ("2.13.0+cu130", "2.14.0"),
        "driver": ("580", "590"),
        "model revision": ("aaa", "bbb"),
    }
    compare, diagnose = map(shlex.split, found["steps"][0]["next"])
    assert compare == ["kvharness", "compare", "runs/night 1", "runs/night 2"]
    assert Path(diagnose[2], "cell.json").is_file()
    verdicts = json.loads(cli(*compare[1:], "--json")[1])["cells"]
    assert verdicts[found["steps"][0]["cell_id"]]["status"] == "regression"
    code, out, _ = cli("history")
    assert code == 1 and "vLLM 0.30.0 -> 0.31.0" in out and "First bad run:    runs/night 2 (2026-03-03" in out


def test_faulty_and_unsupported_cells_stay_out_and_the_rest_of_their_run_counts(history):
    real_night(0), real_night(1)
    found = history()
    assert (found["exit_code"], found["steps"], found["notes"]) == (0, [], [])
    assert [(one["cell"].split()[0], one["points"]) for one in found["series"]] == [
        ("baseline", 2),
        ("backend=paged", 2),
    ]
    assert all(value is not None for one in found["series"] for value in one["last"].values())


def test_recorded_figures_are_not_judged_again_and_outlive_the_cells(history, monkeypatch):
    for night in range(2):
        run = real_night(night, broken=night == 1)
        recording.record(run, judge_run(run))
    monkeypatch.setattr(loading, "judge_run", None)
    before = history()
    for folder in [*Path("runs").glob("*/cells"), *Path("runs").glob("*/references")]:
        shutil.rmtree(folder)
    after = history()
    assert steps(after) == steps(before) != [] and after["series"] == before["series"]
    assert [command.split()[1] for command in after["steps"][0]["next"]] == ["sweep"]
    assert "name=format-1" not in after["steps"][0]["next"][0] and "remeasure=true" in after["steps"][0]["next"][0]


@pytest.mark.parametrize("spoil", ["cut", "version", "rules", "cell"])
def test_a_damaged_or_stale_cache_is_made_again(cli, spoil):
    run = real_night(0)
    assert "judging" in cli("history")[2]
    (cache,) = run.path.glob("figures/*")
    manifest = run.manifest()
    if spoil == "cut":
        cache.write_bytes(cache.read_bytes()[:100])
    elif spoil == "version":
        cache.write_text(json.dumps(json.loads(cache.read_text()) | {"version": 99}))
    elif spoil == "rules":
        run.save_manifest(replace(manifest, rules=Rules(margin_points=1)))
    else:
        run.cell(manifest.entries[1].id).save(Result("error", "out of memory"))
    assert "judging" in cli("history")[2]
    figures = load_figures(run, run.manifest())[manifest.entries[1].id]
    assert (figures.status, figures.accuracy) == (("error", None) if spoil == "cell" else ("pass", 0))


def test_a_run_whose_cache_cannot_be_written_still_counts(history):
    (real_night(0).path / "figures").touch()
    assert len(history()["series"]) == 2


def test_unreadable_runs_are_skipped_by_name(cli, history):
    runs = [real_night(night) for night in range(5)]
    (runs[0].path / "run.json").write_text("{")
    (runs[1].cell(runs[1].manifest().entries[1].id).path / "result.json").unlink()
    (runs[2].cell(runs[2].manifest().entries[1].id).path / "samples.jsonl").write_text("")
    runs[3].save_manifest(replace(runs[3].manifest(), started_at="yesterday"))
    assert cli("history")[2].count("skipped runs/night") == 4
    found = history()
    assert [run["name"] for run in found["runs"]] == ["night 4"]
    causes = ("damaged", "unfinished", "holds 0 of 2", "not a date")
    assert all(cause in message for cause, message in zip(causes, found["skipped"], strict=True))


def test_bad_input_is_named(cli):
    Path("empty").mkdir()
    cached_night(0, {})
    for args, message in [
        (["missing"], "no such folder"),
        (["empty"], "no stored run"),
        (["runs/nightly/n0/run.json"], "not a folder"),
        (["--out", "runs/nightly/n0/run.json"], "not a folder"),
        (["--since", "March"], "not a date"),
        (["--since", "2030-01-01"], "since 2030-01-01"),
    ]:
        code, _, error = cli("history", *args)
        assert (code, message in error) == (2, True), error


def test_a_step_in_a_figure_stands_until_it_recovers_or_is_accepted(history):
    cached_nights(*[{}] * 6, *[SLOW] * 4)
    found = history()
    assert (found["exit_code"], steps(found)) == (1, [("output_tokens_per_s", "standing", "n5", "n6")])
    assert (found["steps"][0]["before"], found["steps"][0]["after"]) == (3000, 2000)
    assert history("--since", "2026-03-07")["exit_code"] == 0
    cached_night(10, {}), cached_night(11, {})
    found = history()
    assert (found["exit_code"], steps(found)) == (0, [("output_tokens_per_s", "recovered", "n5", "n6")])
    assert found["steps"][0]["recovered_in"]["name"] == "n10"


@pytest.mark.parametrize(
    ("nights", "expected"),
    [
        ([{}, BROKEN], [("status", "standing", "n0", "n1")]),
        ([{}, GAP, BROKEN, GAP], [("status", "standing", "n0", "n2")]),
        ([{}, {"status": "inconclusive"}, BROKEN], [("status", "standing", "n0", "n2")]),
        ([{}, BROKEN, BROKEN, {}], [("status", "recovered", "n0", "n1")]),
        ([{}, BROKEN | {"excused": True}], [("status", "known failure", "n0", "n1")]),
        ([{}, {}, BROKEN | {"stopped_early": True, "accuracy": 0.0}], [("status", "standing", "n1", "n2")]),
        ([{}, {"accuracy": 0.02}], [("accuracy", "standing", "n0", "n1")]),
        ([{}] * 5 + [GAP] * 4 + [{}, GAP], []),
        ([{}] * 5 + [SLOW], [("output_tokens_per_s", "unconfirmed", "n4", "n5")]),
        ([{}] * 5 + [SLOW, {}, {}], []),
        ([{}] * 4 + [{"ttft_p50_ms": 20.0}] * 3, [("ttft_p50_ms", "improvement", "n3", "n4")]),
        ([{}] * 4 + [{"divergence_nats": 0.1}] * 3, [("divergence_nats", "standing", "n3", "n4")]),
        ([{"divergence_nats": 0.0}] * 4 + [{}] * 4, []),
        ([{}] * 5 + [{"accuracy": 0.9}] + [{}] * 3, []),
        ([{}] * 8 + [{"questions": 16, "accuracy": 0.56}], []),
        (
            [{"questions": 16}] + [{}] * 6 + [{"accuracy": 0.74}] * 3,
            [("accuracy", "standing", "n6", "n7")],
        ),
        ([{}] * 5 + [{"hardware": "A100"} | SLOW] * 5, []),
        ([{}, BROKEN, {"hardware": "A100"}], [("status", "not rerun", "n0", "n1")]),
    ],
)
def test_what_is_a_step(history, nights, expected):
    cached_nights(*nights)
    found = history()
    assert steps(found) == expected
    otherwise = 3 if nights[-1] is GAP else 0
    assert found["exit_code"] == (1 if any(state == "standing" for _, state, *_ in expected) else otherwise)


def test_a_listed_failure_is_recorded_as_one():
    run = real_night(0, broken=True)
    manifest = run.manifest()
    listed = replace(manifest.entries[1], known_failure=KnownFailure("why", "https://example.com/1"), hardware="L4")
    run.save_manifest(replace(manifest, entries=(manifest.entries[0], listed)))
    figures = recording.figures_of(judge_run(run))
    assert [(found.excused, found.hardware) for found in figures.values()] == [(False, manifest.hardware), (True, "L4")]


def test_a_cell_that_never_passed_or_was_not_measured_is_mentioned(history):
    for night in range(2):
        cached_night(night, BROKEN, {"cell": replace(CELL, block_size=32)} | (GAP if night else {}))
    never, missing = history()["notes"]
    assert "first run on" in never and "block_size=16" in never
    assert "No measurement" in missing and "block_size=32" in missing


def test_other_configuration_is_a_change_within_one_series(history):
    tuned = replace(CELL, args=("--enforce-eager",), env={"VLLM_X": "1"})
    cached_nights({}, BROKEN | {"cell": tuned}, {}, BROKEN | {"id": "cell0-1"})
    found = history()
    assert len(found["series"]) == 1
    assert list(changes(found["steps"][0]).values()) == [("0", "1")]
    assert changes(found["steps"][1]) == {
        "engine.args": ("none", "--enforce-eager"),
        "engine.env.VLLM_X": ("unset", "1"),
    }


def test_two_builds_in_one_run_are_two_series_whatever_their_order(history):
    old, new, newer = ({"cell": replace(CELL, python=f"/{name}/python")} for name in ("old", "new", "newer"))
    cached_night(0, old)
    for night in range(1, 7):
        cached_night(night, *[old, new | SLOW][:: (-1) ** night])
    cached_night(7, newer | SLOW | BROKEN, old)
    found = history()
    assert [(one["cell"].split()[-1], one["points"]) for one in found["series"]] == [
        ("python=/old/python", 8),
        ("python=/newer/python", 7),
    ]
    assert [changes(step) for step in found["steps"]] == [{"engine.python": ("/new/python", "/newer/python")}]


def test_earlier_indices_are_history_and_a_stored_cell_is_one_point(history):
    kept = {"cell": replace(CELL, block_size=32), "id": "kept-0", "finished_at": "once"}
    first = {"id": "cell-0", "finished_at": "first"}
    cached_night(0, first, kept, name="default")
    cached_night(1, BROKEN | {"id": "cell-1", "facts": {"vLLM": "0.31.0"}}, kept, name="default")
    shutil.copytree("runs/nightly/default", "runs/copy")
    found = history("runs", "runs/nightly/default", Path("runs").resolve())
    assert [one["points"] for one in found["series"]] == [2, 1]
    (step,) = found["steps"]
    assert step["run_before"]["index"].startswith("earlier/") and changes(step) == {"vLLM": ("0.30.0", "0.31.0")}
    assert found["exit_code"] == 1
    cached_night(2, first, kept, name="default")
    assert history("runs/nightly")["exit_code"] == 1


def test_history_imports_no_engine_and_no_lm_eval():
    real_night(0)
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r});"
        "from harness.cli.main import main; code = main(['history']);"
        "sys.exit(code or ' '.join({'vllm', 'torch', 'lm_eval', 'transformers'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "<svg" in Path("reports/history/index.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_answers_on_the_first_screen_of_a_narrow_window_and_text_stays_text(cli):
    text = HOSTILE.replace("\ud800", "")
    cell = {"cell": replace(CELL, model=text), "hardware": text}
    cached_nights(cell, cell | GAP, cell, cell | BROKEN | {"facts": {"vLLM": "<b>0.31</b>"}})
    code, out, _ = cli("history", "--out", "page")
    assert code == 1 and "\x1b" not in out
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 380, "height": 800}, offline=True)
        page.goto(Path("page/index.html").resolve().as_uri())
        for words in ("runs/nightly/n3", "runs/nightly/n2", "vLLM 0.30.0 -> <b>0.31</b>", "kvharness sweep"):
            assert page.locator("dd", has_text=words).bounding_box()["y"] < 800
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.locator("svg").count() == 4
        line = page.locator("svg path:not([class])").first.get_attribute("d")
        assert (line.count("M"), line.count("L")) == (2, 1)
        browser.close()
