"""A fix, from the broken run to the block for its pull request. The engines' answers are stored ones."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import kvharness
from harness.core.cell import Result
from harness.core.source import Source
from harness.core.trace import Trace
from harness.report.lm_eval_block import ScoreRow
from harness.sweep import runner
from tests.analysis.test_compare import CASES, rows
from tests.conftest import write_jsonl
from tests.replayed_sweep import BROKEN, HEALTHY, STORED, ReplayedSweep
from tests.report_data import BUSY, HOSTILE, timings

RIGHT = Trace("{}", 0, 1.0, prefill_steps=100, decode_steps=100, largest_error=0.5, complete=True)
WRONG = replace(RIGHT, wrong_steps=7, largest_error=9.0)
CRASH = Result("error", "the server exited while starting", crashes=1)


def measured(result, commit, dirty=False, **evidence):
    sources = (Source("vLLM", version="0.30.0"), Source("backend", "mine", commit=commit, dirty=dirty))
    return replace(result, sources=sources, evidence=replace(result.evidence, **evidence))


@pytest.fixture
def sweep(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return ReplayedSweep(cli, monkeypatch)


@pytest.fixture
def traced(monkeypatch):
    """Sets what the cell's tracer comes to. The baseline's is right."""

    def set_trace(trace):
        def run_tracer(cell, *_):
            return Result("measured", trace=trace if cell.backend == "paged" else RIGHT)

        monkeypatch.setattr(runner, "run_tracer", run_tracer)
        return "tracer.enabled=true"

    return set_trace


def summary(name="after"):
    return Path("reports", name, "summary.md").read_text()


def test_a_fix_has_figures_for_both_sides_in_compare_and_in_the_summary(sweep, traced, cli):
    assert sweep("name=before", traced(WRONG), cell=measured(HEALTHY, "a" * 40, True, timings=timings(1, BUSY))) == 1
    fix = measured(HEALTHY, "b" * 40, timings=timings(2))
    assert sweep("name=after", traced(RIGHT), "against=runs/before", cell=fix) == 0

    code, block, _ = cli("compare", "runs/before", "runs/after", "--markdown")
    assert code == 0
    assert block == kvharness.compare("runs/before", "runs/after").markdown
    shutil.rmtree("runs/before")
    cli("report", "runs/after")
    for text in (block, summary()):
        assert "before and after: 1 fixed, 1 pass" in text
        assert "Tracer before: regression: 7 of 200 steps are wrong" in text
        assert "Tracer after: pass: 200 steps are right" in text
        assert "| builtin-word-problems | 3.0 | flexible-extract | 1 | exact_match | ↑ |" in text
        assert "| 4 | before, disturbed | 400 | 84.2 | 40 |\n| 4 | after | 200 | 94.7 | 80 |" in text
        assert "| backend mine | commit aaaaaaaaaaaa (dirty) | commit bbbbbbbbbbbb (clean) |" in text
        assert "name=before" in text and "against=runs/before" in text and HEALTHY.command in text
    cells = json.loads(Path("reports/after/status.json").read_text())["cells"]
    assert [cell["fixed"] for cell in cells] == [False, True]


def test_an_injected_fault_that_stopped_early_gives_what_it_has(cli):
    broken, healthy = (next(STORED.glob(f"cells/{name}")) for name in ("*-fault-*", "paged-*-9eb4aff5"))
    code, block, _ = cli("compare", broken, healthy, "--markdown")
    assert (code, "1 fixed" in block, "injected fault: kernel-block-size" in block) == (0, True, True)
    assert "**Before**: 1 of 2 questions answered; stopped at its first alarm" in block
    assert "| strict-match | 1 |" in block
    assert "Before was not timed: it stopped early" in block
    assert "0.30.0, commit not recorded" in block
    assert cli("compare", healthy, broken)[0] == 1


def test_a_broken_cell_earns_its_like_no_pass(sweep, cli):
    sweep("name=before", cell=BROKEN)
    assert sweep("name=after", "against=runs/before", cell=BROKEN) == 1
    result = kvharness.compare("runs/before", "runs/after")
    assert (result.exit_code, result.details["fixed"]) == (1, [])
    assert "fixed" not in result.markdown + summary()


def test_nothing_is_fixed_unless_the_check_that_failed_ran_again(sweep, traced):
    sweep("name=before", traced(WRONG))
    sweep("name=after", "against=runs/before", "tracer.enabled=false")
    assert "Not shown to be fixed" in summary() and "1 fixed" not in summary()
    assert kvharness.compare("runs/before", "runs/after").status == "inconclusive"


@pytest.mark.parametrize(("before", "status"), [(CRASH, "pass"), (Result("error", "not run"), "inconclusive")])
def test_a_crash_can_be_fixed_but_a_cell_that_never_ran_cannot(sweep, before, status):
    sweep("name=before", cell=before)
    sweep("name=after")
    result = kvharness.compare("runs/before", "runs/after")
    assert (result.status, bool(result.details["fixed"])) == (status, status == "pass")
    assert "0 of 2 questions answered, so there is no score" in result.markdown
    assert kvharness.compare("runs/before", "runs/after", require="accuracy").status == "inconclusive"


def test_two_runs_of_verify(sweep, traced, cli):
    grid = ("verify", "platform=cpu", "backend=paged", "block_size=32", "padding=none")
    traced(WRONG)
    assert cli(*grid, "name=before")[0] == 1
    traced(RIGHT)
    assert cli(*grid, "name=after", "against=runs/before")[0] == 0
    for text in (summary(), kvharness.compare("runs/before", "runs/after").markdown):
        assert "1 fixed" in text and "No scores or timings" in text


def test_cells_that_compute_something_else_are_not_paired(sweep, cli):
    sweep("name=before")
    sweep("name=after", "dtype=bfloat16")
    before, after = (next(Path("runs", name).glob("cells/paged-*")) for name in ("before", "after"))
    assert "differ in dtype (float32 and bfloat16)" in cli("compare", before, after)[2]
    assert "not one of each" in cli("compare", before, "runs/after")[2]


def test_users_text_stays_text(sweep):
    text = HOSTILE.replace("\ud800", "")
    crash = replace(CRASH, reason=text, command=shlex.join(["vllm", "serve", text]), sources=(Source("backend", text),))
    sweep("name=before", cell=crash)
    sweep("name=after")
    odd = shutil.move("runs/before", "runs/$(x) ```'y")
    tokens = MarkdownIt().enable("table").parse(kvharness.compare(odd, "runs/after").markdown)
    inline = {child.type for token in tokens for child in token.children or ()}
    assert inline <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not [token for token in tokens if token.type == "html_block" or token.tag == "h1"]
    assert shlex.split(tokens[-1].content.splitlines()[-1])[2] == odd


def test_the_standard_error_is_lm_evals():
    from lm_eval.api.metrics import mean_stderr

    assert ScoreRow("t", None, "f", None, "m", 0.3, 10).stderr == f"{mean_stderr([1] * 3 + [0] * 7):.4f}"


def test_lm_evals_samples_with_their_results_file(tmp_path, cli):
    stamp = "2026-03-02T09-15-04.120931"
    results = {
        "results": {"gsm8k": {"exact_match,strict-match": 0.75}},
        "versions": {"gsm8k": 3.0},
        "n-shot": {"gsm8k": 5},
        "config": {"model": "local-completions", "model_args": "model=m,api_key=hunter22,base_url=http://host/v1"},
        "git_hash": "0badc0de",
        "pretty_env_info": "PyTorch version: 2.11.0\nGPU models and configuration: \nGPU 0: NVIDIA H100\n",
    }
    for side, right in (("before", 8), ("after", 300)):
        write_jsonl(tmp_path / side / f"samples_gsm8k_{stamp}.jsonl", rows(right))
        (tmp_path / side / f"results_{stamp}.json").write_text(json.dumps(results))
    for name in ("", f"samples_gsm8k_{stamp}.jsonl"):
        block = cli("compare", tmp_path / "before" / name, tmp_path / "after" / name, "--markdown")[1]
        assert "| gsm8k | 3.0 | flexible-extract | 5 | exact_match | ↑ | 0.0200 | ± | 0.0070 |" in block
        assert "| gsm8k, strict-match | 400 | 0.0200 | 0.7500 | +73.0 |" in block
        assert "NVIDIA H100" in block and "hold no tracer's result" in block
        assert not any(private in block for private in ("hunter22", "//host", "0badc0de"))


@pytest.mark.parametrize("case", ["group", "two-metrics", "array-0.4.2"])
def test_lm_evals_other_layouts_give_a_block(cli, case):
    sides = sorted((CASES / case).iterdir())
    code, block, _ = cli("compare", *sides, "--markdown")
    assert (code, block.count("| Tasks | Version |")) == (cli("compare", *sides)[0], 2)
