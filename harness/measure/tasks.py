"""lm-eval's own tasks: they write the prompts and score the answers. Our client only carries them.

lm-eval takes seconds to import, so it is imported only after the user's files have been read.
"""

import io
import logging
import os
import random
import re
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.evidence import Completion, Question, QuestionSet, Sample
from harness.core.settings import BUILTIN, GSM8K, AccuracySettings
from harness.measure import problems
from harness.util.errors import UsageError, unknown
from harness.util.files import digest, find_file, read_jsonl
from harness.util.yaml_file import YAML_SUFFIXES, compose_yaml

FEWSHOT_SEED = 1234  # The lm_eval command's default.
METRIC = "exact_match"
MAX_SPLIT_LINES = 100_000
MAX_FIELD_CHARS = 1_000_000

Splits = Mapping[str, list[dict[str, Any]]]

logging.getLogger("lm_eval").setLevel(logging.ERROR)


class DataUnreachable(UsageError):
    pass


@dataclass(frozen=True)
class Scorer:
    task: Any

    def __call__(self, question: Question, completion: Completion) -> Sample:
        from lm_eval.api.instance import Instance

        prompt_hash = digest(question.prompt)
        if completion.error:
            return Sample(question.id, prompt_hash, completion)
        instance = Instance("generate_until", question.doc, (question.prompt,), 0, resps=[completion.text])
        for ensemble in self.task._filters:
            ensemble.apply([instance])
        correct = {}
        extracted = {}
        for filter_name, answer in instance.filtered_resps.items():
            correct[filter_name] = bool(self.task.process_results(question.doc, [answer])[METRIC])
            extracted[filter_name] = str(answer)
        return Sample(question.id, prompt_hash, completion, correct, extracted)


