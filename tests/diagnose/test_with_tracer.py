"""`diagnose` with a tracer, on scripted engines."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from harness.cases import tracer_replay
from harness.cases.tracer_bundle import write_tracer_bundle
from harness.core.trace import Round, TracerRequest
from harness.diagnose import leads
from harness.diagnose.case import Engines
from harness.diagnose.commands import parse_command
from harness.diagnose.from_command import NoReference
from harness.diagnose.search.trials import NoEngine
from harness.engine.tracer_budget import Budget
from harness.engine.tracer_model import tracer_engine
from harness.tracer.limits import Effort
from harness.tracer.mirror import Size
from tests.diagnose.scripted_engine import Crash, ScriptedEngine, scripted_engine
from tests.tracer.test_url import CONFIG

CHUNK_TOKENS = 64
SERVE = f"KVHARNESS_PLATFORM=cpu vllm serve model --max-model-len 128 --max-num-batched-tokens {CHUNK_TOKENS}"
SMALL = Budget(Size(layers=2), Effort(drawn_cost=300, decode_steps=4, long_decode_steps=24))


@pytest.fixture
def small_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("harness.engine.tracer_model.budget_for", lambda *_: SMALL)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(CONFIG))


@pytest.fixture
def diagnose(small_model, cli, monkeypatch):
    def run(is_wrong, serve=SERVE, starts=lambda command: True):
        @contextmanager
        def start(engines, command):
            engines.next_log()
            if not starts(command):
                raise NoEngine("refused")
            with scripted_engine(command, is_wrong) as engine:
                yield engine

        monkeypatch.setattr(Engines, "start", start)
        code, output, _ = cli("diagnose", "--serve", serve, "--out", "bundle", "--minutes", "600", "--json")
        return code, json.loads(output)

    return run


def outcomes(found):
    return {experiment["name"]: experiment["failure"] for experiment in found["experiments"]}


def in_late_decode(step):
    return step.end - step.start == 1 and step.end > CHUNK_TOKENS


def in_later_chunk(step):
    return step.start > 0 and step.end - step.start > 1


def test_a_decode_bug_just_past_the_chunk_size_is_not_blamed_on_chunks(diagnose, tmp_path):
    code, found = diagnose(in_late_decode)
    assert (code, found["method"], found["requests"], found["settings"]) == (1, "tracer", 1, [])
    assert found["needs"] == ["a context over 64 tokens, in decode"]
    assert (found["fault"]["layers"], found["fault"]["kv_heads"], found["suspects"]) == ([1], [1], [])
    assert "No known kind of fault fits" in (tmp_path / "bundle" / "README.md").read_text()

    tracer = tracer_engine(parse_command(SERVE))
    for is_wrong, exit_code in ((in_late_decode, 1), (lambda step: False, 0)):
        with scripted_engine(tracer.command, is_wrong) as (endpoint, _):
            assert subprocess.run([sys.executable, "bundle/replay.py", endpoint.url]).returncode == exit_code


def test_a_bug_of_later_chunks_needs_them_and_the_flag_that_makes_them(diagnose):
    _, found = diagnose(in_later_chunk, f"UNRELATED=1 {SERVE} --max-num-seqs 3")
    assert found["settings"] == [f"--max-num-batched-tokens {CHUNK_TOKENS}"]
    assert found["needs"][0] == "a prompt beyond one chunk"


def test_a_need_that_could_not_be_tested_is_not_stated(diagnose):
    def has_small_chunks(command):
        return str(CHUNK_TOKENS) in command.args

    _, found = diagnose(in_later_chunk, starts=has_small_chunks)
    assert outcomes(found)["long prompt"] == "untested"
    assert not any("chunk" in need for need in found["needs"])


@pytest.mark.long
def test_a_bug_of_recycled_blocks_is_gone_on_a_larger_pool(diagnose):
    _, found = diagnose(lambda step: step.is_on_recycled_blocks)
    assert (found["needs"], found["location"]["fresh_pool"]) == (["a recycled pool"], False)
    assert found["requests"] <= 2


def test_a_crash_is_reduced_but_is_no_wrong_answer(diagnose):
    def crash(step):
        if step.end - step.start > 40:
            raise Crash

    code, found = diagnose(crash)
    assert (code, found["status"], found["symptom"], found["requests"]) == (3, "error", "crash", 1)
    assert (found["needs"], found["suspects"]) == (["a context over 40 tokens"], [])


def test_a_failure_that_does_not_come_again_has_no_needs(diagnose):
    engines = []

    def starts(command):
        engines.append(command)
        return True

    code, found = diagnose(lambda step: len(engines) == 1, starts=starts)
    assert (code, found["needs"], found["suspects"], found["minimal"]) == (1, [], [], False)
    assert "did not come again" in found["notes"][0]


@pytest.mark.parametrize("starts", [True, False])
def test_probes_follow_where_the_tracer_finds_nothing_or_cannot_run(diagnose, monkeypatch, starts):
    def no_reference(command, engines):
        raise NoReference(f"asked after {len(engines.logs)} engine")

    monkeypatch.setattr(leads, "case_of_command", no_reference)
    code, found = diagnose(lambda step: False, starts=lambda command: starts)
    assert (code, found["reason"]) == (3, "asked after 1 engine")


def test_a_replay_loads_each_version_of_an_adapter(small_model, tmp_path, monkeypatch):
    tracer = tracer_engine(parse_command(SERVE))
    tracer.write_model()
    rounds = tuple(Round((TracerRequest((1, 2, 3), 4, adapter=adapter),)) for adapter in ("a.1", "a.2"))
    monkeypatch.setattr(tracer_replay, "HERE", tmp_path)

    def replay():
        with scripted_engine(tracer.command, lambda step: False) as (endpoint, geometry):
            write_tracer_bundle(tmp_path, endpoint, tracer.spec, tracer.limits(geometry), [rounds], "")
            return tracer_replay.main(None)

    assert replay() == 0
    monkeypatch.setattr(ScriptedEngine, "load_adapter", lambda *_: (200, ""))
    assert replay() == 1
