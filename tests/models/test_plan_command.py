import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from harness.cli.main import parse
from harness.engine import model_layers
from harness.util.errors import UsageError

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
QWEN = SHAPES / "qwen3-next-80b-a3b.json"


@pytest.fixture(autouse=True)
def without_vllm(monkeypatch):
    """Spares each file the start of vLLM. test_real_configs.py holds the two ways of sizing equal."""
    monkeypatch.setattr(model_layers, "find_build", Mock(side_effect=UsageError("this Python has no vLLM")))


def run(*argv):
    args = parse(["plan", *map(str, argv)])
    return args.run(args)


@pytest.fixture
def policies(capsys):
    def planned(*argv):
        assert run(*argv, "--json") == 0
        return json.loads(capsys.readouterr().out)["policies"]

    return planned


@pytest.mark.parametrize(
    ("name", "block_sizes"),
    [
        ("qwen3-next-80b-a3b", [544, 48, 48]),
        ("granite-4.0-h-small", [528, 144, 128]),
        ("falcon-h1-7b", [1568, 48, 144]),
    ],
)
def test_the_documented_block_sizes(policies, name, block_sizes):
    found = policies(SHAPES / f"{name}.json")
    assert list(found) == ["stock", "aggregate", "least-waste"]
    assert [figures["block_size"] for figures in found.values()] == block_sizes


def test_a_folder_with_a_sparse_windows_file_gives_the_same_plan(policies, tmp_path):
    (tmp_path / "config.json").write_text('{\r\n"model_type": "qwen3_next"}\r\n', encoding="utf-8-sig")
    assert policies(tmp_path) == policies(QWEN)


def test_the_mix_of_lengths_steers_least_waste(policies):
    granite = SHAPES / "granite-4.0-h-small.json"
    assert policies(granite, "--lengths", "1056")["least-waste"]["block_size"] == 528
    assert policies(granite, "--lengths", "1-131072")["least-waste"]["block_size"] == 400


def test_the_table_shows_manual_and_its_warning(capsys):
    assert run(QWEN, "--block-size", 16) == 0
    text = capsys.readouterr().out
    assert "544" in text
    assert "manual: a state is larger than these pages" in text


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("{", [], "not valid JSON"),
        ("[]", [], "no model_type"),
        ('{"model_type": ""}', [], "no model_type"),
        ('{"model_type": "novel"}', [], "does not know"),
        ('{"model_type": "llama", "architectures": "Llama"}', [], "architectures must be a list"),
        ('{"model_type": "gemma3", "text_config": 3}', [], "text_config must be"),
        ('{"model_type": "qwen3_next", "num_hidden_layers": 1, "layer_types": ["conv"]}', [], "kind 'conv'"),
        ('{"model_type": "deepseek_v3"}', ["--block-size", 40], "multiple of 16"),
        ('{"model_type": "qwen3_next", "linear_num_key_heads": "many"}', [], "linear_num_key_heads"),
        ('{"model_type": "qwen3_next", "linear_key_head_dim": 0}', [], "linear_key_head_dim"),
        ('{"model_type": "qwen3_next"}', ["--tp", 3], "does not divide"),
        ('{"model_type": "qwen3_next"}', ["--tp", 0], "--tp must be"),
        ('{"model_type": "qwen3_next"}', ["--block-size", 40], "multiple of 16"),
        ('{"model_type": "qwen3_next"}', ["--budget-gib", "nan"], "--budget-gib must be"),
        (None, [], "No such file"),
    ],
)
def test_bad_input_is_a_usage_error(tmp_path, content, flags, message):
    path = tmp_path / "config.json"
    if content:
        path.write_text(content)
    with pytest.raises(UsageError, match=message):
        run(path, *flags)
