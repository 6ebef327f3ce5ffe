"""`plan` on the config.json of current models. The expected figures were worked out from vLLM 0.30's cache specs."""

import json
import subprocess
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest

import kvharness
from harness.cli.main import main
from harness.engine import model_layers
from harness.engine.model_layers import LayersQuery, ask_vllm, check_workers, layers_of
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotSplit, Workers
from harness.kinds.delta_net import DeltaNetLayer
from harness.kinds.mamba2 import Mamba2Layer
from harness.kinds.mla import MlaLayer
from harness.models.answer import cache_in
from harness.models.config import read_model
from harness.models.shapes import Serving
from harness.models.without_vllm import cache_without_vllm
from harness.util.errors import UsageError

CONFIGS = Path(__file__).parents[1] / "fixtures" / "configs"
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
FP8 = Serving("auto", "fp8", "auto")


WITHOUT_VLLM = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gpt_oss": "GptOss",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
    "granitemoehybrid": "GraniteMoeHybrid",
    "falcon_h1": "FalconH1",
    "mamba2": "Mamba2",
    "nemotron_h": "NemotronH",
    "qwen3_next": "Qwen3Next",
}


def question(name, *options):
    return LayersQuery(read_model(str(CONFIGS / name)), *options)


@pytest.fixture(scope="module", autouse=True)
def asked_in_one_process():
    questions = [question(folder.name) for folder in CONFIGS.iterdir()]
    questions.append(question("qwen3.5-27b", FP8))
    questions.append(question("llama-3.1-8b-fp8-kv", Serving(kv_cache_dtype="bfloat16")))
    ask_vllm([*questions, question("deepseek-v2-lite", Serving(tp=2))])


def assert_planned(name, options, kinds, block_tokens, page_bytes):
    """A kind is its number of layers, its bytes, and the tokens that it keeps."""
    details = kvharness.plan(CONFIGS / name, **options).details
    planned = set()
    for kind in details["kinds"]:
        kept_tokens = kind.get("window_tokens") or kind.get("chunk_tokens")
        planned.add((kind["layers"], kind.get("token_bytes") or kind["state_bytes"], kept_tokens))
    assert planned == kinds
    stock = details["policies"]["stock"]
    assert (stock["block_size"], stock["page_bytes"]) == (block_tokens, page_bytes)


@pytest.mark.parametrize(
    "row",
    [
        ("llama-3.1-8b-fp8-kv", {}, {(32, 2048, None)}, 16, 32_768),
        ("llama-3.1-8b-fp8-kv", {"kv_cache_dtype": "bfloat16"}, {(32, 4096, None)}, 16, 65_536),
        ("llama-3.1-70b-modelopt", {}, {(80, 2048, None)}, 16, 32_768),
        ("nemotron-3-nano-30b", {}, {(6, 1024, None), (23, 2_134_016, None)}, 2096, 2_146_304),
        ("deepseek-v2-lite", {}, {(27, 1152, None)}, 16, 18_432),
        ("deepseek-v2-lite", {"tp": 2}, {(27, 1152, None)}, 16, 18_432),
        ("qwen3.5-27b", {}, {(16, 4096, None), (48, 3_207_168, None)}, 784, 3_211_264),
        ("gemma-4-26b-a4b", {}, {(25, 8192, 1024), (5, 4096, None)}, 16, 131_072),
        ("mimo-v2-flash", {}, {(9, 2560, None), (39, 5120, 128)}, 16, 81_920),
        ("qwen3.5-27b", {"kv_cache_dtype": "fp8"}, {(16, 2048, None), (48, 3_207_168, None)}, 1568, 3_211_264),
        ("llama-4-scout", {}, {(12, 4096, None), (36, 4096, 8192)}, 16, 65_536),
        ("lfm2-1.2b", {}, {(6, 2048, None), (10, 8192, None)}, 16, 32_768),
        ("kimi-linear-48b", {}, {(7, 1152, None), (20, 2_170_880, None)}, 1920, 2_211_840),
        ("internlm2.5-7b", {}, {(32, 4096, None)}, 16, 65_536),
    ],
    ids=lambda row: row[0],
)
def test_a_model_that_vllm_sizes(row):
    assert_planned(*row)


def test_a_kept_answer_serves_the_tracer_and_the_command(monkeypatch, capsys):
    monkeypatch.delattr(model_layers, "_run")
    model = layers_of(str(CONFIGS / "qwen3.5-27b"))
    assert model.layers == ((DeltaNetLayer(16, 48, 128, 128, 4),) * 3 + (AttentionLayer(24, 4, 256, 256),)) * 16
    assert model.state_dtype == "float32"
    assert main(["plan", str(CONFIGS / "gemma-4-26b-a4b")]) == 0
    assert "25 attention layers of 8,192 bytes a token, with a window of 1,024 tokens" in capsys.readouterr().out


