"""`plan` on the config.json of current models. The expected figures were worked out from vLLM 0.30's cache specs."""

import json
from pathlib import Path

import pytest

import kvharness
from harness.cli.main import main
from harness.engine import model_layers
from harness.engine.model_layers import Question, ask_vllm, layers_of
from harness.models.answer import cache_in, layers_in
from harness.models.common import COMMON, common_layers
from harness.models.config import read_model
from harness.models.layers import AttentionLayer, DeltaNetLayer, OtherLayer
from harness.models.shapes import Serving, common_cache
from harness.util.errors import UsageError

CONFIGS = Path(__file__).parents[1] / "fixtures" / "configs"
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
FP8 = Serving("auto", "fp8", "auto")


@pytest.fixture(scope="module", autouse=True)
def no_kept_answers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def question(name, *options):
    return Question(read_model(str(CONFIGS / name)), *options)


@pytest.fixture(scope="module")
def asked_about_two():
    ask_vllm([question("qwen3.5-27b"), question("gemma-4-26b-a4b")])


@pytest.fixture(scope="module")
def asked_about_all():
    ask_vllm([*(question(folder.name) for folder in CONFIGS.iterdir()), question("qwen3.5-27b", FP8)])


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
    ],
    ids=lambda row: row[0],
)
def test_a_common_model(row):
    assert_planned(*row)


@pytest.mark.parametrize(
    "row",
    [
        ("qwen3.5-27b", {}, {(16, 4096, None), (48, 3_207_168, None)}, 784, 3_211_264),
        ("gemma-4-26b-a4b", {}, {(25, 8192, 1024), (5, 4096, None)}, 16, 131_072),
    ],
    ids=lambda row: row[0],
)
def test_a_model_that_vllm_sizes(asked_about_two, row):
    assert_planned(*row)


def test_a_kept_answer_serves_the_tracer_and_the_command(asked_about_two, monkeypatch, capsys):
    monkeypatch.delattr(model_layers, "_run")
    model = layers_of(str(CONFIGS / "qwen3.5-27b"))
    assert model.layers == ((DeltaNetLayer(16, 48, 128, 128, 4),) * 3 + (AttentionLayer(24, 4, 256, 256),)) * 16
    assert model.state_dtype == "float32"
    assert main(["plan", str(CONFIGS / "gemma-4-26b-a4b")]) == 0
    assert "25 attention layers of 8,192 bytes a token, with a window of 1,024 tokens" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize(
    "row",
    [
        ("mimo-v2-flash", {}, {(9, 2560, None), (39, 5120, 128)}, 16, 81_920),
        ("qwen3.5-27b", {"kv_cache_dtype": "fp8"}, {(16, 2048, None), (48, 3_207_168, None)}, 1568, 3_211_264),
        ("llama-4-scout", {}, {(12, 4096, None), (36, 4096, 8192)}, 16, 65_536),
        ("lfm2-1.2b", {}, {(6, 2048, None), (10, 8192, None)}, 16, 32_768),
        ("kimi-linear-48b", {}, {(7, 1152, None), (20, 2_170_880, None)}, 1920, 2_211_840),
        ("internlm2.5-7b", {}, {(32, 4096, None)}, 16, 65_536),
    ],
    ids=lambda row: row[0],
)
def test_more_models_that_vllm_sizes(asked_about_all, row):
    assert_planned(*row)


@pytest.mark.long
def test_a_model_that_vllm_has_dropped_is_refused(asked_about_all):
    with pytest.raises(UsageError, match=r"0\.23\.0 as its last version with Bamba"):
        kvharness.plan(CONFIGS / "bamba-9b")


@pytest.mark.long
def test_a_cache_without_a_record_is_named(asked_about_all):
    assert OtherLayer("short convolution layers") in layers_of(str(CONFIGS / "lfm2-1.2b")).layers


@pytest.mark.long
def test_a_manual_block_of_a_chunked_model(asked_about_all):
    manual = kvharness.plan(CONFIGS / "llama-4-scout", block_size=64).details["policies"]["manual"]
    assert (manual["block_size"], manual["page_bytes"]) == (64, 64 * 4096)


@pytest.mark.long
def test_the_table_is_what_vllm_answers(tmp_path):
    paths = [*SHAPES.iterdir(), *(CONFIGS / name for name in ("llama-3.1-8b-fp8-kv", "llama-3.1-70b-modelopt"))]
    paths.append(CONFIGS / "nemotron-3-nano-30b")
    for model_type, (architecture, _) in COMMON.items():
        paths.append(tmp_path / f"{model_type}.json")
        # The rest is transformers' default, which for some experts' width does not divide among devices.
        values = {"model_type": model_type, "architectures": [architecture], "moe_intermediate_size": 1024}
        paths[-1].write_text(json.dumps(values))
    servings = [Serving("auto", "auto", "auto"), Serving("float16", "fp8", "float32", tp=4)]
    questions = [Question(read_model(str(path)), serving) for path in paths for serving in servings]

    for asked, answer in zip(questions, ask_vllm(questions), strict=True):
        layers = common_layers(asked.file)
        assert "refusal" not in answer, asked.file.path
        if asked.serving.tp == 1:
            assert layers == layers_in(answer), asked.file.path
        ours = common_cache("", layers, asked.serving, asked.kernel_block_tokens).stock
        vllms = cache_in(answer, asked.serving.tp).stock
        assert ours.shape == vllms.shape, asked.file.path
        assert (ours.block_tokens, ours.block_bytes) == (vllms.block_tokens, vllms.block_bytes), asked.file.path
        assert sorted(ours.groups) == sorted(vllms.groups), asked.file.path
