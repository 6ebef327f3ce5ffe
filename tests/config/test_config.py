import pytest

from harness.config.grid import expand, literal
from harness.core.evidence import Geometry, GroupGeometry
from harness.engine.build import Build, find_build
from harness.engine.command import serve_command
from harness.engine.inspection import mismatches
from harness.engine.refusals import refusal_before_launch
from harness.sweep.identity import folder_name
from harness.util.errors import UsageError
from tests.conftest import ONE_CELL


def grid(*overrides, config_dir=None):
    return expand(["platform=cpu", *overrides], config_dir).groups


def one(*overrides):
    return grid(*ONE_CELL, *overrides)[0].entries[0].cell


def test_the_default_grid_and_its_stock_baseline():
    (family,) = grid()
    axes = {(m.cell.backend, m.cell.block_size, m.cell.padding) for m in family.entries}
    assert axes == {(b, s, p) for b in ("sdpa", "paged") for s in (16, 128) for p in ("none", "align")}
    assert (family.baseline.cell.allocator, family.baseline.cell.block_size) == ("stock", None)


def test_each_dtype_gets_its_own_baseline_and_floor():
    found = grid(*ONE_CELL, "dtype=float32,bfloat16", "block_size=range(16,49,16)", "baseline.block_size=32")
    assert [(f.baseline.cell.dtype, f.baseline.cell.block_size, len(f.entries)) for f in found] == [
        ("float32", 32, 3),
        ("bfloat16", 32, 3),
    ]
    assert [(f.floor.backend, f.floor.dtype) for f in found] == [("paged", "float32"), ("auto", "float32")]


def test_a_cells_overrides_give_that_cell_again():
    for member in grid("engine.env.MODE=a,b", "engine.args='--max-num-seqs 4'", "backend=paged")[0].entries:
        assert [again.cell for again in expand(member.overrides).groups[0].entries] == [member.cell]


def test_letter_case_does_not_matter():
    assert one("backend=PAGED", "padding=Align", "layout=lbhnc") == one(
        "backend=paged", "padding=align", "layout=LBHNC"
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("bakend=sdpa", "Did you mean backend?"),
        ("backend=sdap", "sdpa, paged, FLASH_ATTN"),
        ("padding=aling", "none, align, double"),
        ("block_size=0", "whole number"),
        ("block_size=big", "whole number"),
        ("limit=-1", "whole number"),
        ("tp=two", "tp"),
        ("margin=0", "above 0"),
        ("fault=nope", "kernel-block-size"),
        ("experiment=nope", "smoke"),
        ("kv_cache_dtype=fp9", "fp8"),
        ("name=../up", "letters"),
        ("limit=1,2", "can be swept"),
        ("block_size=range(1,1000000000)", "limit of 2000"),
        ("baseline.fault=dirty-tail", "never serves as a baseline"),
        ("baseline.blocksize=16", "block_size"),
        ("engine.env.VLLM_ATTENTION_BACKEND=FLASHINFER", "would ignore it"),
        ("engine.env.HF_TOKEN=abc", "Export it"),
        ("engine.env.KVHARNESS_FAULT=dirty-tail", "fault=NAME"),
        ("engine.args=--a b=c", "inner quotes"),
        ("engine.python=/no/such/python", "not a working Python"),
        ("model=/no/such/folder", "config.json"),
        ("allocator=missing.yaml", "missing.yaml"),
    ],
)
def test_bad_input_is_refused_before_any_server_starts(cli, override, message):
    code, _, error = cli("sweep", "--dry-run", override)
    assert (code, message in error, "Traceback" in error) == (2, True, False), error


def test_dry_run_lists_the_cells_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, output, _ = cli("sweep", "platform=cpu", "--dry-run", "backend=paged", "-m")
    assert (code, output.count("KVHARNESS_ALLOCATOR=integrated"), list(tmp_path.iterdir())) == (0, 4, [])


def test_a_users_folder_adds_experiments_and_allocators(tmp_path):
    for name, text in {
        "experiment/mine.yaml": "# @package _global_\nallocator: pooled\n",
        "allocators/pooled.yaml": "\ufeffenv:\r\n  POOLED: true\r\n\r\nargs: [--seed, 1]\r\nproof: {log: [pooled]}\r\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (family,) = grid("experiment=mine", config_dir=tmp_path)
    command = serve_command(family.entries[0].cell)
    assert (command.env["POOLED"], command.args[-2:]) == ("true", ("--seed", "1"))
    assert "POOLED" not in serve_command(family.baseline.cell).env


def test_an_allocator_without_proof_is_refused(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("env: {A: 1}")
    code, _, error = cli("sweep", "--dry-run", literal("allocator", tmp_path / "mine.yaml"))
    assert (code, "proof" in error) == (2, True)


def test_what_cannot_run_is_known_before_launch():
    build = find_build(None)
    assert "needs a GPU" in refusal_before_launch(one("backend=FLASHINFER"), build)
    assert "not 0.9.0" in refusal_before_launch(one(), Build(build.folder, {"vllm": "0.9.0"}))
    assert refusal_before_launch(one(), build) is None


def test_an_overridden_setting_is_named():
    used = Geometry(allocator="stock", padding="none", groups=(GroupGeometry("FullAttentionSpec", 2, "sdpa", 32),))
    assert mismatches(one("block_size=16", "backend=sdpa"), used) == [
        "asked for allocator=integrated, but the engine used stock",
        "asked for block_size=16, but the engine used 32",
    ]


def test_a_changed_setting_or_build_never_reuses_a_stored_cell(tmp_path):

    cell = one(literal("engine.env.PYTHONPATH", tmp_path))
    names = [folder_name("x", cell), folder_name("x", cell), folder_name("x", cell, "other questions")]
    (tmp_path / "patch.py").write_text("")
    assert len({*names, folder_name("x", cell)}) == 3


def test_parts_give_each_model_its_own_axes_and_the_command_line_wins():
    parts = "parts=[{model: a/dense, block_size: '16,32'},{model: a/hybrid, block_size: auto}]"
    dense, hybrid = grid(parts, "backend=paged", "padding=none")
    assert [(m.cell.model, m.cell.block_size) for m in dense.entries + hybrid.entries] == [
        ("a/dense", 16),
        ("a/dense", 32),
        ("a/hybrid", None),
    ]
    for member in dense.entries + hybrid.entries:
        assert [again.cell for again in expand(member.overrides).groups[0].entries] == [member.cell]
    assert {m.cell.block_size for family in grid(parts, "block_size=64") for m in family.entries} == {64}


def test_the_canary_is_one_more_cell_with_its_faults_trigger():
    (family,) = grid(*ONE_CELL, "canary=Padded-Page-Stride")
    healthy, canary = family.entries
    assert (healthy.canary, canary.canary) == (False, True)
    assert (canary.cell.fault, canary.cell.padding) == ("padded-page-stride", "align")
    assert [again.cell for again in expand(family.baseline.overrides).groups[0].entries] == [healthy.cell]


@pytest.mark.parametrize(
    ("override", "nearest"),
    [
        ("blocksize=16", "block_size"),
        ("shots=2", "accuracy.shots"),
        ("baseline.max_model_len=64", "engine.max_model_len"),
        ("zzz=1", "sweep --help"),
    ],
)
def test_an_unknown_key_gets_its_nearest_matches_and_no_list(override, nearest):
    with pytest.raises(UsageError, match=nearest) as refusal:
        expand([override])
    assert len(str(refusal.value)) < 140
