"""`kvharness tracer`, and `verify --url` on what it wrote."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from harness.api import verify_url
from harness.kinds.attention import AttentionLayer
from harness.tracer.folder import read_folder, write_folder
from harness.tracer.limits import Effort
from harness.tracer.model.oracle import Tracer
from harness.tracer.model.spec import TracerSpec
from tests.tracer.server import Server, serving, with_mistake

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
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        verify_url, "EFFORT", Effort(drawn_cost=500, decode_steps=4, long_decode_steps=24, abandoned_chunks=0)
    )
    write_folder(TracerSpec((AttentionLayer(4, 2, 16, 16),) * 2, max_tokens=160), tmp_path / "tracer")
    return tmp_path / "tracer"


@pytest.fixture
def verify(cli, folder):
    def run(tracer, *flags, **modes):
        with serving(tracer, **modes) as url:
            code, output, _ = cli("verify", "--url", url, "--tracer", folder, "--concurrency", "4", "--json", *flags)
        return code, json.loads(output)

    return run


def test_a_right_server_passes_within_its_own_limits(verify, folder):
    code, result = verify(read_folder(folder), top_logprobs=5, max_tokens=100, token_ids=False, echo_status=400)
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

    case = Path(script).with_name("case.json").read_bytes()
    assert verify(right)[0] == 0
    assert verify(right, hangs_up=True)[0] == 3
    assert Path(script).with_name("case.json").read_bytes() == case


def test_options_are_tested_where_a_server_honours_them_and_only_there(verify, folder):
    code, result = verify(read_folder(folder), samples=True, ignores="top_p", refuses="logit_bias")
    untested = set(result["not_covered"][-1].partition(": ")[2].split(", "))
    assert code == 0 and {"top_p", "logit_bias", "messages"} <= untested
    assert not untested & {"n", "stop", "stream", "temperature"}


def test_nan_under_http_400_is_a_failure_and_no_refused_option(verify, folder):
    modes = {"samples": True, "pool_blocks": 20, "listed_fields": ("temperature", "min_p")}
    code, result = verify(read_folder(folder), nan_with="min_p", **modes)
    assert code == 3 and "not JSON compliant" in result["reason"]


def test_a_field_that_vllm_lists_may_be_refused_but_not_ignored(verify, folder):
    modes = {"samples": True, "pool_blocks": 20, "listed_fields": ("temperature", "min_p", "top_k")}
    code, result = verify(read_folder(folder), refuses="min_p", **modes)
    assert code == 0 and "refused these options, which went untested: min_p." in result["note"][0]
    code, result = verify(read_folder(folder), ignores="top_k", **modes)
    assert code == 1 and "outside top_k" in result["reason"]


def test_a_fault_that_only_requests_without_logprobs_meet_is_reduced_and_replays(verify, folder):
    right = read_folder(folder)
    modes = {"samples": True, "wrong": with_mistake(right.spec, 0, shorten_the_reach)}
    code, result = verify(right, wrong_without_logprobs=True, **modes)
    assert code == 1 and "(no_logprobs), alone" in result["tracer"]["smallest"]
    for is_broken in (True, False):
        with serving(right, wrong_without_logprobs=is_broken, **modes) as url:
            assert subprocess.run([sys.executable, "-I", result["tracer"]["replay"], url]).returncode == is_broken


def test_the_first_alarm_ends_a_check_unless_the_full_map_is_asked_for(verify, folder):
    broken = with_mistake(read_folder(folder).spec, 0, sharpen)
    first, full = (verify(broken, *flags)[1]["tracer"] for flags in ([], ["--full-map"]))
    assert (first["stopped_early"], full["stopped_early"]) == (True, False)
    assert 5 * first["requests"] < full["requests"]


def test_a_failed_request_is_no_wrong_answer_and_no_pass(verify, folder):
    code, result = verify(read_folder(folder), fails_from=50)
    assert (code, result["status"]) == (3, "error")


def test_a_server_with_one_logprob_cannot_be_checked(verify, folder):
    code, result = verify(read_folder(folder), top_logprobs=1)
    assert (code, result["status"]) == (3, "unsupported")


@pytest.mark.parametrize(
    ("modes", "needed"),
    [({"states": 160, "max_tokens": 100}, 144), ({"max_tokens": 40}, 60), ({"states": 8, "max_tokens": 8}, 60)],
)
def test_a_server_that_takes_too_little_is_no_pass(verify, folder, modes, needed):
    code, result = verify(read_folder(folder), **modes)
    assert (code, result["status"]) == (3, "inconclusive")
    assert f"context of {needed} tokens or more" in result["reason"]


@pytest.mark.parametrize("modes", [{"stops_at": 158}, {"stops_at": 158, "prompt_refused_from": 154}])
def test_the_usable_length_is_found_where_a_server_stops_early_or_refuses_in_its_stream(verify, folder, modes):
    code, result = verify(read_folder(folder), states=160, **modes)
    assert code == 0
    assert result["tracer"]["longest_context"] == modes.get("prompt_refused_from", 157)


def test_a_server_that_fails_every_echo_is_an_error(verify, folder):
    code, result = verify(read_folder(folder), echo_status=500)
    assert (code, result["status"]) == (3, "error")
    assert "HTTP 500" in result["reason"]


def test_a_server_that_ignores_echo_is_checked_without(verify, folder):
    code, result = verify(read_folder(folder), ignores_echo=True)
    assert code == 0 and "no logprobs of prompts" in result["limits"][0]


def test_the_very_first_answer_is_judged(verify, folder):
    right = read_folder(folder)
    code, result = verify(right, wrong=with_mistake(right.spec, 0, sharpen), wrong_first=1)
    assert (code, result["status"]) == (1, "regression")


def test_a_server_that_fails_at_once_is_an_error_after_one_request(verify, folder):
    server = Server(read_folder(folder), hangs_up=True)
    code, result = verify(server)
    assert (code, result["status"], len(server.bodies)) == (3, "error", 1)


def in_bfloat16(logprobs):
    return ((logprobs.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(("rounded", "words"), [(in_bfloat16, "bfloat16"), (partial(np.round, decimals=2), "0.01")])
def test_rounded_logprobs_raise_no_alarm_and_hide_no_fault(verify, folder, rounded, words):
    right = read_folder(folder)
    code, result = verify(right, rounded=rounded)
    assert code == 0 and words in result["note"][0]
    assert verify(right, rounded=rounded, wrong=with_mistake(right.spec, 0, sharpen), wrong_first=2)[0] == 1


def test_logprobs_too_coarse_to_tell_anything_cannot_be_checked(verify, folder):
    code, result = verify(read_folder(folder), rounded=np.round)
    assert code == 3 and "rounds its logprobs" in result["reason"]


@pytest.mark.long
def test_a_pool_of_over_200_000_tokens_is_filled(verify, folder):
    server = Server(read_folder(folder), pool_blocks=12_600)
    assert verify(server)[0] == 0
    assert sum(len(body["prompt"]) for body in server.bodies) > 16 * 12_600


def test_a_pool_that_cannot_be_filled_is_no_pass(verify, folder):
    code, result = verify(read_folder(folder), pool_blocks=10**8)
    assert code == 3 and "after the pool was filled" in result["reason"]
    assert "too large to fill" in result["note"][0]


@pytest.mark.parametrize(("preempts", "code"), [(True, 0), (False, 3)])
def test_a_preemption_that_was_asked_for_must_show_in_the_metrics(verify, folder, preempts, code):
    assert verify(read_folder(folder), "--allow-reset", pool_blocks=20, preempts=preempts)[0] == code


def test_only_a_key_that_is_named_for_this_server_is_sent(verify, folder, monkeypatch):
    server = Server(read_folder(folder), hangs_up=True)
    for name in ("VLLM_API_KEY", "KVHARNESS_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    verify(server)
    monkeypatch.setenv("KVHARNESS_API_KEY", "for-this-one")
    verify(server)
    assert server.keys == {None, "Bearer for-this-one"}


def test_an_out_that_cannot_be_written_is_refused_before_any_request(cli, folder):
    server = Server(read_folder(folder))
    with serving(server) as url:
        code, _, error = cli("verify", "--url", url, "--tracer", folder, "--out", folder / "tracer.json" / "replay")
    assert (code, server.bodies) == (2, [])
    assert "cannot be written" in error


def test_another_tracer_is_refused(cli, folder):
    spec = read_folder(folder).spec
    with serving(Tracer(replace(spec, layers=spec.layers[:1]))) as url:
        code, _, error = cli("verify", "--url", url, "--tracer", folder)
    assert code == 2 and "does not serve the tracer" in error


def test_a_models_tracer_is_written_beside_it_and_never_over_it(cli, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    code, _, error = cli("tracer", model, "--out", model)
    assert code == 2 and "holds other files" in error
    assert json.loads((model / "config.json").read_text()) == CONFIG

    code, output, _ = cli("tracer", model, "--out", tmp_path / "tracer", "--layers", "2", "--json")
    written = json.loads(output)
    assert (code, written["shrunk"]) == (0, ["2 of 80 layers"])
    pool_bytes = int(written["serve"].split("--kv-cache-memory-bytes ")[1].split()[0])
    assert pool_bytes == 16_384 * 2 * (2 * 2 * 16 * 2)  # Tokens, layers, and K and V of two heads.
    assert len(read_folder(tmp_path / "tracer").spec.layers) == 2


@pytest.mark.parametrize("text", ["", "[]", '{"layers": [{"kind": "Other"}]}', '{"layers": [], "shrunk": []}'])
def test_a_damaged_tracer_is_refused(cli, folder, text):
    (folder / "tracer.json").write_text(text)
    code, _, error = cli("verify", "--url", "http://127.0.0.1:1", "--tracer", folder)
    assert code == 2 and "does not describe a tracer" in error
