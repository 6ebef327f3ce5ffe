"""Nights without an engine: the real plan, verdicts and reports, over answers that an engine once gave."""

import ast
import io
import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from harness.analysis.judging import judge_run
from harness.config.grid import expand, literal
from harness.config.known_failures import read_known_failures
from harness.core.cell import Result
from harness.core.evidence import TimedBatch, TimedRequest
from harness.core.trace import Fault
from harness.engine import refusals
from harness.engine.build import find_build
from harness.nightly import main, trial
from harness.nightly.main import Request, run_night
from harness.nightly.nights import Nights, series_of
from harness.report import write
from harness.store.figures import find_runs, load_figures
from harness.store.run import CellFolder, RunFolder
from harness.sweep import runner
from harness.util.errors import UsageError
from tests.conftest import FIXTURES
from tests.replayed_sweep import RIGHT_TRACE, WRONG_TRACE

STORED = FIXTURES / "format-1"
BASELINE, FLOOR, HEALTHY, BROKEN = (
    CellFolder(next(STORED.glob(pattern))).load()
    for pattern in ("cells/baseline-*", "references/floor-*", "cells/paged-*-9eb4aff5", "cells/paged-*-fault-*")
)
CRASH = Result("error", "the engine died", crashes=1)
LISTED = "- {cell: {backend: sdpa}, reason: it forgets, link: 'https://example.org/1'}"
# The preset's first three cells.
PARTS = (
    "parts=[{backend:sdpa,block_size:16,padding:align,allocator:stock},{backend:paged,block_size:128,padding:none},"
    "{dataset:tracer,backend:paged,block_size:16,padding:align}]"
)
expand_once = cache(expand)


class Machine:
    """Gives each kind of cell the result that a test has set, and counts the launches."""

    def __init__(self, folder):
        self.folder, self.launches = folder, 0
        self.nights, self.report = Nights(folder / "runs" / "nightly"), folder / "reports" / "nightly"

    def run_evaluation(self, cell, *_):
        self.launches += 1
        kind = "canary" if cell.faulty else {"auto": "baseline", "sdpa": "cell"}.get(cell.backend, "other")
        kind = "floor" if kind == "other" and cell.block_size is None else kind
        if isinstance(result := self.results[kind], BaseException):
            raise result
        return result

    def run_tracer(self, cell, *_):
        return self.results["canary_tracer" if cell.faulty else "tracer"]

    def night(self, *overrides, options=(), **results):
        self.results = {"baseline": BASELINE, "floor": FLOOR, "cell": HEALTHY, "other": HEALTHY, "canary": BROKEN}
        self.results |= {"tracer": RIGHT_TRACE, "canary_tracer": WRONG_TRACE} | results
        self.launches = 0
        folders = [literal(f"{name}_dir", self.folder / name) for name in ("runs", "reports")]
        if "dataset=tracer" not in overrides:
            overrides = ("limit=2", "tracer.enabled=false", *overrides)
        request = Request(("experiment=nightly-cpu", PARTS, *folders, *overrides), **dict(options))
        code = run_night(request, Console(file=io.StringIO()))
        status = self.status()
        assert status["exit_code"] == code and (status["status"] == "pass") == (code == 0)
        junit = ElementTree.parse(self.report / "junit.xml").getroot()
        assert bool(junit.findall(".//failure") + junit.findall(".//error")) == (code != 0)
        return status

    def status(self):
        return json.loads((self.report / "status.json").read_text())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    monkeypatch.setattr(runner, "run_evaluation", made.run_evaluation)
    monkeypatch.setattr(runner, "run_tracer", made.run_tracer)
    # Plots and Hydra take most of such a night's time. tests/nightly/test_nightly_engine.py has both.
    monkeypatch.setattr(write, "index_html", lambda *_: "kvharness")
    monkeypatch.setattr(main, "_draw_history", lambda *_: "")
    monkeypatch.setattr(main, "expand", lambda lines, folder: expand_once(tuple(lines), folder))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "job.md"))
    return made


def outcome(status):
    return status["night"]["outcome"]


