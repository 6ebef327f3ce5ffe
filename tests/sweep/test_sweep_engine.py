"""Sweeps on a real vLLM server."""

import csv
import io
import json
from dataclasses import replace

import psutil
import pytest
from rich.console import Console

from harness.config.grid import expand, literal
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import Timeouts
from harness.sweep.main import run_sweep
from tests.conftest import FIXTURES

pytestmark = pytest.mark.engine

TIMED = ("timing.concurrency=[1,2]", "timing.output_tokens=4", "timing.repeats=3")
GRID = ("name=grid", "backend=paged", "block_size=16,128", "padding=none,align", "transformers_reference=true", *TIMED)


@pytest.fixture(scope="module")
def grid(sweep):
    return sweep(*GRID)


def test_healthy_cells_pass_and_the_padded_split_is_unsupported(grid):
    assert [cell.verdict.status for cell in grid.cells] == ["pass", "pass", "pass", "pass", "unsupported"]
    assert "padded page cannot be split" in grid.cells[-1].verdict.reason
    assert grid.exit_code == 0


def test_the_worker_reports_what_it_really_used(grid):
    stock, plain, padded, split = (cell.result.evidence.geometry for cell in grid.cells[:4])
    assert (stock.allocator, plain.allocator) == ("stock", "integrated")
    assert padded.attention.page_stride_bytes > padded.attention.page_bytes == plain.attention.page_stride_bytes
    assert padded.blocks < plain.blocks
    group = split.attention
    assert (group.block_tokens, group.kernel_block_tokens, group.metadata_block_tokens) == (128, 16, 16)
    assert group.view_strides_bytes[0] == plain.attention.page_bytes


def test_the_backends_declaration_reaches_the_resolved_layout(grid):
    default, declared = (cell.result.evidence.geometry for cell in grid.cells[:2])
    assert default.layout not in declared.attention.declared_layouts
    assert declared.layout == declared.attention.declared_layouts[0]


def test_the_engines_counters_confirm_every_condition_but_the_window(grid):
    for cell in grid.cells[:4]:
        assert cell.result.evidence.conditions and not cell.result.evidence.uncovered
    assert [c.prompt_tokens for c in grid.cells[0].result.evidence.waves[0].completions[:3]] == [127, 128, 129]


@pytest.mark.parametrize("window", [None, pytest.param(40, marks=pytest.mark.long)])
def test_both_backends_match_transformers(sweep, grid, window):
    run = sweep("name=window", "window=40", "backend=paged", "transformers_reference=true") if window else grid
    sdpa, paged = run.cells[:2]
    to_transformers, to_sdpa = sdpa.verdict.comparisons[0], paged.verdict.comparisons[0]
    assert to_transformers.reference == "transformers"
    assert to_transformers.divergence.peak_nats + to_sdpa.divergence.peak_nats < 1e-3
    assert min(to_transformers.divergence.tokens, to_sdpa.divergence.tokens) > 300
    assert {c.name: c.covered for c in paged.result.evidence.conditions}["beyond the window"] == bool(window)


