"""`diagnose` on scripted engines."""

import asyncio
import json
from dataclasses import replace

import pytest

from harness.cases import replay
from harness.cases.case import read_attempts
from harness.cases.trials import NoEngine
from harness.cases.verification import Engines
from harness.client.http import Client
from harness.core.evidence import Evidence, Probe, ProbeBatch, ProbeBatchResult
from harness.core.faults import FAULTS
from harness.core.settings import TracerSettings
from harness.diagnose import sources, with_tracer
from harness.diagnose.main import run_diagnosis
from harness.diagnose.pasted.command import read_command
from harness.diagnose.settings import Commands
from harness.diagnose.sources import Subjects, source_of_command
from harness.diagnose.with_probes import ProbeSubject
from harness.verdict.floor import Floor
from tests.cases.scripted import CHUNK_TOKENS, SERVE, crashes_on_a_long_chunk, in_late_decode, never
from tests.cases.scripted_engine import scripted_engine
from tests.conftest import FIXTURES


@pytest.fixture
def diagnose(script_engines, cli):
    def run(is_wrong, serve=SERVE, starts=lambda command: True):
        script_engines(is_wrong, starts)
        code, output, _ = cli("diagnose", "--serve", serve, "--out", "bundle", "--minutes", "600", "--json")
        return code, json.loads(output)

    return run


def outcomes(found):
    return {experiment["name"]: experiment["failure"] for experiment in found["experiments"]}


def replay_on(command, is_wrong, folder):
    with scripted_engine(command, is_wrong) as (endpoint, _):
        return replay.main(json.loads((folder / "case.json").read_text()), endpoint.url)


def in_later_chunk(step):
    return step.start > 0 and step.end - step.start > 1


def test_a_decode_bug_just_past_the_chunk_size_is_not_blamed_on_chunks(diagnose, small_tracer, tmp_path):
    code, found = diagnose(in_late_decode)
    assert (code, found["method"], found["requests"], found["settings"]) == (1, "tracer", 1, [])
    assert found["needs"] == ["a context over 64 tokens, in decode"]
    assert (found["fault"]["layers"], found["fault"]["kv_heads"], found["suspects"]) == ([1], [1], [])
    assert "No known kind of fault fits" in (tmp_path / "bundle" / "README.md").read_text()
    assert json.loads((tmp_path / "bundle" / "diagnosis.json").read_text())["needs"] == found["needs"]
    assert [replay_on(small_tracer.command, rule, tmp_path / "bundle") for rule in (in_late_decode, never)] == [1, 0]


def test_a_bug_of_later_chunks_needs_them_and_the_flag_that_makes_them(diagnose):
    _, found = diagnose(in_later_chunk, f"UNRELATED=1 {SERVE} --max-num-seqs 3")
    assert found["settings"] == [f"--max-num-batched-tokens {CHUNK_TOKENS}"]
    assert found["needs"][0] == "a prompt beyond one chunk"


@pytest.mark.long
def test_a_bug_of_recycled_blocks_is_gone_on_a_larger_pool(diagnose):
    _, found = diagnose(lambda step: step.is_on_recycled_blocks)
    assert found["needs"] == ["a recycled pool"]
    assert found["requests"] <= 2


def test_a_crash_is_reduced_but_is_no_wrong_answer(diagnose):
    code, found = diagnose(crashes_on_a_long_chunk)
    assert (code, found["status"], found["symptom"], found["requests"]) == (3, "error", "crash", 1)
    assert (found["needs"], found["suspects"]) == (["a context over 40 tokens"], [])
    assert found["in_flight"]


def test_a_crash_under_graphs_needs_them_and_nothing_else_of_the_deployment(diagnose):
    def crash_under_graphs(step):
        if "--enforce-eager" not in step.command.args:
            crashes_on_a_long_chunk(step)

    _, found = diagnose(crash_under_graphs, f"VLLM_USE_BREAKABLE_CUDAGRAPH=1 {SERVE} --async-scheduling -pp 2")
    assert found["settings"] == ["VLLM_USE_BREAKABLE_CUDAGRAPH=1", "no --enforce-eager"]
    assert found["needs"] == ["CUDA graphs", "a context over 40 tokens"]