def references(status):
    return status["against"], status["anchor"]


def test_only_a_good_night_becomes_a_reference(machine):
    red = machine.night(cell=BROKEN)
    first, second = machine.night(), machine.night()
    assert (outcome(red), red["night"]["anchor"], references(first)) == ("regression", False, (None, None))
    assert (first["night"]["anchor"], second["night"]["anchor"], machine.launches) == (True, False, 5)
    for expected, results in (
        ("regression", {"cell": CRASH}),
        ("regression", {"cell": CRASH}),
        ("undecided", {"canary": HEALTHY}),
        ("infrastructure", {"canary": CRASH}),
        ("infrastructure", dict.fromkeys(("baseline", "cell", "other", "canary"), CRASH)),
        ("good", {}),
    ):
        status = machine.night(**results)
        assert (outcome(status), references(status)) == (expected, (second["night"]["run"], first["night"]["run"]))
    assert len({night.name for night in machine.nights.stored()}) == 9


def test_compare_passes_over_the_canary_of_a_night(machine, cli):
    folders = []
    for _ in range(2):
        machine.night()
        folders.append(machine.status()["night"]["run"])
    assert cli("compare", *folders)[0] == 0


def test_drift_too_slow_for_the_last_night_shows_against_the_anchor(machine):
    def slower(factor):
        took_ms = [factor * (100 + repeat / 10) for repeat in range(5)]
        batches = (TimedBatch(1, n, ms / 1000, (TimedRequest(ms, ms, (), 8, 1),)) for n, ms in enumerate(took_ms))
        return replace(HEALTHY, evidence=replace(HEALTHY.evidence, timings=tuple(batches)))

    nights = [machine.night("speed_margin=10", cell=slower(1.07**age)) for age in range(3)]
    assert [outcome(status) for status in nights] == ["good", "good", "regression"]
    (cell,) = (cell for cell in judge_run(RunFolder(Path(nights[2]["night"]["run"]))).cells if "sdpa" in cell.id)
    assert [found.reference for found in cell.verdict.comparisons if found.status != "pass"] == ["anchor"]


def test_a_known_failure_is_excused_and_flagged_when_it_passes_again(machine, tmp_path):
    (tmp_path / "known.yaml").write_text(LISTED)
    listed = literal("known_failures", tmp_path / "known.yaml")
    first, failing, mended = machine.night(), machine.night(listed, cell=BROKEN), machine.night(listed)
    assert [outcome(status) for status in (failing, mended)] == ["good", "good"]
    assert "passes again" in mended["night"]["reason"] and "passes again" not in failing["night"]["reason"]
    assert references(mended) == (failing["night"]["run"], first["night"]["run"])
    entries = RunFolder(Path(mended["night"]["run"])).manifest().entries
    assert [list(entry.twins) for entry in entries if entry.known_failures or entry.canary] == [["anchor"], []]


def test_a_signature_excuses_its_own_failure_only(machine, tmp_path):
    (tmp_path / "known.yaml").write_text(LISTED.replace("backend: sdpa}", "dataset: tracer}, signature: {nan: true}"))
    listed = literal("known_failures", tmp_path / "known.yaml")

    def wrong(nan):
        fault = Fault((), (), "prefill", (65, 289), nan=nan)
        return replace(WRONG_TRACE, trace=replace(WRONG_TRACE.trace, fault=fault))

    assert "passes again" not in machine.night(listed)["night"]["reason"]
    nights = [machine.night(listed, tracer=result) for result in (wrong(False), CRASH, wrong(True))]
    assert [outcome(night) for night in nights] == ["regression", "regression", "good"]
    assert "passes again" in machine.night(listed)["night"]["reason"]


def test_another_exam_or_machine_or_a_request_starts_a_new_anchor(machine, monkeypatch):
    first = machine.night()
    changed = machine.night("accuracy.seed=1")
    assert changed["night"]["anchor"] and "No earlier anchor has" in changed["notes"][0]
    assert machine.night()["anchor"] == first["night"]["run"]
    renewed = machine.night(options={"new_anchor": True})
    assert references(renewed) == (None, None) and machine.night()["anchor"] == renewed["night"]["run"]
    monkeypatch.setattr(main, "hardware", lambda _: "another machine")
    assert references(machine.night()) == (None, None)


