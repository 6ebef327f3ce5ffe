"""Crashes, known failures, and the one judge of `compare` and `against=`."""

from dataclasses import replace

import pytest

import kvharness
from harness.analysis.earlier_run import EarlierRun
from harness.analysis.judging import judge_run
from harness.core.known_failure import KnownFailure, Signature
from harness.util.errors import UsageError
from tests.analysis.stored import BROKEN, CRASH, HEALTHY, REFUSED, RIGHT, WRONG, store, swept, verified

ITS_CRASH = KnownFailure("an index runs over", "https://example.org/1", Signature(log="IndexError"))
ITS_WRONG_STEPS = KnownFailure("pages are misread", "https://example.org/2", Signature(nan=WRONG.trace.fault.nan))


def against(base, new):
    """Judges `new` after giving it what a sweep with `against=` stores."""
    earlier = EarlierRun("against", base)
    manifest = new.manifest()
    entries = [
        earlier.with_twin(entry, new.question_set(entry.exam_id), manifest.hardware) for entry in manifest.entries
    ]
    for copy_id, folder in earlier.folders_to_copy.items():
        new.reference(copy_id).copy_from(folder)
    new.save_manifest(replace(manifest, entries=tuple(entries)), amend=True)
    return judge_run(new)


@pytest.mark.parametrize(("crashes", "status"), [(1, "error"), (2, "regression")])
def test_a_tracer_that_keeps_crashing_where_its_twin_passed_is_a_regression(tmp_path, crashes, status):
    new = store(tmp_path / "new", swept(tracer=replace(CRASH, crashes=crashes)))
    assert against(store(tmp_path / "base", swept()), new).cells[1].verdict.status == status


@pytest.mark.parametrize(
    ("result", "tracer", "listed", "excused"),
    [
        (HEALTHY, CRASH, [ITS_WRONG_STEPS, ITS_CRASH], True),
        (HEALTHY, CRASH, [ITS_WRONG_STEPS], False),
        (HEALTHY, replace(CRASH, crashes=0), [replace(ITS_CRASH, signature=None)], False),
        (HEALTHY, WRONG, [ITS_WRONG_STEPS], True),
        (BROKEN, WRONG, [ITS_WRONG_STEPS], False),
        (CRASH, WRONG, [ITS_WRONG_STEPS, ITS_CRASH], True),
        (BROKEN, RIGHT, [ITS_WRONG_STEPS], False),
    ],
)
def test_a_cell_is_excused_only_if_each_failed_check_is_known(tmp_path, result, tracer, listed, excused):
    run = judge_run(store(tmp_path, swept(result, tracer, {"known_failures": tuple(listed)}), swept()))
    assert (run.cells[1].excused, run.exit_code == 0) == (excused, excused)


@pytest.mark.parametrize(("earlier_tracer", "recovered"), [(RIGHT, False), (WRONG, True)])
def test_only_a_cell_that_was_broken_recovers_from_a_failure_with_a_signature(tmp_path, earlier_tracer, recovered):
    new = store(tmp_path / "new", swept(entry={"known_failures": (ITS_WRONG_STEPS,)}))
    assert against(store(tmp_path / "base", swept(tracer=earlier_tracer)), new).cells[1].recovered == recovered


def test_a_baseline_whose_tracer_fails_as_known_is_still_a_reference(tmp_path):
    listed = {"known_failures": (ITS_WRONG_STEPS,)}
    assert judge_run(store(tmp_path / "a", swept(), baseline_tracer=WRONG, baseline_entry=listed)).exit_code == 0
    unlisted = judge_run(store(tmp_path / "b", swept(), baseline_tracer=WRONG))
    assert [cell.verdict.status for cell in unlisted.cells] == ["regression", "inconclusive"]


def shifted(result, nats):
    samples = []
    for sample in result.evidence.samples:
        steps = [
            replace(step, top={token: logprob - nats for token, logprob in step.top.items()})
            for step in sample.completion.steps
        ]
        samples.append(replace(sample, completion=replace(sample.completion, steps=tuple(steps))))
    return replace(result, evidence=replace(result.evidence, samples=tuple(samples)))


@pytest.mark.parametrize(
    ("cell", "axes", "status"),
    [
        (shifted(HEALTHY, 0.5), {"kv_cache_dtype": "fp8"}, "pass"),
        (shifted(HEALTHY, 0.5), {}, "regression"),
        (REFUSED, {}, "regression"),
        (HEALTHY, {"speculation": "ngram"}, "inconclusive"),
    ],
)
def test_compare_and_against_agree(tmp_path, cell, axes, status):
    base = store(tmp_path / "base", swept(**axes))
    new = store(tmp_path / "new", swept(cell, **axes))
    compared = kvharness.compare(base.path, new.path).verdicts["cell-0"]
    assert compared.status == against(base, new).cells[1].verdict.status == status


def test_two_runs_with_only_refused_cells_give_no_verdict(tmp_path, cli):
    base, new = (store(tmp_path / name, swept(REFUSED, None), command="kvharness sweep") for name in ("a", "b"))
    code, output, _ = cli("compare", base.path, new.path)
    assert (code, "overall: inconclusive" in output) == (3, True)
    assert "Not tested" in kvharness.compare(base.path, new.path).markdown


def test_accuracy_cannot_be_required_of_tracers(tmp_path):
    run = store(tmp_path, verified())
    assert kvharness.compare(run.path, run.path).status == "pass"
    with pytest.raises(UsageError, match="holds only tracers"):
        kvharness.compare(run.path, run.path, require="accuracy")
