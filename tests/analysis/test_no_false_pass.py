"""What is missing, unusable or not comparable is never agreement: stored runs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from harness.analysis.judging import judge_run
from harness.core.cell import Result
from harness.core.evidence import Step
from harness.diagnose.sources import probes_of_cell
from harness.store.run import CellFolder, RunFolder
from harness.sweep import runner
from harness.util.errors import UsageError
from harness.verdict.distance import answers
from tests.conftest import FIXTURES

STORED = FIXTURES / "format-1"
BASELINE, FLOOR, HEALTHY = (
    CellFolder(next(STORED.glob(pattern))).load()
    for pattern in ("cells/baseline-*", "references/floor-*", "cells/paged-*-9eb4aff5")
)


def edited(result, change):
    """The result with `change` applied to every completion."""
    evidence = result.evidence
    samples = tuple(replace(sample, completion=change(sample.completion)) for sample in evidence.samples)
    waves = tuple(replace(wave, completions=tuple(map(change, wave.completions))) for wave in evidence.waves)
    return replace(result, evidence=replace(evidence, samples=samples, waves=waves))


def in_bfloat16(result, backend, noise_nats, seed):
    """As if a kernel with this much noise had given these answers."""
    rng = np.random.default_rng(seed)

    def noisy(completion):
        tops = [{t: v + rng.normal(0, noise_nats) for t, v in step.top.items()} for step in completion.steps]
        return replace(completion, steps=tuple(map(Step, [step.token for step in completion.steps], tops)))

    evidence = edited(result, noisy).evidence
    group = replace(evidence.geometry.attention, backend=backend)
    geometry = replace(evidence.geometry, dtype="bfloat16", groups=(group,))
    return replace(result, evidence=replace(evidence, geometry=geometry))


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    """The real command, over stored answers. `noise` gives each kernel's distance from the truth."""
    seeds = iter(range(1000))

    def run(name, *overrides, **noise):
        def run_evaluation(cell, workload, should_stop, *_):
            kernel = "paged" if cell.backend == "paged" else "sdpa"
            result = in_bfloat16(FLOOR if workload.calm else BASELINE, kernel, noise.get(kernel, 0.01), next(seeds))
            run.stops[cell.backend, cell.block_size] = any(map(should_stop, result.evidence.samples))
            return result

        run.stops = {}
        monkeypatch.setattr(runner, "run_evaluation", run_evaluation)
        monkeypatch.setattr("harness.report.write.index_html", lambda *_: "kvharness")
        folders = [f"runs_dir={tmp_path}/runs", f"reports_dir={tmp_path}/reports", "reuse_baselines=false"]
        grid = ["platform=cpu", "dataset=builtin-word-problems", "limit=2", "block_size=16", "padding=none"]
        return cli("sweep", f"name={name}", *folders, *grid, "floor.backend=paged", "tracer.enabled=false", *overrides)

    run.folder = lambda name: RunFolder(tmp_path / "runs" / name)
    return run


@pytest.mark.parametrize("key", ["against", "anchor"])
def test_a_patched_kernel_cannot_widen_the_floor_that_judges_it(sweep, key):
    assert sweep("main")[0] == 0
    main = f"{key}={sweep.folder('main').path}"
    assert sweep("same", main)[0] == 0
    assert sweep("patch", main, paged=0.2)[0] == 1
    _, sdpa, paged = judge_run(sweep.folder("patch")).cells
    assert (sdpa.verdict.status, paged.verdict.status) == ("pass", "regression")
    assert sweep.stops["paged", 16]
    assert probes_of_cell(paged.directory).floor == judge_run(sweep.folder("main")).cells[0].floor


def test_a_grown_floor_is_a_finding_though_no_cell_uses_its_kernel(sweep, cli):
    sweep("main", "backend=sdpa")
    assert sweep("patch", "backend=sdpa", f"against={sweep.folder('main').path}", paged=0.2)[0] == 1
    baseline, cell = judge_run(sweep.folder("patch")).cells
    assert (baseline.verdict.detectors, cell.verdict.status) == (("noise floor",), "pass")
    assert "paged" in probes_of_cell(baseline.directory).commands.suspect.shell()
    code, output, _ = cli("compare", sweep.folder("main").path, sweep.folder("patch").path)
    assert (code, "the noise floor has grown" in output) == (1, True)


def test_a_twin_stored_without_its_floor_does_not_pass_on_the_new_one(sweep):
    sweep("main")
    sweep("patch", f"against={sweep.folder('main').path}", sdpa=0.2)
    index = sweep.folder("patch").path / "run.json"
    manifest = json.loads(index.read_text())
    for entry in manifest["entries"]:
        del entry["twin"]["baseline_id"], entry["twin"]["floor_id"]
    index.write_text(json.dumps(manifest))
    assert judge_run(sweep.folder("patch")).exit_code != 0


@pytest.mark.parametrize("setting", ["accuracy.max_tokens=9", "accuracy.min_tokens=3", "accuracy.shots=1"])
def test_runs_under_another_protocol_are_not_paired(sweep, cli, setting):
    sweep("main")
    sweep("other", setting)
    name = setting.removeprefix("accuracy.").partition("=")[0]
    for code, _, error in (
        sweep("patch", setting, f"against={sweep.folder('main').path}"),
        cli("compare", sweep.folder("main").path, sweep.folder("other").path),
    ):
        assert (code, f"differ in {name}" in error) == (2, True)


@pytest.mark.parametrize(("edit", "named"), [(lambda e: e["stop"].pop(), "stop strings"), (None, "the target")])
def test_other_stop_strings_or_targets_are_not_paired(cli, stored_run, edit, named):
    (path,) = (stored_run / "exams").iterdir()
    exam = json.loads(path.read_text())
    edit(exam) if edit else exam["questions"][0].update(target="#### 0")
    path.write_text(json.dumps(exam))
    code, _, error = cli("compare", STORED, stored_run)
    assert (code, named in error) == (2, True)


