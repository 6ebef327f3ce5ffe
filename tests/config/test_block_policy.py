from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.checks.evaluation import run_evaluation
from harness.config.grid import expand
from harness.core.evidence import GroupGeometry
from harness.engine import logs, refusals
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.engine.deployment import serve
from harness.engine.server import StartFailure, Timeouts
from harness.report.axes import cell_names
from harness.report.markdown import summary_md
from harness.report.policies import policy_tables
from harness.util.errors import UsageError
from tests.report_data import baseline, groups_of, judged, run_of

ONE_CELL = ("platform=cpu", "backend=auto", "block_size=auto", "padding=none")


def cells(*overrides):
    return [member.cell for family in expand(overrides).groups for member in family.entries]


def test_the_policy_and_a_manual_size_reach_the_server():
    commands = [serve_command(cell) for cell in cells(*ONE_CELL, "block_policy=stock,Least-Waste,manual-96")]
    assert [command.env.get("KVHARNESS_BLOCK_POLICY") for command in commands] == [None, "least-waste", "manual"]
    assert ["--block-size 96" in command.shell() for command in commands] == [False, False, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["block_policy=manual"], "needs a block_size"),
        (["block_policy=manual-96", "block_size=16"], "contradicts"),
        (["block_policy=manual-0"], "whole number"),
        (["block_policy=agregate"], "Did you mean aggregate"),
        (["engine.env.KVHARNESS_LENGTHS=long"], "neither a length"),
    ],
)
def test_a_bad_policy_is_a_usage_error(overrides, message):
    with pytest.raises(UsageError, match=message):
        cells(*ONE_CELL, *overrides)


@pytest.mark.parametrize("preset", ["hybrid-granite", "hybrid-falcon"])
def test_a_gpu_preset_holds_both_policies_and_manual_sizes_to_one_budget(preset):
    found = cells(f"experiment={preset}")
    assert [cell.block_policy for cell in found] == ["aggregate", "least-waste", *["manual"] * 4]
    assert all("harness.plugin.worker.KvWorker" in serve_command(cell).args for cell in found)
    assert len({arg for cell in found for arg in cell.args if arg.startswith("--kv-cache-memory-bytes")}) == 1


def test_kvcached_is_unsupported_before_any_server_starts(tmp_path, monkeypatch):
    (cell,) = cells(*ONE_CELL, "allocator=kvcached")
    result = run_evaluation(cell, None, None, None, tmp_path / "log", Timeouts())
    assert (result.state, result.reason) == ("unsupported", "kvcached needs CUDA")
    monkeypatch.setattr(refusals, "gpus", lambda: ("H100",))
    without_it = replace(find_build(None), packages={"vllm": "0.30.0"})
    assert "needs the package kvcached" in refusals.refusal_before_launch(replace(cell, platform="gpu"), without_it)


def test_each_kvcached_server_gets_a_name_of_its_own_and_not_our_allocator(tmp_path):
    (cell,) = cells(*ONE_CELL, "allocator=kvcached")
    launched = []

    def launcher_for(command):
        launched.append(command.env)
        return SimpleNamespace(start=lambda *_: None), {}

    for _ in range(2):
        launchers = SimpleNamespace(
            scratch=tmp_path, launcher_for=launcher_for, environment=lambda _: {"HF_HUB_OFFLINE": "1"}
        )
        with pytest.raises(StartFailure), serve(serve_command(cell), launchers, tmp_path / "log", Timeouts()):
            pass
    assert launched[0]["KVCACHED_IPC_NAME"] != launched[1]["KVCACHED_IPC_NAME"]
    assert launched[0]["ENABLE_KVCACHED"] == "true"
    assert "KVHARNESS_ALLOCATOR" not in launched[0]


def test_a_configuration_that_kvcached_refuses_is_no_error():
    assert logs.refusal("kvcached.utils.KVCachedConfigError: too wide") == "kvcached refuses it: too wide"


def holding(cell, block_tokens, states_per_block):
    """Two attention layers of 10 bytes a token and two states of 600 bytes, on sequences of 33 tokens."""
    pages = GroupGeometry("FullAttentionSpec", 2, None, block_tokens, page_bytes=10 * block_tokens)
    state = GroupGeometry("MambaSpec", states_per_block, None, block_tokens, page_bytes=600)
    groups = (pages, *[state] * (2 // states_per_block))
    groups = tuple(replace(group, padded_page_bytes=group.page_bytes) for group in groups)
    evidence = cell.result.evidence
    geometry = replace(evidence.geometry, groups=groups, blocks=12_800 // (20 * block_tokens))
    mixed = replace(cell.cell, env={"KVHARNESS_LENGTHS": "33"})
    return replace(cell, cell=mixed, result=replace(cell.result, evidence=replace(evidence, geometry=geometry)))


def test_the_report_compares_policies_and_picks_the_best_passing_size():
    base = baseline()
    run = run_of(
        holding(base, 64, 2),
        holding(judged(base, block_policy="manual", block_size=32), 32, 1),
        holding(judged(base, block_policy="manual", block_size=48), 48, 1),
        holding(judged(base, "regression", block_policy="manual", block_size=40), 40, 1),
    )
    (table,) = policy_tables(groups_of(run), cell_names(run))
    assert [row[:6] for row in table.rows if row[0]] == [
        ["stock vLLM", "baseline", "64", "700 B", "1.00", "4"],
        ["hand-tuned", "pass", "32", "700 B", "1.00", "4"],
        ["manual", "pass", "48", "1020 B", "1.46", "4"],
        ["manual", "regression", "40", "540 B", "0.77", "5"],
    ]
    assert [(row[6], row[-1]) for row in table.rows[:3]] == [("1", "10"), ("4", "40"), ("8", "80")]
    assert "| hand-tuned | pass | 32 |" in summary_md(run)
    assert "Block policies" not in summary_md(run_of(base, judged(base, block_policy="aggregate")))
