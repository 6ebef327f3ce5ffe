"""lm-eval's own tasks: they write the prompts and score the answers. Our client only carries them."""

import io
import logging
import random
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.api.instance import Instance
from lm_eval.api.samplers import FirstNSampler
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from harness.errors import UsageError, unknown
from harness.evidence import Completion, Exam, Question, Sample
from harness.files import digest, read_jsonl
from harness.measure import problems
from harness.measure.settings import BUILTIN, GSM8K, AccuracySettings

FEWSHOT_SEED = 1234  # The lm_eval command's default.
METRIC = "exact_match"

Splits = Mapping[str, list[dict[str, Any]]]

logging.getLogger("lm_eval").setLevel(logging.ERROR)


class DataUnreachable(UsageError):
    pass


@dataclass(frozen=True)
class Scorer:
    task: Any

    def __call__(self, question: Question, completion: Completion) -> Sample:
        prompt_hash = digest(question.prompt)
        if completion.error:
            return Sample(question.id, prompt_hash, completion)
        instance = Instance("generate_until", question.doc, (question.prompt,), 0, resps=[completion.text])
        for ensemble in self.task._filters:
            ensemble.apply([instance])
        answers = instance.filtered_resps
        correct = {name: bool(self.task.process_results(question.doc, [a])[METRIC]) for name, a in answers.items()}
        return Sample(question.id, prompt_hash, completion, correct, {n: str(a) for n, a in answers.items()})


def read_split(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, row in read_jsonl(path):
        if not all(isinstance(row.get(key), str) and row[key].strip() for key in ("question", "answer")):
            raise UsageError(f"{path}, line {number}: needs the text fields 'question' and 'answer'")
        rows.append({"question": row["question"], "answer": row["answer"]})
    if not rows:
        raise UsageError(f"{path}: holds no questions")
    return rows


def _read_folder(folder: Path) -> Splits:
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder (from gsm8k_dir or GSM8K_DIR)")
    files = {path.name.lower(): path for path in folder.iterdir()}
    return {s: read_split(files.get(f"{s}.jsonl", folder / f"{s}.jsonl")) for s in ("train", "test")}


def _gsm8k_task(splits: Splits | None) -> Any:
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / "gsm8k" / "gsm8k.yaml")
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
    is_file = name.lower().endswith((".yaml", ".yml"))
    manager = lm_eval.tasks.TaskManager(include_defaults=not is_file)
    if not is_file and name not in manager.all_subtasks:
        raise unknown("dataset", name, ["auto", GSM8K, BUILTIN, "the name or YAML file of an lm-eval task"])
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
    return dataset, _named_task(dataset)


def build_exam(dataset: str, folder: Path | None, limit: int | None, settings: AccuracySettings) -> tuple[Exam, Scorer]:
    """`auto` is gsm8k where that can be reached, else the generated problems under their own name."""
    with redirect_stderr(io.StringIO()):
        name, task = _load(dataset, folder)
        if settings.shots is not None:
            task.set_config("num_fewshot", settings.shots)
        shots = task.config.num_fewshot or 0
        task.set_fewshot_seed(FEWSHOT_SEED)
        total = len(task.eval_docs)
        order = random.Random(settings.seed).sample(range(total), total)[:limit]
        if shots and shots > len(task.fewshot_docs()):
            raise UsageError(f"{name} has {len(task.fewshot_docs())} examples, too few for {shots} shots")
        if settings.shared_shots and shots:
            task.sampler = FirstNSampler(list(task.fewshot_docs()))
        # Random shots depend on every earlier question, so all prompts are built, whatever the limit.
        built = sorted(order) if settings.shared_shots else list(range(total))
        task.build_all_requests(samples=built if settings.shared_shots else None)
    instances = dict(zip(built, task.instances, strict=True))
    questions = tuple(_question(task, index, instances[index]) for index in order)
    exam = Exam(
        dataset=name,
        task=GSM8K if name == BUILTIN else name,
        shots=shots,
        shared_shots=settings.shared_shots,
        seed=settings.seed,
        min_tokens=settings.min_tokens,
        max_tokens=settings.max_tokens,
        stop=tuple(instances[order[0]].args[1].get("until", ())),
        questions=questions,
    )
    return exam, Scorer(task)


def _question(task: Any, index: int, instance: Any) -> Question:
    doc = instance.doc
    return Question(index, instance.args[0], str(task.doc_to_text(doc)), str(task.doc_to_target(doc)), doc)


def scorer_for(exam: Exam) -> Scorer:
    """The scorer of a stored exam. gsm8k's needs no data beyond the exam's own."""
    docs = [question.doc for question in exam.questions]
    with redirect_stderr(io.StringIO()):
        return Scorer(_gsm8k_task({"train": docs, "test": docs}) if exam.task == GSM8K else _named_task(exam.task))