def test_compare_gives_no_pass_when_the_new_run_lacks_a_cell(sweep, cli):
    sweep("main")
    sweep("fewer", "backend=sdpa")
    code, output, _ = cli("compare", sweep.folder("main").path, sweep.folder("fewer").path)
    assert (code, "lacks this cell" in output) == (3, True)


def test_a_reused_baseline_is_not_judged_against_itself(sweep, cli):
    sweep("main", "require=accuracy")
    sweep("patch", "require=accuracy", "reuse_baselines=true", f"against={sweep.folder('main').path}")
    baseline = judge_run(sweep.folder("patch")).cells[0]
    assert (baseline.verdict.status, [c.reference for c in baseline.verdict.comparisons]) == ("pass", ["noise floor"])
    output = cli("compare", sweep.folder("main").path, sweep.folder("patch").path, "--require", "accuracy", "--json")[1]
    assert json.loads(output)["cells"][baseline.id]["status"] == "pass"


def test_remeasure_launches_what_is_stored(sweep, monkeypatch):
    sweep("main")
    sweep("main")
    assert not sweep.stops
    monkeypatch.setattr("harness.sweep.plan.now", lambda: "2999-01-01T00:00:00+00:00")
    monkeypatch.setattr(runner, "now", lambda: "2999-01-01T00:00:01+00:00")
    sweep("main", "remeasure=true")
    assert len(sweep.stops) == 4


def steps_with(change):
    return lambda c: replace(c, steps=tuple(replace(step, top=change(step.top)) for step in c.steps))


SPOILT_ANSWERS = {
    "failed": lambda c: replace(c, error="HTTP 500"),
    "empty": lambda c: replace(c, text="", steps=(), token_ids=(), output_tokens=0, finish_reason="stop"),
    "no text": lambda c: replace(c, text=""),
    "other text": lambda c: replace(c, text="lorem ipsum"),
    "more text": lambda c: replace(c, text=c.text + " lorem ipsum"),
    "garbage without logprobs": lambda c: replace(c, text="lorem ipsum", steps=(), token_ids=()),
    "no tops": steps_with(lambda top: {}),
    "one top": steps_with(lambda top: dict(list(top.items())[:1])),
    "impossible tops": steps_with(lambda top: dict.fromkeys(top, -9999.0)),
    "nan": lambda c: replace(c, nan=True),
}


@st.composite
def spoilt(draw, evidence):
    """The evidence with one part of it removed or spoiled."""
    part = draw(st.sampled_from(["samples", "waves"]))
    items = list(getattr(evidence, part))
    places = [at for at, item in enumerate(items) if part == "samples" or item.wave.probes[0].scored]
    at = draw(st.sampled_from(places))
    how = draw(st.sampled_from(["drop all", "drop", "repeat", "unscore", *SPOILT_ANSWERS]))
    note(f"SPOILED {part} {at}: {how}")
    if how == "drop all" or (how == "drop" and part == "waves" and items[at].wave.tour):
        items = []
    elif how == "drop":
        del items[at]
    elif how == "repeat" and part == "samples":
        items.append(items[at])
    elif how in ("repeat", "unscore") and part == "waves":
        items[at] = replace(items[at], completions=items[at].completions[1:])
    elif how == "unscore":
        items[at] = replace(items[at], correct={})
    elif part == "samples":
        items[at] = replace(items[at], completion=SPOILT_ANSWERS[how](items[at].completion))
    else:
        first, *rest = items[at].completions
        items[at] = replace(items[at], completions=(SPOILT_ANSWERS[how](first), *rest))
    return replace(evidence, **{part: tuple(items)})


@pytest.fixture(scope="module")
def passing_run(tmp_path_factory):
    run = RunFolder(shutil.copytree(STORED, tmp_path_factory.mktemp("run") / "stored"))
    run.save_manifest(replace(run.manifest(), entries=run.manifest().entries[:2]), amend=True)
    assert judge_run(run).exit_code == 0
    return run


@settings(max_examples=120)
@given(data=st.data(), place=st.sampled_from([0, 1]))
def test_a_run_with_any_part_removed_or_spoiled_does_not_pass(passing_run, data, place):
    folder = passing_run.cell(passing_run.manifest().entries[place].id)
    result = (BASELINE, HEALTHY)[place]
    folder.save(replace(result, evidence=data.draw(spoilt(result.evidence))))
    try:
        assert judge_run(passing_run).exit_code != 0
    except UsageError as refusal:
        assert "damaged" in str(refusal)
    finally:
        folder.save(result)


@settings(max_examples=60)
@given(data=st.data())
def test_a_spoiled_floor_is_claimed_only_as_far_as_it_is_sound(passing_run, data):
    evidence = data.draw(spoilt(FLOOR.evidence))
    folder = passing_run.reference(passing_run.manifest().entries[0].floor_id)
    folder.save(Result("measured", evidence=evidence))
    try:
        baseline = judge_run(passing_run).cells[0]
    except UsageError as refusal:
        assert "damaged" in str(refusal)
        return
    finally:
        folder.save(FLOOR)
    intact = {answer.prompt_hash: answer.completion for answer in answers(FLOOR.evidence)}
    sound = {a.prompt_hash for a in answers(evidence) if a.completion.steps == intact[a.prompt_hash].steps}
    assert set(baseline.floor.means) <= sound
    if baseline.verdict.status == "pass":
        compared = [answer for answer in answers(BASELINE.evidence) if answer.prompt_hash in sound]
        assert baseline.verdict.comparisons[0].divergence.requests <= len(compared)
