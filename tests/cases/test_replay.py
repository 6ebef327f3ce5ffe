"""A bundle: what its replay sends, to whom, and what it makes of the answers."""

import ast
import json
import os
import shlex
import subprocess
import sys
import zipfile
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.cases import replay
from harness.cases.case import Case, Recorded, check_bundle_folder, read_attempts, replay_steps, write_bundle
from harness.cases.failure import Symptom
from harness.client.http import Endpoint
from harness.core.evidence import Completion, Step
from harness.core.trace import Round, TracerRequest
from harness.tracer.limits import Limits
from harness.util.errors import UsageError
from harness.verdict.distance import distances
from tests.cases.scripted import never
from tests.cases.scripted_engine import ScriptedEngine, scripted_engine
from tests.conftest import FIXTURES
from tests.mock_server import event, mock_server

ROUNDS = (Round((TracerRequest(tuple(range(40)), 8),)),)
RECORDED = Recorded(0.1, {(1, 2): Completion(steps=(Step("a", {"a": -1.0, "b": -2.0}),))})
CHECKOUT = Path(__file__).parents[2]


def recorded_case(url):
    return Case(Endpoint(url, "mock"), ((Round((TracerRequest((1, 2), 1),)),),), RECORDED, Symptom.WRONG)


def run_here(folder):
    return replay.main(json.loads((folder / "case.json").read_text()), None)


def test_the_replay_knows_every_field_of_a_round():
    """A field that changes what is sent has to be added to replay.py, and then here."""
    assert {each.name for each in fields(Round)} == {
        *("requests", "preempt_after", "reset_before", "together", "exhaust_after", "idle_s", "calls")
    }
    assert {each.name for each in fields(TracerRequest)} == {
        *("prompt", "max_tokens", "echo", "salt", "adapter", "reuse"),
        *("after_tokens", "cancel_after", "abandon_at", "transit", "evicts", "options"),
    }


def test_a_bundle_needs_only_what_comes_with_vllm(tmp_path):
    write_bundle(tmp_path, recorded_case("http://127.0.0.1:1"), "")
    imported = set()
    with zipfile.ZipFile(tmp_path / "oracle.zip") as archive:
        for name in archive.namelist():
            for node in ast.walk(ast.parse(archive.read(name))):
                if isinstance(node, ast.Import):
                    imported.update(alias.name.partition(".")[0] for alias in node.names)
                if isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"harness", "numpy", "safetensors"}


@pytest.mark.parametrize(("logprob", "exit_code"), [(-1.05, 0), (-1.5, 1), (None, 1)])
def test_recorded_answers_are_replayed_with_the_standard_library_alone(tmp_path, logprob, exit_code):
    with mock_server(lambda *_: [event("a", "length", {"a": logprob, "b": -2.0})]) as url:
        write_bundle(tmp_path, recorded_case(url), "")
        assert subprocess.run([sys.executable, "-I", "-S", tmp_path / "replay.py"]).returncode == exit_code


@pytest.mark.parametrize(("variable", "sent"), [("VLLM_API_KEY", "Bearer mine"), ("OPENAI_API_KEY", None)])
def test_a_replay_sends_the_key_that_verify_sends(tmp_path, monkeypatch, variable, sent):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", "KVHARNESS_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "mine")
    keys = set()

    def respond(body, headers):
        keys.add(headers["Authorization"])
        return [event("a", "length", {"a": -1.0, "b": -2.0})]

    with mock_server(respond) as url:
        write_bundle(tmp_path, recorded_case(url), "")
        assert (run_here(tmp_path), keys) == (0, {sent})


def test_a_replay_starts_both_servers_on_private_sockets_and_hands_the_prompt_over(small_tracer, tmp_path):
    decode = small_tracer.command
    command = replace(decode, prefill=replace(decode, args=(*decode.args, "--role", "kv_producer")))
    write_bundle(tmp_path / "b", Case(command, (ROUNDS,), small_tracer.spec, Symptom.WRONG, Limits(128)), "")
    program = shlex.join([sys.executable, "-m", "tests.cases.socket_server"])
    env = os.environ | {"VLLM": program, "STARTED": "started", "PYTHONPATH": str(CHECKOUT), "TMPDIR": "/tmp"}

    def run(**variables):
        return subprocess.run([sys.executable, "-I", "b/replay.py"], env=env | variables).returncode

    assert (run(BROKEN="1"), run(VLLM="false")) == (1, 125)
    servers = [json.loads(line) for line in (tmp_path / "started").read_text().splitlines()]
    assert [server["mode"] for server in servers] == [0o700, 0o700]
    assert len({server["port"] for server in servers}) == 2
    for server in servers:
        added = [word for word in server["args"] if word.startswith("--") and word not in command.prefill.args]
        assert added == ["--uds", "--served-model-name"]


