"""What a GPU's engines are told, as far as it follows from the model."""

import json

import pytest

from harness.config.grid import expand, literal
from harness.core.serve_command import flag_value, settings_of
from harness.engine.command import serve_command
from tests.conftest import FIXTURES, ONE_CELL

SLIDING = "sliding_attention"
FULL = "full_attention"


def group_of(model, *overrides):
    (group,) = expand(["platform=gpu", literal("model", model), *ONE_CELL, *overrides]).groups
    return group


@pytest.mark.parametrize(
    ("stated", "layer_types"),
    [
        ({"model_type": "qwen3"}, [SLIDING] * 2),
        ({"model_type": "smollm3", "layer_types": [FULL] * 2}, [SLIDING] * 2),
        ({"model_type": "olmo3", "layer_types": [SLIDING, FULL]}, None),
        ({"model_type": "llama"}, None),
    ],
)
def test_a_window_reaches_a_model_that_goes_by_its_layer_types(tmp_path, stated, layer_types):
    (tmp_path / "config.json").write_text(json.dumps(stated | {"num_hidden_layers": 2}))
    command = serve_command(group_of(tmp_path, "window=120").entries[0].cell)
    overrides = json.loads(flag_value(settings_of(command), "--hf-overrides"))
    assert (overrides["sliding_window"], overrides.get("layer_types")) == (120, layer_types)


def test_the_noise_floor_of_an_mla_model_is_an_mla_backend():
    mla = FIXTURES / "configs" / "deepseek-v2-lite"
    assert group_of(mla).floor.backend == "TRITON_MLA"
    assert group_of(mla, "baseline.backend=TRITON_MLA").floor.backend == "FLASH_ATTN_MLA"
    assert group_of(FIXTURES / "configs" / "bamba-9b").floor.backend == "TRITON_ATTN"


def test_faults_keep_their_graphs_and_no_sampler_is_compiled():
    group = group_of(FIXTURES / "configs" / "bamba-9b", "fault=offset-wrap,dirty-tail")
    replayable, per_step = (serve_command(member.cell) for member in group.entries)
    assert set(per_step.args) - set(replayable.args) == {"--compilation-config.cudagraph_mode=PIECEWISE"}
    assert "--enforce-eager" not in per_step.args + replayable.args
    assert replayable.env["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
