"""Commands, refusals and inspection of cells with several workers or servers. No engine starts."""

import json
from dataclasses import replace

import pytest

from harness.core.cell import Cell
from harness.core.evidence import Geometry
from harness.core.serve_command import ServeCommand, flag_value, settings_of
from harness.engine import deployment
from harness.engine.build import find_build
from harness.engine.command import serve_command
from harness.engine.devices import Gpu
from harness.engine.inspection import mismatches
from harness.engine.launchers import Launchers
from harness.engine.refusals import refusal_before_launch

CELL = Cell("model", "cpu", "gsm8k")
PAIR = replace(CELL, kv_connector="NixlConnector")


def transfer_config(command):
    return json.loads(flag_value(settings_of(command), "--kv-transfer-config"))


def test_each_side_of_a_pair_gets_its_own_settings():
    decode = serve_command(replace(PAIR, tp=2, prefill=replace(PAIR, block_size=8, padding="align")))
    assert flag_value(settings_of(decode), "--tensor-parallel-size") == "2"
    assert flag_value(settings_of(decode.prefill), "--tensor-parallel-size") is None
    assert flag_value(settings_of(decode.prefill), "--block-size") == "8"
    assert ("KVHARNESS_PADDING" in decode.env, decode.prefill.env["KVHARNESS_PADDING"]) == (False, "align")
    assert [transfer_config(side)["kv_role"] for side in (decode.prefill, decode)] == ["kv_producer", "kv_consumer"]


def test_a_connector_of_your_own_gets_a_pair_and_offloading_does_not():
    own = serve_command(replace(CELL, kv_connector="mine.kv.Connector"))
    assert transfer_config(own.prefill)["kv_connector_module_path"] == "mine.kv"
    assert serve_command(replace(CELL, kv_connector="OffloadingConnector")).prefill is None


def test_the_two_servers_share_no_gpu(monkeypatch):
    monkeypatch.setattr(deployment, "visible_gpus", lambda _: [Gpu(token, "", "", "") for token in "4567"])
    on_gpus = replace(PAIR, platform="gpu")
    placed = deployment.on_own_gpus(serve_command(replace(on_gpus, tp=2, prefill=on_gpus)))
    assert [side.env["CUDA_VISIBLE_DEVICES"] for side in (placed, placed.prefill)] == ["4,5", "6"]


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (replace(CELL, tp=2, dcp=2, backend="sdpa"), "a model with MLA"),
        (replace(PAIR, pp=2), "pipeline stages"),
        (replace(PAIR, prefill=replace(PAIR, backend="FLASHINFER")), "on the prefill server, backend FLASHINFER"),
    ],
)
def test_what_cannot_be_deployed_is_refused_before_a_launch(cell, reason):
    assert reason in refusal_before_launch(cell, find_build(None))


def test_a_worker_that_differs_is_named():
    decode = Geometry(role="decode", padding="none", kv_connector="NixlConnector")
    prefill = replace(decode, role="prefill", padding="align")
    cell = replace(PAIR, prefill=replace(PAIR, padding="align"))
    assert mismatches(cell, replace(decode, peers=(prefill,))) == []
    assert mismatches(cell, replace(decode, peers=(prefill, replace(prefill, rank=1, padding="none")))) == [
        "asked for padding=align, but the engine used none (prefill rank 1)"
    ]


def test_an_engine_inherits_only_the_secrets_that_fetch_its_model(monkeypatch):
    secrets = {"OPENAI_API_KEY", "VLLM_API_KEY", "GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "HF_TOKEN"}
    for name in secrets:
        monkeypatch.setenv(name, "a1b2c3d4e5f6g7h8i9j0")
    with Launchers() as launchers:
        assert secrets & set(launchers.environment(ServeCommand("org/model"))) == {"HF_TOKEN"}
        assert secrets & set(launchers.environment(ServeCommand("s3://b/m"))) == {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY"}
        monkeypatch.setenv("KVHARNESS_ENGINE_SECRETS", "GITHUB_TOKEN, OTHER")
        assert secrets & set(launchers.environment(ServeCommand("org/model"))) == {"HF_TOKEN", "GITHUB_TOKEN"}
