"""`kvharness tracer`, and `verify --url` on what it wrote."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from harness.api import verify_url
from harness.tracer.folder import read_folder
from harness.tracer.limits import Effort
from harness.tracer.model.oracle import Tracer
from tests.tracer.server import serving, with_mistake

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "num_hidden_layers": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(verify_url, "Effort", partial(Effort, drawn_cost=1500, decode_steps=6, long_decode_steps=40))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(CONFIG))
    code, output, _ = cli("tracer", "model", "--out", "tracer", "--layers", "2", "--json")
    assert (code, json.loads(output)["shrunk"]) == (0, ["2 of 80 layers"])
    return tmp_path / "tracer"


@pytest.fixture
def verify(cli, folder):
    def run(tracer, **limits):
        with serving(tracer, **limits) as url:
            code, output, _ = cli("verify", "--url", url, "--tracer", folder, "--concurrency", "4", "--json")
        return code, json.loads(output)

    return run


def test_a_right_server_passes_within_its_own_limits(verify, folder):
    code, result = verify(read_folder(folder), top_logprobs=5, max_tokens=100, token_ids=False, echo=False)
    assert (code, result["status"]) == (0, "pass")
    assert result["limits"] == ["100 tokens, 4 requests at once, 5 top logprobs, no logprobs of prompts"]
    assert result["tracer"]["longest_context"] == 99
    assert "positions inside a chunk" in result["not_covered"]


def lose_a_block(scores, positions, age):
    scores[2:] += np.where((positions // 16 == 3) & (age > 0), -np.inf, 0)


def shorten_the_reach(scores, positions, age):
    scores += np.where(age >= 31, -np.inf, 0)


def sharpen(scores, positions, age):
    scores[:2] *= 1.25


@pytest.mark.parametrize(
    ("mistake", "kv_heads", "hypothesis"),
    [
        (lose_a_block, [1], "tokens 48-63 are lost"),
        (shorten_the_reach, [0, 1], "only the last 31 tokens are read"),
        (sharpen, [0], "scores scaled by 1.25"),
    ],
)
def test_a_mistake_is_caught_placed_and_named(verify, folder, mistake, kv_heads, hypothesis):
    code, result = verify(with_mistake(read_folder(folder).spec, 1, mistake))
    fault = result["tracer"]["fault"]
    assert (code, fault["layers"], fault["kv_heads"], fault["hypothesis"]) == (1, [1], kv_heads, hypothesis)
    assert "alone" in result["tracer"]["smallest"]


def test_the_replay_script_tells_broken_from_fixed_from_absent(verify, folder):
    right = read_folder(folder)
    broken = with_mistake(right.spec, 0, shorten_the_reach)
    script = verify(broken)[1]["tracer"]["replay"]
    codes = []
    for tracer in (broken, right):
        with serving(tracer) as url:
            codes.append(subprocess.run([sys.executable, "-I", script, url]).returncode)
    codes.append(subprocess.run([sys.executable, "-I", script, url], capture_output=True).returncode)
    assert codes == [1, 0, 125]

    assert verify(right)[0] == 0
    assert (folder.parent / script).exists()


def test_a_failed_request_is_no_wrong_answer_and_no_pass(verify, folder):
    code, result = verify(read_folder(folder), fails_from=50)
    assert (code, result["status"]) == (3, "error")


def test_a_server_with_one_logprob_cannot_be_checked(verify, folder):
    code, result = verify(read_folder(folder), top_logprobs=1)
    assert (code, result["status"]) == (3, "unsupported")


def test_another_tracer_is_refused(cli, folder):
    spec = read_folder(folder).spec
    with serving(Tracer(replace(spec, layers=spec.layers[:1]))) as url:
        code, _, error = cli("verify", "--url", url, "--tracer", folder)
    assert code == 2 and "does not serve the tracer" in error


def test_a_models_own_folder_is_never_overwritten(cli, folder):
    code, _, error = cli("tracer", "model", "--out", "model")
    assert code == 2 and "holds other files" in error
    assert json.loads((folder.parent / "model" / "config.json").read_text()) == CONFIG


@pytest.mark.parametrize("text", ["", "[]", '{"layers": [{"kind": "Other"}]}', '{"layers": [], "shrunk": []}'])
def test_a_damaged_tracer_is_refused(cli, folder, text):
    (folder / "tracer.json").write_text(text)
    code, _, error = cli("verify", "--url", "http://127.0.0.1:1", "--tracer", folder)
    assert code == 2 and "does not describe a tracer" in error
