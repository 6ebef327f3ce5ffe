"""`plan` where vLLM is not installed."""

import json
from pathlib import Path

import pytest

import kvharness
from harness.engine import model_layers
from harness.engine.model_layers import LayersQuery, cache_of
from harness.models.config import read_model
from harness.models.shapes import Serving
from harness.util.errors import UsageError

CONFIGS = Path(__file__).parents[1] / "fixtures" / "configs"
ODD_SCHEME = {"model_type": "phi", "quantization_config": {"quant_method": "quark", "kv_cache_quant_config": {"a": 1}}}


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    def no_vllm(python):
        raise UsageError("this Python has no vLLM")

    def write(values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return str(tmp_path)

    monkeypatch.setattr(model_layers, "find_build", no_vllm)
    return write


@pytest.mark.parametrize(
    "values",
    [
        *({"model_type": name} for name in ("gemma2", "gemma3", "phi", "phi3", "gpt2", "gpt_bigcode", "paligemma")),
        {"model_type": "falcon", "new_decoder_architecture": True, "num_attention_heads": 32, "num_kv_heads": 8},
        {"model_type": "qwen2_vl", "num_hidden_layers": 3, "sliding_window": 99, "use_sliding_window": False},
        {"model_type": "llama", "architectures": ["LLaMAForCausalLM"], "context_window_size": 2048},
        {"model_type": "mistral", "num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "qwen3_next", "architectures": ["Qwen3NextModel"]},
        {"model_type": "falcon_h1", "architectures": ["FalconH1Model"]},
        {"model_type": "mamba2", "architectures": ["Mamba2Model"]},
        {"model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridModel"]},
        ODD_SCHEME,
    ],
    ids=lambda values: values["model_type"],
)
def test_a_config_that_vllm_cannot_build_is_sized_with_a_note(config_of, values):
    model = config_of(values)
    serving = Serving("bfloat16", "fp8", "float32")
    cache = cache_of(LayersQuery(read_model(model), serving))
    assert "did not confirm" in cache.notes[0]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model_type": "phi", "num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ({"model_type": "phi", "kv_lora_rank": 64}, "kv_lora_rank"),
        ({"model_type": "phi", "mamba_d_state": 16}, "mamba_d_state"),
        ({"model_type": "phi", "sliding_window": 64, "sliding_window_pattern": 2}, "sliding_window_pattern"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "step3p7", "num_hidden_layers": 3}, "does not read its num_hidden_layers"),
        ({"model_type": "bert"}, "no decoder"),
        ({"model_type": "whisper"}, "encoder"),
        (ODD_SCHEME, "unusual scheme"),
    ],
)
def test_what_may_change_the_cache_is_refused(config_of, values, cause):
    with pytest.raises(UsageError, match=f"only vLLM can size it.*{cause}"):
        kvharness.plan(config_of(values))


@pytest.mark.parametrize("name", ["mimo-v2-flash", "gemma-4-26b-a4b", "llama-4-scout", "lfm2-1.2b", "internlm2.5-7b"])
def test_current_models_with_other_caches_are_refused(config_of, name):
    with pytest.raises(UsageError, match="only vLLM can size it"):
        kvharness.plan(CONFIGS / name)


@pytest.mark.parametrize(
    ("name", "block_tokens", "page_bytes"),
    [
        ("llama-3.1-8b-fp8-kv", 16, 32_768),
        ("llama-3.1-70b-modelopt", 16, 32_768),
        ("nemotron-3-nano-30b", 2096, 2_146_304),
        ("deepseek-v2-lite", 16, 18_432),
    ],
)
def test_common_models_get_the_pages_that_vllm_gives_them(config_of, name, block_tokens, page_bytes):
    stock = kvharness.plan(CONFIGS / name).details["policies"]["stock"]
    assert (stock["block_size"], stock["page_bytes"]) == (block_tokens, page_bytes)