def test_a_replay_loads_each_version_of_an_adapter(small_tracer, tmp_path, monkeypatch):
    rounds = tuple(Round((TracerRequest((1, 2, 3), 4, adapter=adapter),)) for adapter in ("a.1", "a.2"))

    def run():
        with scripted_engine(small_tracer.command, never) as (endpoint, _):
            write_bundle(tmp_path, Case(endpoint, (rounds,), small_tracer.spec, Symptom.WRONG, Limits(128)), "")
            return run_here(tmp_path)

    assert run() == 0
    monkeypatch.setattr(ScriptedEngine, "load_adapter", lambda *_: (200, ""))
    assert run() == 1


def test_a_bundle_is_never_overwritten(tmp_path):
    for number in range(3):
        write_bundle(tmp_path, recorded_case("http://127.0.0.1:1"), f"failure {number}", {"number": number})
    for number, folder in enumerate([tmp_path / "earlier" / "1", tmp_path / "earlier" / "2", tmp_path]):
        assert f"failure {number}" in (folder / "README.md").read_text()
        assert {file.name for file in folder.iterdir()} >= {"replay.py", "case.json", "oracle.zip", "diagnosis.json"}
    check_bundle_folder(tmp_path)


def test_a_prompt_that_fills_the_pool_is_stored_once(small_tracer, tmp_path):
    rounds = tuple(Round((TracerRequest(tuple(range(2000)), 2, salt=str(number)),)) for number in range(100))
    write_bundle(tmp_path, Case(small_tracer.command, (ROUNDS, rounds), small_tracer.spec, Symptom.WRONG), "")
    assert read_attempts(tmp_path) == (ROUNDS, rounds)
    assert (tmp_path / "case.json").stat().st_size < 100_000


def test_a_folder_with_the_users_own_readme_is_refused(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UsageError, match="name another folder"):
        check_bundle_folder(tmp_path)


def test_the_case_of_a_released_bundle_is_read_whole():
    folder = FIXTURES / "bundle-0776c0b"
    stored = json.loads((folder / "case.json").read_text())["attempts"]
    read = json.loads(json.dumps([list(map(asdict, rounds)) for rounds in read_attempts(folder)]))
    assert [len(rounds) for rounds in read] == [1, 2]
    for old, new in zip(stored[1], read[1], strict=True):
        assert old["preempt_after"] == new["preempt_after"]
        assert all(one.items() <= other.items() for one, other in zip(old["requests"], new["requests"], strict=True))


@pytest.mark.parametrize("text", ["", "[]", '{"attempts": [[{"requests": 1}]]}'])
def test_a_damaged_case_is_named(tmp_path, text):
    (tmp_path / "case.json").write_text(text)
    with pytest.raises(UsageError, match=r"case\.json: damaged"):
        read_attempts(tmp_path)


LABELS = [" a", " b", " c", " d", "", "\ufffd", "\ufffd"]  # By token id. Pieces of a character share a label.
STEPS = st.tuples(
    st.integers(0, len(LABELS) - 1), st.dictionaries(st.sampled_from(LABELS), st.floats(-20, 0), max_size=5)
)


@st.composite
def two_answers(draw):
    """They agree for a while, as a reference's and a faulty engine's do."""
    expected = draw(st.lists(STEPS, min_size=1, max_size=4))
    actual = [draw(st.just(step) | st.tuples(st.just(step[0]), STEPS.map(lambda s: s[1])) | STEPS) for step in expected]
    return [
        Completion(
            steps=tuple(Step(LABELS[token], top) for token, top in steps),
            token_ids=tuple(token for token, _ in steps) if draw(st.booleans()) else (),
        )
        for steps in (expected, actual)
    ]


@settings(max_examples=150)
@given(two_answers(), st.floats(0.001, 3))
def test_a_replay_measures_as_the_verdict_does(pair, bound_nats):
    nats, (expected, actual) = distances(*pair), map(replay_steps, pair)
    assert list(map(replay.step_nats, expected, actual))[: len(nats)] == nats
    first = next((number for number, value in enumerate(nats, 1) if value > bound_nats), None)
    wrong = replay.first_wrong(expected, actual, bound_nats)
    assert (wrong and int(wrong.split()[2])) == first
