import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness.engine import model_layers
from harness.engine.model_layers import layers_of
from harness.models.common import common_layers
from harness.models.config import read_model
from harness.models.layers import AttentionLayer, Mamba2Layer, MlaLayer, UnknownCache
from harness.util.errors import UsageError

CONFIGS = Path(__file__).parents[1] / "fixtures" / "configs"


def test_a_hybrid_lists_only_the_layers_that_cache():
    model = layers_of(str(CONFIGS / "nemotron-3-nano-30b"))
    assert Counter(model.layers) == {AttentionLayer(32, 2, 128, 128): 6, Mamba2Layer(64, 64, 128, 8, 4): 23}
    assert model.state_dtype == "float32"


def test_mla_is_told_from_plain_attention():
    assert layers_of(str(CONFIGS / "deepseek-v2-lite")).layers == (MlaLayer(16, 512, 64, 128, 128),) * 27


@pytest.mark.parametrize(("name", "dtype"), [("llama-3.1-8b-fp8-kv", "fp8"), ("llama-3.1-70b-modelopt", "fp8_e4m3")])
def test_a_checkpoint_can_quantise_its_cache(name, dtype):
    assert layers_of(str(CONFIGS / name)).kv_cache_dtype == dtype


@pytest.mark.parametrize(
    "change",
    [{"v_head_dim": 64}, {"is_causal": False}, {"architectures": ["LlamaModel"]}, {"num_kv_shared_layers": 2}],
)
def test_a_key_that_could_change_the_cache_is_left_to_vllm(tmp_path, change):
    values = json.loads((CONFIGS / "llama-3.1-8b-fp8-kv" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | change))
    with pytest.raises(UnknownCache, match=next(iter(change))):
        common_layers(read_model(str(tmp_path)))


def test_a_common_model_needs_no_heavy_import():
    program = (
        "import sys; from harness.engine.model_layers import layers_of; layers_of(sys.argv[1]);"
        "sys.exit(len({'torch', 'transformers', 'vllm'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program, CONFIGS / "nemotron-3-nano-30b"], check=True)


def test_without_vllm_any_other_model_is_refused(monkeypatch):
    def no_vllm(python):
        raise UsageError("this Python has no vLLM")

    monkeypatch.setattr(model_layers, "find_build", no_vllm)
    with pytest.raises(UnknownCache, match="only vLLM can size it, since its model_type is gemma4"):
        layers_of(str(CONFIGS / "gemma-4-26b-a4b"))


def test_vllm_gets_a_key_with_capitals_as_it_is_written():
    assert read_model(str(CONFIGS / "lfm2-1.2b")).for_vllm()["conv_L_cache"] == 3