def read_split(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, row in read_jsonl(path, MAX_SPLIT_LINES):
        if not all(isinstance(row.get(key), str) and row[key].strip() for key in ("question", "answer")):
            raise UsageError(f"{path}, line {number}: needs the text fields 'question' and 'answer'")
        for key in ("question", "answer"):
            if len(row[key]) > MAX_FIELD_CHARS:
                raise UsageError(f"{path}, line {number}: {key} is over the limit of {MAX_FIELD_CHARS:,} characters")
            if not row[key].isascii() and re.search("[\ud800-\udfff]", row[key]):
                raise UsageError(f"{path}, line {number}: {key} holds half of a surrogate pair")
        rows.append({"question": row["question"], "answer": row["answer"]})
    if not rows:
        raise UsageError(f"{path}: holds no questions")
    return rows


def _read_folder(folder: Path) -> Splits:
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder (from gsm8k_dir or GSM8K_DIR)")
    return {split: read_split(find_file(folder, f"{split}.jsonl")) for split in ("train", "test")}


def _tasks_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return Path(spec.origin).with_name("tasks")


@cache
def _task_name(dataset: str) -> str:
    """lm-eval's spelling of a task. Its own index takes far longer than this search of its files."""
    if dataset.lower().endswith(YAML_SUFFIXES):
        path = Path(dataset).expanduser()
        compose_yaml(path)
        return str(path)
    wanted = dataset.lower().encode(errors="replace")
    declared = re.compile(rb"""^["']?task["']?:\s*["']?(%b)["']?\s*(?:#.*)?$""" % re.escape(wanted), re.I | re.M)
    spellings = []
    for parent, _, names in os.walk(_tasks_folder()):
        for name in (name for name in names if name.endswith("yaml")):
            with open(f"{parent}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                content = file.read()
            if wanted in content.lower() and (match := declared.search(content)):
                spellings.append(match[1].decode())
                if dataset in spellings:
                    return dataset
    if not spellings:
        raise _unknown_dataset(dataset)
    return spellings[0]


def _unknown_dataset(name: str) -> UsageError:
    return unknown("dataset", name, ["auto", GSM8K, BUILTIN, "the name or YAML file of an lm-eval task"])


def check_dataset(dataset: str, folder: Path | None, shots: int | None = None) -> None:
    """Refuses what `build_exam` would, as far as that shows without importing lm-eval."""
    if dataset not in ("auto", GSM8K, BUILTIN):
        _task_name(dataset)
    elif folder or dataset == BUILTIN:
        splits = _read_folder(folder) if folder and dataset != BUILTIN else problems.generate()
        _check_shots(BUILTIN if dataset == BUILTIN else GSM8K, len(splits["train"]), shots or 0)


def _check_shots(name: str, examples: int, shots: int) -> None:
    if shots > examples:
        raise UsageError(f"{name} has {examples} examples, too few for {shots} shots")


def _gsm8k_task(splits: Splits | None) -> Any:
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(_tasks_folder() / "gsm8k" / "gsm8k.yaml")
    if splits:
        data = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
        return ConfigurableTask(config=config | {"custom_dataset": lambda **_: data})
    try:
        return ConfigurableTask(config=config)
    except Exception as error:
        raise DataUnreachable(
            f"gsm8k cannot be loaded from the hub ({type(error).__name__}). Set GSM8K_DIR or gsm8k_dir to a "
            "folder with train.jsonl and test.jsonl"
        ) from error


def _named_task(name: str) -> Any:
    name = _task_name(name)
    is_file = name.lower().endswith(YAML_SUFFIXES)

    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=not is_file)
    if not is_file and name not in manager.all_subtasks:
        raise _unknown_dataset(name)
    try:
        (task,) = manager.load([name])["tasks"].values()
    except Exception as error:
        raise UsageError(f"lm-eval cannot load the task {name}: {error}") from error
    if task.OUTPUT_TYPE != "generate_until" or METRIC not in task._metric_fn_list or task.config.repeats != 1:
        raise UsageError(f"dataset={name}: only tasks that generate one answer and score {METRIC} can be run")
    return task


def _load(dataset: str, folder: Path | None) -> tuple[str, Any]:
    if dataset in (GSM8K, "auto"):
        try:
            return GSM8K, _gsm8k_task(_read_folder(folder) if folder else None)
        except DataUnreachable:
            if dataset == GSM8K:
                raise
    if dataset in (BUILTIN, "auto"):
        return BUILTIN, _gsm8k_task(problems.generate())
    return _task_name(dataset), _named_task(dataset)


def build_exam(
    dataset: str, folder: Path | None, limit: int | None, settings: AccuracySettings
) -> tuple[QuestionSet, Scorer]:
    """`auto` is gsm8k where that can be reached, else the generated problems under their own name."""
    with redirect_stderr(io.StringIO()):
        name, task = _load(dataset, folder)
        if settings.shots is not None:
            task.set_config("num_fewshot", settings.shots)
        shots = task.config.num_fewshot or 0
        task.set_fewshot_seed(FEWSHOT_SEED)
        total = len(task.eval_docs)
        order = random.Random(settings.seed).sample(range(total), total)[:limit]
        if shots:
            _check_shots(name, len(task.fewshot_docs()), shots)
        if settings.shared_shots and shots:
            from lm_eval.api.samplers import FirstNSampler

            task.sampler = FirstNSampler(list(task.fewshot_docs()))
        # Random shots depend on every earlier question, so all prompts are built, whatever the limit.
        built = sorted(order) if settings.shared_shots else list(range(total))
        task.build_all_requests(samples=built if settings.shared_shots else None)
    instances = dict(zip(built, task.instances, strict=True))
    questions = tuple(_question(task, index, instances[index]) for index in order)
    exam = QuestionSet(
        dataset=name,
        task=GSM8K if name == BUILTIN else name,
        shots=shots,
        shared_shots=settings.shared_shots,
        seed=settings.seed,
        min_tokens=settings.min_tokens,
        max_tokens=settings.max_tokens,
        stop=tuple(instances[order[0]].args[1].get("until", ())),
        questions=questions,
        task_version=str(task.VERSION),
    )
    return exam, Scorer(task)


def _question(task: Any, index: int, instance: Any) -> Question:
    doc = instance.doc
    return Question(index, instance.args[0], str(task.doc_to_text(doc)), str(task.doc_to_target(doc)), doc)


def scorer_for(exam: QuestionSet) -> Scorer:
    """The scorer of a stored question set. gsm8k's needs no data beyond those questions."""
    docs = [question.doc for question in exam.questions]
    with redirect_stderr(io.StringIO()):
        return Scorer(_gsm8k_task({"train": docs, "test": docs}) if exam.task == GSM8K else _named_task(exam.task))