def test_a_failure_that_does_not_come_again_has_no_needs(diagnose):
    engines = []

    def starts(command):
        engines.append(command)
        return True

    code, found = diagnose(lambda step: len(engines) == 1 and crashes_on_a_long_chunk(step), starts=starts)
    assert (code, found["needs"], found["suspects"], found["minimal"]) == (3, [], [], False)
    assert "did not come again" in found["notes"][-1]


@pytest.mark.parametrize("starts", [True, False])
def test_probes_follow_where_the_tracer_finds_nothing_or_cannot_run(diagnose, monkeypatch, starts):
    def no_reference(command, engines):
        raise NoEngine(f"asked after {len(engines.logs)} engine")

    monkeypatch.setattr(sources, "probes_of_command", no_reference)
    code, found = diagnose(never, starts=lambda command: starts)
    assert (code, found["reason"]) == (3, "asked after 1 engine")


def test_the_stored_case_comes_first_and_the_check_keeps_its_settings(script_engines, tmp_path, monkeypatch):
    prompts = []
    checked = []

    def only_the_stored_prompt(step):
        prompts.append(step.body["prompt"])
        return step.body["prompt"] == list(range(3, 73))

    async def check_server(session, **_):
        checked.append((session.sender.limits.can_preempt, session.draws.effort.drawn_cost, session.seed))
        return with_tracer.Check(None, None)

    script_engines(only_the_stored_prompt)
    monkeypatch.setattr(with_tracer, "check_server", check_server)
    subject = source_of_command(read_command(SERVE).command).tracer
    settings = TracerSettings(seed=5, effort=0.5, preempt=False)
    subject = replace(subject, settings=settings, stored=read_attempts(FIXTURES / "bundle-0776c0b"))
    provoked = subject.provoke(Engines(None, tmp_path), 600)
    assert prompts[0] == list(provoked.first.request.prompt) == list(range(3, 73))
    assert checked == [(False, 150, 5)]


@pytest.fixture
def diagnose_real_model(small_tracer, script_engines, tmp_path):
    """The tracer stands for a real model here: its right answers are known only from a healthy engine."""
    healthy = small_tracer.command
    suspect = replace(healthy, env=healthy.env | {"BROKEN": "1", "UNRELATED": "1"})
    prompts = [" ".join(map(str, range(first, first + length))) for first, length in ((1, 9), (20, 100), (200, 30))]
    batch = ProbeBatch("probes", tuple(Probe(prompt, 4) for prompt in prompts))

    async def ask(endpoint):
        async with Client(endpoint) as client:
            return [await client.complete(await client.tokenize(prompt), 4, logprobs=True) for prompt in prompts]

    with scripted_engine(healthy, never) as (endpoint, _):
        answers = Evidence(waves=(ProbeBatchResult(batch, tuple(asyncio.run(ask(endpoint)))),))

    def run(is_wrong):
        script_engines(lambda step: "BROKEN" in step.command.env and is_wrong(step))
        subject = ProbeSubject(Commands(suspect, healthy), healthy, answers, Floor(0.001), (batch,))
        return run_diagnosis(Subjects(None, lambda _: subject), Engines(None, tmp_path / "bundle"), 36_000)

    return run


def test_a_probes_failure_has_the_same_reducer_and_replay(diagnose_real_model, small_tracer, tmp_path):
    found = diagnose_real_model(in_late_decode)
    assert (found["method"], found["settings"], found["requests"]) == ("probes", ["BROKEN=1"], 1)
    assert found["needs"] == ("a context over 64 tokens, in decode",)
    assert [replay_on(small_tracer.command, rule, tmp_path / "bundle") for rule in (in_late_decode, never)] == [1, 0]


def test_a_crash_of_the_real_model_is_reduced_too(diagnose_real_model):
    found = diagnose_real_model(crashes_on_a_long_chunk)
    assert (found["status"], found["smallest"]) == ("error", "a prompt of 41 tokens, alone, ends the engine")


def test_reproduce_lists_its_cases_and_refuses_others(cli):
    code, output, _ = cli("reproduce")
    assert (code, all(name in output for name in FAULTS)) == (0, True)
    code, _, error = cli("reproduce", "kernel-blocksize")
    assert (code, "Did you mean kernel-block-size?" in error) == (2, True)
