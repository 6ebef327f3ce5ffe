"""Has lm-eval's own tasks write the prompts and score the answers. Our client only carries them.

lm-eval takes seconds to import, so it is imported only after the user's files have been read.
"""

import io
import json
import logging
import random
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.evidence import Completion, Question, QuestionSet, Sample
from harness.core.settings import BUILTIN, GSM8K, OWN_DATASETS, VLLM_GSM8K, AccuracySettings
from harness.evals import problems
from harness.evals.generation import generation_of
from harness.evals.gsm8k import gsm8k_task, read_folder, vllm_gsm8k_task
from harness.evals.task_lookup import METRIC, load_tasks, task_name
from harness.util.errors import UsageError
from harness.util.files import digest

FEWSHOT_SEED = 1234  # The lm_eval command's default.

logging.getLogger("lm_eval").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Scorer:
    """Scores an answer by its question's subtask, or else by the only task."""

    tasks: Mapping[str, Any]

    def __call__(self, question: Question, completion: Completion) -> Sample:
        from lm_eval.api.instance import Instance

        prompt_hash = digest(question.prompt)
        if completion.error:
            return Sample(question.id, prompt_hash, completion)
        task = self.tasks.get(question.subtask, next(iter(self.tasks.values())))
        instance = Instance("generate_until", question.doc, (question.prompt,), 0, resps=[completion.text])
        for ensemble in task._filters:
            ensemble.apply([instance])
        correct = {}
        extracted = {}
        for filter_name, answer in instance.filtered_resps.items():
            correct[filter_name] = bool(task.process_results(question.doc, [answer])[METRIC])
            extracted[filter_name] = str(answer)
        return Sample(question.id, prompt_hash, completion, correct, extracted)


def check_dataset(dataset: str, folder: Path | None, shots: int | None = None) -> None:
    """Refuses what `build_question_set` would, as far as that shows without importing lm-eval."""
    if dataset not in OWN_DATASETS:
        task_name(dataset)
    elif dataset == BUILTIN:
        _check_shots(BUILTIN, len(problems.generate()["train"]), shots or 0)
    elif folder:
        _check_shots(GSM8K, len(read_folder(folder)["train"]), shots or 0)


def check_protocol(dataset: str, settings: AccuracySettings) -> None:
    """Refuses a setting that would have no effect."""
    if not settings.apply_chat_template:
        for name in ("fewshot_as_multiturn", "chat_template_args"):
            if getattr(settings, name):
                raise UsageError(f"{name} needs apply_chat_template")
    if settings.gen_prefix and dataset != VLLM_GSM8K:
        raise UsageError(f"gen_prefix is for dataset={VLLM_GSM8K}; an lm-eval task sets its own in its YAML file")


def _check_shots(name: str, examples: int, shots: int) -> None:
    if shots > examples:
        raise UsageError(f"{name} has {examples} examples, too few for {shots} shots")


def _load(dataset: str, folder: Path | None, gen_prefix: str = "") -> tuple[str, dict[str, Any]]:
    """Returns the dataset's name, and its tasks by theirs."""
    if dataset == VLLM_GSM8K:
        return dataset, {dataset: vllm_gsm8k_task(read_folder(folder) if folder else None, gen_prefix)}
    if dataset in (GSM8K, "auto"):
        return GSM8K, {GSM8K: gsm8k_task(read_folder(folder) if folder else None)}
    if dataset == BUILTIN:
        return BUILTIN, {BUILTIN: gsm8k_task(problems.generate())}
    return task_name(dataset), load_tasks(dataset)


