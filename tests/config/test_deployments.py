"""The cells of `verify`, several workers, and a prefill server."""

import json

import pytest

from harness.analysis.twins import same_axes
from harness.config.grid import expand, literal
from harness.config.named_inputs import check_named_inputs
from harness.sweep.identity import label
from harness.util.errors import UsageError
from tests.conftest import ONE_CELL

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 768,
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}


def verified(*lines):
    return [entry.cell for entry in expand(["platform=cpu", *lines], verify=True).entries]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return literal("model", tmp_path)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_verify_takes_the_models_dtype_and_has_a_cell_like_a_gpu_server(platform, model):
    grid = expand([f"platform={platform}", model], verify=True)
    cells = [entry.cell for entry in grid.entries]
    assert {cell.dtype for cell in cells} == {"auto"}
    assert ("TRITON_ATTN", "v2", "on", "on") in {
        (c.backend, c.runner, c.cuda_graphs, c.async_scheduling) for c in cells
    }
    assert 48 in {cell.block_size for cell in cells}
    assert not grid.groups and not any(entry.checks.evaluation for entry in grid.entries)
    assert [again.cell for again in expand(grid.entries[-1].overrides).entries] == cells[-1:]


def test_a_typed_axis_gives_verify_the_platforms_other_axes():
    cells = verified("backend=paged", "dtype=float32")
    assert {(cell.block_size, cell.padding, cell.dtype, cell.runner) for cell in cells} == {
        (size, padding, "float32", "auto") for size in (16, 128) for padding in ("none", "align")
    }
    assert len(verified(*ONE_CELL)) == 1


def test_workers_and_the_prefill_side_tell_cells_apart(model):
    cells = verified(*ONE_CELL, model, "tp=4", "pp=1,2", "dcp=1,2")
    cells += verified(*ONE_CELL, model, "tp=4", "kv_connector=nixlconnector", "prefill.tp=1,2,4")
    assert [cell.prefill and cell.prefill.tp for cell in cells[4:]] == [1, 2, None]
    assert len(set(map(label, cells))) == 7
    assert sum(same_axes(one, other) for one in cells for other in cells) == 7


def test_a_dry_run_shows_both_servers(cli):
    _, output, _ = cli("verify", "--dry-run", *ONE_CELL, "kv_connector=NixlConnector", "prefill.block_size=32")
    prefill, decode = [line for line in output.splitlines() if "vllm serve" in line]
    assert "--block-size 32" in prefill and "--block-size" not in decode


def test_the_baseline_has_the_workers_but_neither_dcp_nor_a_prefill_server(model):
    lines = [model, "tp=4", "pp=2", "dcp=2", "kv_connector=my.Connector", "prefill.padding=double"]
    (group,) = expand(["platform=cpu", *ONE_CELL, *lines]).groups
    baseline = group.baseline.cell
    assert (baseline.tp, baseline.pp, baseline.dcp, baseline.prefill_side) == (4, 2, 1, None)
    assert group.entries[0].cell.prefill.padding == "double"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("tp=8", "tp=8 does not divide the model's 12"),
        ("tp=3", "2 KV heads"),
        ("pp=3", "more than the model's 2 layers"),
        ("dcp=2", "does not divide tp=1"),
        ("tp=2 dcp=2", "tp=4 or more"),
        ("kv_connector=NixlConnector prefill.tp=8", "tp=8 does not divide"),
        ("kv_connector=NixlConnector prefill.kv_connector=off", "joins two servers"),
    ],
)
def test_a_split_that_the_model_does_not_allow_is_refused(model, lines, message):
    with pytest.raises(UsageError, match=message):
        check_named_inputs(expand([*ONE_CELL, model, *lines.split()], verify=True))