def test_a_model_that_vllm_has_dropped_is_refused():
    with pytest.raises(UsageError, match=r"0\.23\.0 as its last version with Bamba"):
        kvharness.plan(CONFIGS / "bamba-9b")


def test_layers_are_recognised_by_what_vllm_builds():
    hybrid = layers_of(str(CONFIGS / "nemotron-3-nano-30b"))
    assert Counter(hybrid.layers) == {AttentionLayer(32, 2, 128, 128): 6, Mamba2Layer(64, 64, 128, 8, 4): 23}
    assert hybrid.state_dtype == "float32"
    assert layers_of(str(CONFIGS / "deepseek-v2-lite")).layers == (MlaLayer(16, 512, 64, 128, 128),) * 27
    assert layers_of(str(CONFIGS / "gemma-4-26b-a4b")).traits() == ["proportional RoPE"]
    assert layers_of(str(CONFIGS / "llama-3.1-70b-modelopt")).kv_cache_dtype == "fp8_e4m3"


@pytest.mark.parametrize(
    ("name", "workers", "refusal"),
    [
        ("llama-3.1-8b-fp8-kv", Workers(tp=3), "tp=3 does not divide the model's 32 query heads"),
        ("llama-3.1-8b-fp8-kv", Workers(tp=8, dcp=2), "dcp=2 needs tp=16"),
        ("llama-3.1-8b-fp8-kv", Workers(pp=33), "more than the model's 32 layers"),
        ("llama-3.1-8b-fp8-kv", Workers(tp=16, pp=3, dcp=2), None),
        ("deepseek-v2-lite", Workers(tp=2, dcp=4), "dcp=4 does not divide tp=2"),
        ("deepseek-v2-lite", Workers(tp=2, dcp=2), None),
        ("nemotron-3-nano-30b", Workers(tp=16), "8 groups of state heads"),
    ],
)
def test_workers_that_vllm_would_refuse_are_refused(name, workers, refusal):
    with pytest.raises(CannotSplit, match=refusal) if refusal else nullcontext():
        check_workers(str(CONFIGS / name), workers)


def test_a_mistyped_architecture_is_refused_without_asking(tmp_path, monkeypatch):
    monkeypatch.delattr(model_layers, "_run")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "architectures": ["LamaForCausalLM"]}')
    with pytest.raises(UsageError, match="does not know the architecture"):
        kvharness.plan(tmp_path)


def test_asking_starts_no_background_builds_and_runs_none_of_the_models_code(tmp_path, monkeypatch):
    values = json.loads((CONFIGS / "internlm2.5-7b" / "config.json").read_text())
    values |= {"architectures": ["OwnModel"], "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", run := Mock(wraps=subprocess.run))
    with pytest.raises(UsageError, match="cannot size"):
        kvharness.plan(tmp_path)
    assert run.call_args.kwargs["env"]["HUMMING_DISABLE_PARALLEL_BUILD"] == "1"
    assert not (tmp_path / "ran").exists()


@pytest.mark.long
def test_a_manual_block_of_a_chunked_model():
    manual = kvharness.plan(CONFIGS / "llama-4-scout", block_size=64).details["policies"]["manual"]
    assert (manual["block_size"], manual["page_bytes"]) == (64, 64 * 4096)


@pytest.mark.long
def test_sizes_without_vllm_are_what_vllm_answers(tmp_path):
    paths = [*SHAPES.iterdir(), *(CONFIGS / name for name in ("llama-3.1-8b-fp8-kv", "llama-3.1-70b-modelopt"))]
    paths.append(CONFIGS / "nemotron-3-nano-30b")
    for model_type, name in WITHOUT_VLLM.items():
        paths.append(tmp_path / f"{model_type}.json")
        # The rest is transformers' default, which for some experts' width does not divide among devices.
        values = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "moe_intermediate_size": 1024}
        paths[-1].write_text(json.dumps(values))
    servings = [Serving("auto", "auto", "auto"), Serving("float16", "fp8", "float32", tp=4)]
    questions = [LayersQuery(read_model(str(path)), serving) for path in paths for serving in servings]

    for asked, answer in zip(questions, ask_vllm(questions), strict=True):
        assert "refusal" not in answer, asked.file.path
        ours = cache_without_vllm(asked.file, asked.serving, asked.kernel_block_tokens).stock
        vllms = cache_in(answer, asked.serving.tp).stock
        assert ours.shape == vllms.shape, asked.file.path
        assert (ours.block_tokens, ours.block_bytes) == (vllms.block_tokens, vllms.block_bytes), asked.file.path
        assert sorted(ours.groups) == sorted(vllms.groups), asked.file.path