def _messages_as_json(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Takes the place of a chat template, which the server applies."""
    return json.dumps(messages, ensure_ascii=False)


def _build_requests(name: str, task: Any, wanted: Sequence[int], settings: AccuracySettings) -> dict[int, Any]:
    """Builds lm-eval's request for each of the documents in `wanted`, which is sorted."""
    shots = task.config.num_fewshot or 0
    task.set_fewshot_seed(FEWSHOT_SEED)
    if shots:
        _check_shots(name, len(task.fewshot_docs()), shots)
    if settings.shared_shots and shots:
        from lm_eval.api.samplers import FirstNSampler

        task.sampler = FirstNSampler(list(task.fewshot_docs()))
    # Random shots depend on every earlier question, so those prompts are built too.
    built = list(wanted) if settings.shared_shots else list(range(wanted[-1] + 1))
    task.build_all_requests(
        samples=built if settings.shared_shots else None,
        limit=None if settings.shared_shots else len(built),
        system_instruction=settings.system_instruction,
        apply_chat_template=settings.apply_chat_template,
        fewshot_as_multiturn=settings.multiturn,
        chat_template=_messages_as_json if settings.apply_chat_template else None,
    )
    return dict(zip(built, task.instances, strict=True))


def _questions(tasks: Mapping[str, Any], limit: int | None, settings: AccuracySettings) -> tuple[Question, ...]:
    """Draws questions in a seeded order across all tasks. Ids run on from one task to the next."""
    places: dict[int, tuple[str, int]] = {}  # By id: the task, and the document's index there.
    first_id = 0
    for name, task in tasks.items():
        documents = len(task.eval_docs)
        for index in range(documents)[: settings.first_per_task]:
            places[first_id + index] = (name, index)
        first_id += documents
    order = random.Random(settings.seed).sample(list(places), len(places))[:limit]

    questions = {}
    for name, task in tasks.items():
        ids = {places[question_id][1]: question_id for question_id in order if places[question_id][0] == name}
        requests = _build_requests(name, task, sorted(ids), settings) if ids else {}
        subtask = name if len(tasks) > 1 else ""
        for index, question_id in ids.items():
            doc = requests[index].doc
            prompt = requests[index].args[0]
            text = str(task.doc_to_text(doc))
            questions[question_id] = Question(question_id, prompt, text, str(task.doc_to_target(doc)), doc, subtask)
    return tuple(questions[question_id] for question_id in order)


def build_question_set(
    dataset: str, folder: Path | None, limit: int | None, settings: AccuracySettings
) -> tuple[QuestionSet, Scorer]:
    """Has lm-eval write the prompts of a dataset, and returns them with its scorer."""
    check_protocol(dataset, settings)
    generations = {}
    with redirect_stderr(io.StringIO()):
        name, tasks = _load(dataset, folder, settings.gen_prefix or "")
        for subtask, task in tasks.items():
            generations[subtask] = generation_of(subtask, task.config.generation_kwargs or {}, settings)
            if settings.shots is not None:
                task.set_config("num_fewshot", settings.shots)
        questions = _questions(tasks, limit, settings)
    if not questions:
        raise UsageError(f"dataset={name} holds no questions")
    longest = max(generations.values(), key=lambda generation: generation.max_tokens)
    question_set = QuestionSet(
        dataset=name,
        task=GSM8K if name == BUILTIN else name,
        shots=max(task.config.num_fewshot or 0 for task in tasks.values()),
        shared_shots=settings.shared_shots,
        seed=settings.seed,
        min_tokens=settings.min_tokens,
        max_tokens=longest.max_tokens,
        stop=longest.stop,
        questions=questions,
        task_version=", ".join(sorted({str(task.VERSION) for task in tasks.values()})),
        sampling=longest.sampling,
        subtasks={subtask: generation for subtask, generation in generations.items() if generation != longest},
        apply_chat_template=settings.apply_chat_template,
        fewshot_as_multiturn=settings.multiturn,
        system_instruction=settings.system_instruction or None,
        chat_template_args=dict(settings.chat_template_args),
        think_end_token=settings.think_end_token or None,
        gen_prefix=settings.gen_prefix or None,
    )
    return question_set, Scorer(tasks)


def scorer_for(question_set: QuestionSet) -> Scorer:
    """Builds the scorer of a stored question set. gsm8k's needs no data beyond those questions."""
    docs = [question.doc for question in question_set.questions]
    splits = {"train": docs, "test": docs}
    with redirect_stderr(io.StringIO()):
        if question_set.task == GSM8K:
            return Scorer({GSM8K: gsm8k_task(splits)})
        if question_set.task == VLLM_GSM8K:
            return Scorer({VLLM_GSM8K: vllm_gsm8k_task(splits)})
        return Scorer(load_tasks(question_set.task))