def test_an_interrupted_night_carries_on_but_not_the_next_day(machine):
    with pytest.raises(KeyboardInterrupt):
        machine.night(other=KeyboardInterrupt())
    assert outcome(machine.status()) == "infrastructure"
    (night,) = machine.nights.stored()
    assert (machine.night()["night"]["name"], machine.launches) == (night.name, 1)
    machine.nights.save(night)
    assert machine.nights.begin(night.request, False, night.started_at + timedelta(hours=1)) == night
    assert machine.nights.begin(night.request, False, night.started_at + timedelta(days=1)) != night


def test_a_trial_is_judged_against_the_nights_and_leaves_them_alone(machine, monkeypatch):
    monkeypatch.setattr(trial, "install", lambda *_: Path(sys.executable))
    first, tried = machine.night(), machine.night(options={"vllm": "0.31.0"})
    assert outcome(tried) == "good" and references(tried) == (first["night"]["run"],) * 2
    assert "vLLM 0.31.0" in tried["notes"][0] and all("engine.python=" in cell["rerun"] for cell in tried["cells"])
    assert [str(run.path) for run in find_runs(machine.folder / "runs")] == [first["night"]["run"]]
    assert machine.night()["against"] == first["night"]["run"]


def test_old_nights_shrink_to_their_figures_unless_they_are_references(machine):
    for results in ({}, {}, {}, {"cell": BROKEN}, {"cell": BROKEN}):
        machine.night(options={"keep_nights": 1}, **results)
    runs = [RunFolder(machine.nights.folder(night)) for night in machine.nights.stored()]
    assert [(run.path / "cells").exists() for run in runs] == [True, False, True, False, True]
    assert all(load_figures(run, run.manifest()) for run in runs)


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        ([], 3, "needs a GPU"),
        (["no_such_<b>key=1"], 2, "no_such_<b>key"),
        (["experiment=nightly-cpu", "canary=none"], 2, "canary=FAULT"),
        (["experiment=nightly-cpu", "known_failures=absent.yaml"], 2, "absent.yaml"),
        (["experiment=nightly-cpu", "--vllm=0.1; echo"], 2, "--vllm takes"),
        (["experiment=nightly-cpu", "--vllm=0.31.0", "--new-anchor"], 2, "never becomes the anchor"),
    ],
)
def test_a_night_that_cannot_start_still_tells_ci(machine, cli, monkeypatch, args, code, cause):
    monkeypatch.chdir(machine.folder)
    monkeypatch.setattr(main, "gpus", tuple)
    assert cli("nightly", *args)[0] == code == machine.status()["exit_code"]
    summary = (machine.folder / "job.md").read_text()
    assert outcome(machine.status()) == "infrastructure" and "BROKEN INFRASTRUCTURE" in summary and cause in summary
    assert cause in ElementTree.parse(machine.report / "junit.xml").find(".//error").get("message")
    assert "<b>" not in (machine.report / "index.html").read_text()


def test_one_night_at_a_time_and_no_guess_at_a_damaged_record(machine):
    with machine.nights.locked(), pytest.raises(UsageError, match="another night is running"):
        machine.night()
    night = machine.nights.begin("", False, datetime.now(UTC))
    (machine.nights.folder(night) / "night.json").write_text("{")
    with pytest.raises(UsageError, match="damaged"):
        machine.night()


