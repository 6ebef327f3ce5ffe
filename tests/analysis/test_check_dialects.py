"""`check` with a task's own settings, on chat servers, and on servers that write their logprobs otherwise."""

import pytest

import kvharness
from harness.util.errors import UsageError
from tests.made_up_model import CHAT, COMPLETIONS, DAMAGED, SOUND, Adder, write_task
from tests.mock_server import mock_server

VLLM = {"owned_by": "vllm", "max_model_len": 2048}
THOUGHT = " <think> They make 999 Question: no </think>"


def check(server, reference, dataset, routes=(COMPLETIONS, CHAT), **options):
    with mock_server(server, routes, **VLLM) as url, mock_server(reference, (COMPLETIONS, CHAT), **VLLM) as against:
        return kvharness.check(url, against, dataset=dataset, **options)


def score(result):
    return result.cells["score"][0]


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


@pytest.mark.parametrize("dialect", ["plain", "content", "stripped", "byte pieces", "sentence pieces"])
@pytest.mark.parametrize(("logprobs", "code", "words"), [(SOUND, 0, "within 0 nats"), (DAMAGED, 1, "by 5.1 nats")])
def test_logprobs_are_compared_whatever_their_form(sums, dialect, logprobs, code, words):
    result = check(Adder(dialect, logprobs), Adder(), sums)
    assert result.exit_code == code
    assert words in result.reason


def test_the_reference_may_be_the_one_with_other_labels(sums):
    assert check(Adder(), Adder("stripped"), sums).exit_code == 0
    assert check(Adder(logprobs=DAMAGED), Adder("byte pieces"), sums).exit_code == 1


@pytest.mark.parametrize("logprobs", [SOUND, DAMAGED])
def test_labels_that_cannot_be_matched_give_no_verdict(sums, logprobs):
    result = check(Adder("ids", logprobs), Adder(), sums)
    assert result.exit_code == 3
    assert "labels" in result.reason


def test_a_model_that_is_not_served_is_refused(sums):
    with pytest.raises(UsageError, match="It serves: mock"):
        check(Adder(), Adder(), sums, model="wrong")


@pytest.mark.parametrize(("given", "sent", "right"), [(None, 1024, 1), (100, 100, 0)])
def test_a_tasks_own_length_holds_unless_one_is_given(tmp_path, given, sent, right):
    model = Adder(musing=" well" * 300)
    result = check(model, model, write_task(tmp_path, questions=2, max_gen_toks=1024), max_tokens=given)
    assert {body["max_tokens"] for body in model.asked} == {sent}
    assert score(result) == right


def test_a_length_beyond_the_servers_is_refused_before_any_question(sums):
    model = Adder()
    with pytest.raises(UsageError, match="2,048"):
        check(model, model, sums, max_tokens=4096)
    assert not model.asked


@pytest.mark.parametrize(
    ("until", "sent"), [("Question:", ["Question:"]), (["A:", "B:", "C:", "D:", "Question:"], ["A:", "B:", "C:", "D:"])]
)
def test_an_answer_ends_at_any_of_the_tasks_stop_strings(tmp_path, until, sent):
    model = Adder()
    result = check(model, model, write_task(tmp_path, until=until))
    assert (result.exit_code, score(result)) == (0, 1)
    assert model.asked[0]["stop"] == sent


def test_a_chat_carries_its_system_prompt_shots_and_template_arguments(sums):
    model = Adder()
    chat = {"apply_chat_template": True, "system_instruction": "Add.", "chat_template_args": "enable_thinking=false"}
    result = check(model, model, sums, shots=1, **chat)
    assert (result.exit_code, score(result)) == (0, 1)
    body = model.asked[0]
    assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant", "user"]
    assert (body["messages"][0]["content"], body["chat_template_kwargs"]) == ("Add.", {"enable_thinking": False})


@pytest.mark.parametrize(("logprobs", "code"), [(SOUND, 0), (DAMAGED, 1)])
def test_a_server_with_only_chat_makes_both_sides_chat(sums, logprobs, code):
    reference = Adder(musing=" well" * 20)
    result = check(Adder(logprobs=logprobs, musing=" well" * 20), reference, sums, routes=[CHAT])
    assert result.exit_code == code
    assert "offers only chat" in result.details["notes"][0]
    assert all("messages" in body for body in reference.asked)


@pytest.mark.parametrize(
    ("parser", "options"),
    [
        (True, {"apply_chat_template": True}),
        (False, {"apply_chat_template": True, "think_end_token": "</think>"}),
        (False, {"think_end_token": "</think>"}),
    ],
)
def test_reasoning_is_neither_scored_nor_stopped(sums, parser, options):
    model = Adder(musing=THOUGHT, parser=parser)
    result = check(model, model, sums, **options)
    assert (result.exit_code, score(result)) == (0, 1)
    unfinished = check(model, model, sums, max_tokens=5, **options)
    assert score(unfinished) == 0
    assert any("12 of the server's 12 answers never left" in note for note in unfinished.details["notes"])


def test_logprobs_after_another_template_are_neither_an_alarm_nor_agreement(sums):
    result = check(Adder(template_tokens=11), Adder(), sums, apply_chat_template=True, max_tokens=4)
    assert result.exit_code == 3
    assert "made different prompts" in result.reason


def test_sampled_answers_are_asked_without_logprobs(sums):
    model = Adder()
    result = check(model, model, sums, gen_kwargs="temperature=0.6,top_p=0.9")
    assert {(body["temperature"], body["top_p"], "logprobs" in body) for body in model.asked} == {(0.6, 0.9, False)}
    assert any("not greedy" in line for line in result.details["not_used"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template_args": "a=1"}, "needs apply_chat_template"),
        ({"gen_kwargs": "{"}, "expected a JSON object"),
        ({"gen_kwargs": "n=2"}, "only one sequence"),
        ({"gen_kwargs": "stream=false"}, "the harness sets it"),
    ],
)
def test_settings_that_cannot_hold_are_refused(sums, options, message):
    with pytest.raises(UsageError, match=message):
        check(Adder(), Adder(), sums, **options)
