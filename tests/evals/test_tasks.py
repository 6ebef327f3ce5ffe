import json

import datasets
import pytest

from harness.core.evidence import FLEXIBLE, STRICT, Completion
from harness.core.settings import BUILTIN, AccuracySettings
from harness.evals.gsm8k import generate_problems
from harness.evals.tasks import build_question_set, scorer_for
from harness.util.errors import UsageError
from tests.conftest import write_jsonl


@pytest.fixture
def folder(tmp_path):
    for split, rows in generate_problems().items():
        write_jsonl(tmp_path / "data" / f"{split}.jsonl", rows[:30])
    return tmp_path / "data"


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset", refuse)


def exam(folder, limit=5, dataset="gsm8k", **settings):
    return build_question_set(dataset, folder, limit, AccuracySettings(**settings))[0]


def test_a_limit_takes_a_seeded_sample_and_changes_no_prompt(folder):
    assert exam(folder).questions == exam(folder, None).questions[:5]
    assert [q.id for q in exam(folder).questions] not in (
        [0, 1, 2, 3, 4],
        [q.id for q in exam(folder, seed=1).questions],
    )


@pytest.mark.parametrize(("shared", "prefixes"), [(True, 1), (False, 5)])
def test_five_shots_shared_or_not(folder, shared, prefixes):
    questions = exam(folder, shared_shots=shared).questions
    assert {question.prompt.count("####") for question in questions} == {5}
    assert len({question.prompt.removesuffix(question.text) for question in questions}) == prefixes


def test_lm_evals_filters_score_and_a_failure_gets_no_score(folder):
    stored = exam(folder)
    score, question = scorer_for(stored), stored.questions[0]
    number = question.target.split()[-1]
    assert score(question, Completion(f"#### {number}")).correct == {STRICT: True, FLEXIBLE: True}
    assert score(question, Completion(f"It is {number}.")).correct == {STRICT: False, FLEXIBLE: True}
    assert score(question, Completion(error="HTTP 500")).correct == {}


def test_files_as_people_save_them(folder):
    clean = exam(folder)
    text = (folder / "test.jsonl").read_text().replace('"question"', '"Question"')
    (folder / "test.jsonl").unlink()
    (folder / "Test.JSONL").write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert exam(folder) == clean


def test_a_bad_row_is_named(folder):
    write_jsonl(folder / "test.jsonl", [{"question": "a", "answer": "b"}, {"question": "c"}])
    with pytest.raises(UsageError, match=r"test\.jsonl, line 2"):
        exam(folder)


def test_generated_problems_never_take_the_place_of_gsm8k_unasked(no_hub, tmp_path):
    for dataset in ("auto", "gsm8k"):
        with pytest.raises(UsageError, match=f"GSM8K_DIR.*dataset={BUILTIN}"):
            exam(None, dataset=dataset)
    with pytest.raises(UsageError, match="no such folder"):
        exam(tmp_path / "typo", dataset="auto")


def test_another_generation_task(folder, tmp_path):
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "test.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "Q: {{question}}",
        "doc_to_target": "yes",
        "generation_kwargs": {"until": ["."]},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    built, score = build_question_set(str(tmp_path / "mine.yaml"), None, 2, AccuracySettings())
    assert (built.stop, built.shots) == ((".",), 0)
    assert score(built.questions[0], Completion("yes")).correct == {"none": True}