def test_a_crash_of_the_harness_leaves_no_green_report(machine, monkeypatch):
    machine.night()
    monkeypatch.setattr("harness.report.write.write_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        machine.night()
    assert outcome(machine.status()) == "infrastructure" and not (machine.report / "cells.csv").exists()
    assert [night.outcome for night in machine.nights.stored()] == ["good", None]


def test_the_verify_stage_regresses_recovers_and_has_twins(machine, tmp_path):
    (tmp_path / "known.yaml").write_text(LISTED.replace("backend: sdpa", "dataset: tracer"))
    listed = literal("known_failures", tmp_path / "known.yaml")
    machine.night()
    assert [outcome(machine.night(tracer=result)) for result in (WRONG_TRACE, CRASH)] == ["regression"] * 2
    assert outcome(machine.night(listed, tracer=WRONG_TRACE)) == "good"
    assert "passes again" in machine.night(listed)["night"]["reason"]


def test_a_night_of_tracers_alone_and_a_canary_that_its_tracer_misses(machine):
    assert outcome(machine.night("dataset=tracer")) == "good"
    missed = machine.night("tracer.enabled=true", canary_tracer=RIGHT_TRACE)
    assert (outcome(missed), "passed its tracer" in missed["night"]["reason"]) == ("undecided", True)


def test_what_the_grid_asks_for_and_cannot_run_is_infrastructure(machine, tmp_path):
    refused = Result("unsupported", "by design")
    never_ran = machine.night(cell=refused)
    assert (outcome(never_ran), "backend=sdpa" in never_ran["night"]["reason"]) == ("infrastructure", True)
    (tmp_path / "known.yaml").write_text(LISTED)
    assert outcome(machine.night(literal("known_failures", tmp_path / "known.yaml"), cell=refused)) == "good"
    assert outcome(machine.night(other=refused, options={"new_anchor": True})) == "good"  # Other cells run `paged`.

    assert outcome(machine.night("allocator=kvcached")) == "good"  # As on a night when its package was there.
    lost = machine.night("allocator=kvcached", cell=Result("unsupported", "kvcached needs CUDA"))
    assert (outcome(lost), "cannot run on this machine" in lost["night"]["reason"]) == ("infrastructure", True)


@pytest.mark.parametrize(("preset", "released"), [("nightly-cpu", "bb645a6b0c05283d"), ("nightly", "ed3d69b5a3937c9a")])
def test_the_nights_of_the_release_are_of_the_same_series(preset, released):
    grid = expand([f"experiment={preset}"])
    assert series_of(grid, "a machine")[0] == released


def test_the_gpu_preset_asks_three_models_everything_and_verifies_large_ones():
    grid = expand(["experiment=nightly"])
    cells = [entry.cell for entry in grid.entries]
    asked = [cell for cell in cells if cell.dataset == "gsm8k"]
    assert (grid.config.limit, grid.config.require, len({cell.model for cell in asked})) == (None, "accuracy", 3)
    assert sum(cell.faulty for cell in asked) == 1 and not any(cell.window for cell in cells)
    verified = [cell for cell in cells if cell not in asked]
    assert {(cell.dataset, cell.cuda_graphs) for cell in verified} == {("tracer", "on")}
    assert len({(cell.model, cell.runner) for cell in verified}) == 5 * 2
    assert all(any(map(known.matches, cells)) for known in read_known_failures("builtin")[:3])


@pytest.mark.parametrize("preset", ["nightly", "nightly-cpu"])
def test_each_preset_verifies_vllm_as_it_is_deployed(preset):
    cells = expand_once((f"experiment={preset}",)).cells
    assert {cell.runner for cell in cells if cell.cuda_graphs != "auto" and cell.async_scheduling == "on"} == {
        "v1",
        "v2",
    }
    assert {(2, 1), (1, 2)} <= {(cell.tp, cell.pp) for cell in cells}
    assert any(cell.prefill_side and cell.prefill_side.tp != cell.tp for cell in cells)


def test_a_night_leaves_out_the_cells_that_need_more_gpus_unless_it_had_them(monkeypatch):
    def most_gpus(grid):
        fitted, notes = main._fitting_the_machine(grid)
        return max(cell.gpus_needed for cell in fitted.cells), len(notes)

    grid = expand_once(("experiment=nightly",))
    for available, expected in ((1, (1, 1)), (2, (2, 1)), (8, (3, 0))):
        monkeypatch.setattr(main, "gpus", lambda count=available: ("a GPU",) * count)
        assert most_gpus(grid) == expected
    monkeypatch.setattr(main, "gpus", lambda: ("a GPU",))
    assert most_gpus(replace(grid, typed_keys=("tp",))) == (3, 0)
    monkeypatch.setattr(RunFolder, "manifest", lambda _: grid)
    assert most_gpus(replace(grid, config=replace(grid.config, against="last night"))) == (3, 0)


def test_a_vllm_unknown_to_the_plugin_keeps_its_stock_cells_and_the_canary(monkeypatch):
    installed = find_build(None)
    unknown = replace(installed, packages=installed.packages | {"vllm": "0.31.0"})
    monkeypatch.setattr(trial, "find_build", lambda python, _: unknown if python else installed)
    monkeypatch.setattr(refusals, "gpus", lambda: ("a GPU",) * 4)
    engine = literal("engine.python", sys.executable)
    grid, notes = trial.runnable(expand(["experiment=nightly", engine]))
    members = grid.entries
    assert all(group.entries for group in grid.groups) and "0.31.0" in notes[0]
    kept = {(m.cell.allocator, m.cell.padding, m.cell.python) for m in members if not m.canary}
    lacking_anyway = {("kvcached", padding, sys.executable) for padding in ("none", "align")}
    assert kept == {("stock", "none", sys.executable), *lacking_anyway}
    assert [member.cell.python for member in members if member.canary] == [None]
    with pytest.raises(UsageError, match=r"the baseline cannot run.*0\.31\.0"):
        trial.runnable(expand(["experiment=nightly-cpu", engine]))


def test_a_wheel_gets_an_environment_of_its_own(tmp_path):
    wheel = tmp_path / "vllm-9.9.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("vllm/__init__.py", "")
        archive.writestr("vllm-9.9.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 9.9.0\n")
        archive.writestr("vllm-9.9.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("vllm-9.9.0.dist-info/RECORD", "")
    job = (trial.requirement_of(str(wheel)), tmp_path / "engine")
    python = trial.install(*job, "tonight")
    assert find_build(str(python)).version == "9.9.0"
    wheel.write_text("cut off")
    assert trial.install(*job, "tonight") == python
    with pytest.raises(UsageError, match="could not be installed"):
        trial.install(*job, "tomorrow")


def test_what_may_be_installed():
    assert trial.requirement_of(" v0.31.0rc1\r\n").text == "vllm==0.31.0rc1"
    address = "https://user:secret@example.org/a/vllm-1.0%2Bcu-py3-none-any.whl?key=secret"
    assert trial.requirement_of(address) == trial.Requirement(address, "vllm-1.0+cu-py3-none-any.whl")
    for text in ("--index-url=x", "requests", "http://example.org/vllm-1.whl", "vllm-absent.whl", "0.30 other"):
        with pytest.raises(UsageError):
            trial.requirement_of(text)


def test_the_outcome_is_read_by_an_old_python_without_an_installation(tmp_path):
    root = Path(__file__).parents[2]
    loaded = (
        "import sys, harness.nightly.notice; print(*(m.__file__ for n, m in sys.modules.items() if 'harness' in n))"
    )
    for file in subprocess.check_output([sys.executable, "-S", "-c", loaded], cwd=root, text=True).split():
        tree = ast.parse(Path(file).read_text(), feature_version=(3, 9))
        assert len(tree.body) == 1 or ast.unparse(tree.body[1]) == "from __future__ import annotations", file

    env = {"GITHUB_STEP_SUMMARY": tmp_path / "job.md", "GITHUB_OUTPUT": tmp_path / "output"}
    command = [sys.executable, "-S", "-m", "harness.nightly.notice", tmp_path / "report"]
    for _ in range(2):
        subprocess.run(command, env=env, cwd=root, check=True)
    assert (tmp_path / "job.md").read_text().count("never started") == 1
    assert (tmp_path / "output").read_text() == "outcome=infrastructure\n" * 2
    assert ElementTree.parse(tmp_path / "report" / "junit.xml").getroot().get("errors") == "1"
