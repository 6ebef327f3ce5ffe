"""What a new user reads: labels, terms, what was not covered, and a next command that supplies what is lacking."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from harness.config.grid import expand
from harness.core.cell import Result
from harness.report.axes import cell_names
from harness.report.markdown import summary_md
from harness.report.next_step import next_step
from harness.report.overview import TERMS, not_tested
from harness.sweep import runner
from harness.verdict.records import Rules, Verdict
from tests.replayed_sweep import BASELINE, FLOOR, ONE_CELL, ReplayedSweep
from tests.report.test_files import with_evidence
from tests.report_data import baseline, broken_run, default_run, judged, nightly_run, run_of, traced


def labels(run):
    return [name.label for name in cell_names(run).values()]


def test_a_label_is_made_of_the_axes_that_vary():
    base = baseline()
    assert labels(default_run())[:2] == ["baseline", "sdpa block_size=16 padding=none"]
    assert labels(broken_run())[4] == "paged block_size=128 padding=none"
    assert labels(nightly_run())[1:] == ["sdpa padding=none", "sdpa padding=align", "paged padding=none", "canary"]
    assert labels(run_of(base, judged(base)))[1] == "sdpa block_size=16 allocator=integrated"


def test_a_label_leaves_to_the_title_what_its_group_shares():
    base = baseline()
    run = run_of(base, judged(base), judged(base, block_size=32), traced(tp=2), traced(pp=2))
    assert labels(run) == ["baseline", "block_size=16", "block_size=32", "tp=2 pp=1", "tp=1 pp=2"]
    assert cell_names(run)[run.cells[-1].id].context == "tracer"


def test_terms_are_defined_where_they_are_used_and_in_the_glossary():
    plain = summary_md(default_run())
    assert TERMS["cell"] in plain and "canary" not in plain
    assert TERMS["canary"] in summary_md(nightly_run())
    glossary = (Path(__file__).parents[2] / "docs/glossary.md").read_text()
    assert all(f"| {term}" in glossary for term in TERMS)


def test_without_probes_every_condition_that_the_model_has_is_not_covered():
    base = baseline()
    run = run_of(base, judged(base), with_evidence(judged(base, block_size=32), conditions=()))
    accuracy, conditions = not_tested(run, cell_names(run))
    assert accuracy == "accuracy (in any passing cell)"
    assert "preemption" in conditions and "window" not in conditions
    assert conditions.endswith("(in block_size=32)")


@pytest.fixture
def sweep(cli, tmp_path, monkeypatch):
    """The real command over stored answers, which have probes only if the workload asks for them."""
    monkeypatch.chdir(tmp_path)
    ReplayedSweep(cli, monkeypatch)

    def run_evaluation(cell, workload, *_):
        if workload.calm and cell.backend == "sdpa":
            return Result("error", "died")
        if cell.backend == "FLASHINFER":
            return Result("unsupported", "it needs a GPU")
        result = FLOOR if workload.calm else BASELINE
        if workload.probes.enabled:
            return result
        return replace(result, evidence=replace(result.evidence, waves=(), conditions=()))

    monkeypatch.setattr(runner, "run_evaluation", run_evaluation)

    def run(*overrides):
        """The exit code, the output on one line, and the overrides of the next command."""
        code, output, _ = cli("sweep", "tracer.enabled=false", *overrides)
        command = output.partition("Next: kvharness sweep ")[2].partition("\n")[0]
        return code, " ".join(output.split()), shlex.split(command)

    return run


@pytest.mark.parametrize(
    ("lacking", "named"),
    [("probes.enabled=false", "needs 8 prompts but has only 2"), ("floor.backend=sdpa", "gave no noise floor")],
)
def test_the_next_command_gives_a_verdict(sweep, lacking, named):
    code, output, following = sweep(*ONE_CELL, lacking)
    assert (code, named in output) == (3, True)
    assert sweep(*following)[0] == 0


def test_where_no_cell_has_a_verdict_the_whole_sweep_is_run_again(sweep):
    _, _, following = sweep(*ONE_CELL, "block_size=16,32", "probes.enabled=false")
    assert {"block_size=16,32", "probes.enabled=true"} <= set(following)


def test_an_earlier_run_that_lacks_probes_is_named(sweep):
    sweep(*ONE_CELL, "name=main", "probes.enabled=false")
    code, output, _ = sweep(*ONE_CELL, "name=patch", "against=runs/main")
    assert (code, "First measure runs/main again on its own build" in output) == (3, True)


def test_a_missed_canary_runs_the_sweep_again_with_more_evidence(sweep):
    code, output, following = sweep(*ONE_CELL, "canary=kernel-block-size")
    assert (code, "The canary was missed" in output) == (3, True)
    assert {"canary=kernel-block-size", "limit=32"} <= set(following)


def test_a_run_of_unsupported_cells_says_what_to_change(sweep):
    code, output, _ = sweep(*ONE_CELL, "backend=FLASHINFER")
    assert (code, "it needs a GPU" in output, "choose other cells" in output) == (3, True, True)


def test_the_flags_of_another_command_are_not_handed_to_a_sweep():
    base = baseline()
    run = run_of(base, judged(base, "inconclusive"), judged(base, "inconclusive", block_size=32))
    assert "--trial" not in next_step(replace(run, command="kvharness nightly --trial")).command


@pytest.mark.parametrize(
    ("questions", "right", "lacks", "reference", "supplied"),
    [
        (16, 1, "questions", "baseline", "limit=256"),
        (800, 600, "questions", "baseline", "limit=1000"),
        (1000, 800, "questions", "baseline", "accuracy.shots=6"),
        (16, 1, "text", "baseline", "accuracy.logprob_questions=16"),
        (16, 1, "tiebreak", "noise floor", "transformers_reference=true"),
    ],
)
def test_each_lack_has_its_setting(questions, right, lacks, reference, supplied):
    following = shlex.split(next_step(inconclusive(questions, right, lacks, reference)).command)[2:]
    assert supplied in following
    assert len(expand(["platform=cpu", *following]).entries) == 1


def test_more_questions_are_not_advised_to_a_model_that_cannot_score():
    step = next_step(inconclusive(300, 2, "questions", "baseline", has_power=False))
    assert "scores too low" in step.advice and "require=any" in step.command


@pytest.mark.parametrize(("detector", "command"), [("speed", "sweep"), ("crash", "sweep"), ("divergence", "diagnose")])
def test_diagnose_is_offered_only_for_what_it_can_reduce(detector, command):
    base = baseline()
    cell = replace(judged(base), verdict=Verdict("regression", "worse", (detector,)))
    assert next_step(run_of(base, cell)).command.split()[1] == command


def inconclusive(questions, right, lacks, reference, has_power=True):
    base = baseline(questions, right)
    cell = judged(base, "inconclusive")
    (comparison,) = cell.verdict.comparisons
    scores = tuple(replace(score, has_power=has_power) for score in comparison.scores)
    comparison = replace(comparison, lacks=lacks, reference=reference, scores=scores)
    cell = replace(cell, verdict=replace(cell.verdict, comparisons=(comparison,)))
    return replace(run_of(base, cell), rules=Rules(require_accuracy=True))


def test_a_run_of_known_failures_alone_asks_for_a_cell_that_should_pass():
    base, _, listed, *_ = nightly_run().cells
    assert "should pass" in next_step(run_of(base, listed)).advice
