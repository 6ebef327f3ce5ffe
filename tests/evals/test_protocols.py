"""Groups, chats and vLLM's gsm8k, from a sweep's keys to the questions."""

import json

import pytest

from harness.config.grid import expand
from harness.core.evidence import Completion
from harness.core.settings import BUILTIN, VLLM_GSM8K, AccuracySettings
from harness.evals.gsm8k import VLLM_FILTER
from harness.evals.tasks import build_question_set, scorer_for, task_name
from harness.store.run import RunFolder
from harness.util.errors import UsageError
from harness.verdict.soundness import protocol_differences
from tests.conftest import write_jsonl
from tests.made_up_model import write_task


def write_group(folder, *members):
    path = folder / "all.yaml"
    path.write_text(json.dumps({"group": "all", "task": members}))
    return str(path)


def settings_of(*lines):
    return expand(lines).config.accuracy


def test_a_group_is_one_dataset_whose_tasks_keep_their_settings(tmp_path):
    write_task(tmp_path, "one", questions=3, max_gen_toks=40)
    write_task(tmp_path, "other", questions=4, max_gen_toks=90)
    exam, _ = build_question_set(
        write_group(tmp_path, "one", "other"), None, None, settings_of("accuracy.first_per_task=2")
    )
    lengths = {question.id: exam.generation(question).max_tokens for question in exam.questions}
    assert lengths == {0: 40, 1: 40, 3: 90, 4: 90}

    run = RunFolder(tmp_path / "run")
    run.save_question_set("stored", exam)
    assert run.question_set("stored") == exam
    score = scorer_for(run.question_set("stored"))
    for question in exam.questions:
        assert score(question, Completion(f"They make {question.target}")).correct == {"strict-match": True}


def test_a_group_with_unlike_filters_is_refused(tmp_path):
    write_task(tmp_path, "one")
    write_task(tmp_path, "other", filter_name="loose")
    with pytest.raises(UsageError, match="different filters"):
        build_question_set(write_group(tmp_path, "one", "other"), None, None, AccuracySettings())


def test_lm_evals_groups_are_found_by_name():
    assert task_name("MMLU_pro") == "mmlu_pro"


@pytest.mark.parametrize(
    ("lines", "own", "tokens"),
    [
        (["platform=cpu"], {}, 128),
        (["platform=gpu"], {}, 256),
        (["platform=cpu", "accuracy=standard"], {}, 256),
        (["platform=cpu"], {"max_gen_toks": 1024}, 1024),
        (["accuracy.gen_kwargs.max_tokens=70"], {"max_gen_toks": 1024}, 70),
        (["accuracy.gen_kwargs={max_gen_toks: 70}", "accuracy.max_tokens=9"], {"max_gen_toks": 1024}, 9),
    ],
)
def test_whose_length_holds_in_a_sweep(tmp_path, lines, own, tokens):
    exam, _ = build_question_set(str(write_task(tmp_path, **own)), None, 1, settings_of(*lines))
    assert exam.max_tokens == tokens


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["accuracy.max_tokens=4096", "engine.max_model_len=2048"], ["accuracy.max_tokens", "engine.max_model_len"]),
        (["accuracy.chat_template_args.enable_thinking=false"], ["needs apply_chat_template"]),
        (["accuracy=chat", "transformers_reference=true"], ["applies no chat template"]),
    ],
)
def test_a_dry_run_refuses_what_could_not_be_asked(cli, lines, words):
    code, _, error = cli("sweep", "--dry-run", "platform=cpu", f"dataset={BUILTIN}", *lines)
    assert code == 2
    assert all(word in error for word in words)


def test_a_chat_is_named_and_pairs_only_with_the_same_chat(tmp_path):
    task = str(write_task(tmp_path))
    lines = ["accuracy=chat", "accuracy.system_instruction=Add, then stop."]
    plain, _ = build_question_set(task, None, 1, settings_of(*lines))
    terse, _ = build_question_set(task, None, 1, settings_of(*lines, "accuracy.chat_template_args.Think=false"))
    assert json.loads(terse.questions[0].prompt)[0] == {"role": "system", "content": "Add, then stop."}
    assert terse.manner == ["chat template", "shots as turns", "a system prompt", "Think=False"]
    assert protocol_differences(plain, terse) == ["chat_template_args ({} and {'Think': False})"]


@pytest.fixture
def tiny_gsm8k(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"question": f"T{n}?", "answer": f"#### {n}"} for n in range(4)])
    write_jsonl(tmp_path / "test.jsonl", [{"question": "Q?", "answer": "So.\n#### 1,200"}])
    return tmp_path


@pytest.mark.parametrize("prefix", ["", " <think>\n\n</think>\n"])
@pytest.mark.parametrize("chat", [False, True])
def test_vllms_prompt(tiny_gsm8k, prefix, chat):
    settings = AccuracySettings(shots=2, gen_prefix=prefix, apply_chat_template=chat, fewshot_as_multiturn=False)
    exam, _ = build_question_set(VLLM_GSM8K, tiny_gsm8k, None, settings)
    shots = f"Question: T0?\nAnswer:{prefix} #### 0\n\nQuestion: T1?\nAnswer:{prefix} #### 1\n\n"
    text = f"{shots}Question: Q?\nAnswer:{prefix}"
    assert exam.questions[0].prompt == (json.dumps([{"role": "user", "content": text}]) if chat else text)
    assert exam.stop == ("Question", "Assistant:", "<|separator|>")


def test_vllm_scores_the_last_run_of_digits(tiny_gsm8k):
    exam, _ = build_question_set(VLLM_GSM8K, tiny_gsm8k, None, AccuracySettings(shots=0))
    score = scorer_for(exam)
    right = {"3, so $1,200.": True, "-1200": True, "1200.00": False, "01200": False, "none": False}
    assert {text: score(exam.questions[0], Completion(text)).correct[VLLM_FILTER] for text in right} == right