def test_every_timed_request_is_stored_and_reported(grid, workspace):
    assert [len(batch.requests) for batch in grid.cells[1].result.evidence.timings] == [1, 2] * 3
    with (workspace / "reports" / "grid" / "cells.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert [row["baseline"] for row in rows] == ["true", "false", "false", "false", "false"]
    assert [bool(row["ttft_p50_ms"]) for row in rows] == [True, True, True, True, False]
    for row in rows[1:4]:
        for ratio in ("throughput_ratio", "ttft_ratio"):
            assert float(row[f"{ratio}_low"]) < float(row[ratio]) < float(row[f"{ratio}_high"])
    assert not list(grid.cells[1].directory.glob("timing-*.log"))  # The baseline's own engine took its turns.


@pytest.mark.long
def test_a_twin_is_started_again_unless_its_build_has_changed(sweep, workspace, tmp_path):
    def references(name, *overrides):
        cell = sweep(f"name={name}", *TIMED, "probes.enabled=false", *overrides).cells[1]
        return {each.reference: {speed.paired for speed in each.speed} for each in cell.verdict.comparisons}

    (tmp_path / "patch.py").write_text("")
    references("old", literal("engine.env.PYTHONPATH", tmp_path))
    against = literal("against", workspace / "runs" / "old")
    assert references("new", against, "timing.starts=2") == {"against": {True}, "baseline": {True}}
    (tmp_path / "patch.py").write_text("changed = True")
    assert True not in references("newer", against)["against"]


@pytest.mark.long
def test_each_phase_is_printed_in_order(quick, launchers):
    lines = [*quick, "name=phases", *TIMED]
    expanded = expand(lines)
    printed = io.StringIO()
    run = run_sweep(expanded, Console(file=printed), launchers)
    cell = f"{run.cells[1].id}: "
    phases = [line.removeprefix(cell) for line in printed.getvalue().splitlines() if line.startswith(cell)]
    timing = "timing the cell and baseline, start 1"
    assert phases == ["starting the engine", "asking 4 questions", "sending probes", timing]


def test_with_both_checks_the_tracers_stand_for_the_probes(sweep, workspace):
    run = sweep("name=both", "backend=paged", "tracer.enabled=true", "engine.max_model_len=512", "accuracy.shots=1")
    assert [(cell.verdict.status, "tracer" in cell.verdict.detectors) for cell in run.cells] == [("pass", True)] * 2
    probes = list((workspace / "runs" / "both").rglob("probes.jsonl"))
    assert len(probes) >= 3 and not any(file.stat().st_size for file in probes)


def test_the_same_command_runs_only_what_is_missing(sweep, grid):
    (grid.cells[2].directory / "result.json").unlink()
    again = sweep(*GRID)
    rerun = [old.result.finished_at != new.result.finished_at for old, new in zip(grid.cells, again.cells, strict=True)]
    assert rerun == [False, False, True, False, False]


@pytest.mark.long
def test_one_cells_failure_does_not_stop_the_others_and_no_engine_is_left(sweep):
    run = sweep("name=failing", "engine.args='','--no-such-flag','--seed 1'")
    assert [cell.verdict.status for cell in run.cells] == ["pass", "pass", "error", "pass"]
    assert "--no-such-flag" in run.cells[2].verdict.reason
    assert run.exit_code == 3
    assert not [child for child in psutil.Process().children(recursive=True) if "VLLM" in child.name()]


def test_a_patch_is_judged_against_its_twin(sweep, grid, cli, workspace):
    main = workspace / "runs" / "grid"
    cell = ("name=patched", "backend=paged", "block_size=16", "padding=align", literal("against", main))
    run = sweep(*cell, "engine.args='','--no-such-flag'", "fault=none,padded-page-stride")
    found = [(c.verdict.status, c.verdict.detectors, c.verdict.reason.split(":")[0]) for c in run.cells[1:4]]
    assert found == [
        ("pass", ("divergence",), "compared with the 'against' reference"),
        ("regression", ("divergence",), "compared with the 'against' reference"),
        ("regression", ("crash",), "compared with the 'against' reference"),
    ]
    assert len(run.cells[2].result.evidence.samples) == 1
    code, output, _ = cli("compare", main, workspace / "runs" / "patched", "--json")
    statuses = [verdict["status"] for verdict in json.loads(output)["cells"].values()]
    lacking = ["inconclusive"] * 2  # Main's other two cells.
    assert (code, statuses) == (1, [cell.verdict.status for cell in run.cells] + lacking)


@pytest.mark.long
def test_an_out_of_tree_allocator_that_ignores_padding_is_caught(sweep):
    run = sweep("name=toy", literal("allocator", FIXTURES / "toy" / "toy.yaml"), "padding=none,double", "limit=16")
    assert [cell.verdict.status for cell in run.cells] == ["pass", "pass", "regression"]


@pytest.mark.parametrize(("fault", "code"), [("none", 0), ("false-prefix-hit", 1)])
def test_check_judges_a_running_server_against_a_stored_run(grid, cli, launchers, workspace, tmp_path, fault, code):
    command = serve_command(replace(grid.cells[1].cell, fault=fault))
    with serve(command, launchers, tmp_path / "server.log", Timeouts()) as server:
        found, output, _ = cli("check", server.endpoint.url, "--against", workspace / "runs" / "grid", "--json")
    assert found == code, output
    assert "/reset_prefix_cache?" not in (tmp_path / "server.log").read_text()
    assert any(line.startswith(("preemption", "all conditions")) for line in json.loads(output)["not_covered"])
