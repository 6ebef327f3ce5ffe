"""Finds lm-eval's tasks, and has them write the prompts and score the answers.

lm-eval takes seconds to import, so it is imported only after the user's files have been read.
"""

import fnmatch
import io
import json
import logging
import os
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.core.evidence import MAX_TOKENS_NAMES, Completion, Generation, Question, QuestionSet, Sample
from harness.core.settings import BUILTIN, GSM8K, OWN_DATASETS, VLLM_GSM8K, AccuracySettings
from harness.evals.gsm8k import generate_problems, gsm8k_task, read_folder, tasks_folder, vllm_gsm8k_task
from harness.util.errors import UsageError, unknown
from harness.util.files import digest
from harness.util.yaml_file import YAML_SUFFIXES, read_yaml

METRIC = "exact_match"
# A name is declared under one of these keys, or as an item of a list of tags.
DECLARATION = rb"""^(?:["']?(?:task|group|tag)["']?:|\s*-)\s*["']?(%b)["']?\s*(?:#.*)?$"""

SAMPLING_SEED = 1234  # What lm-eval sends to a server.
SET_BY_THE_CLIENT = ("model", "prompt", "messages", "stream", "stream_options", "logprobs", "top_logprobs", "echo")
ONE_SEQUENCE = ("n", "best_of", "num_beams", "num_return_sequences")

FEWSHOT_SEED = 1234  # The lm_eval command's default.

logging.getLogger("lm_eval").setLevel(logging.ERROR)


def _unknown_dataset(name: str) -> UsageError:
    others = "the name or YAML file of an lm-eval task or group"
    return unknown("dataset", name, ["auto", GSM8K, VLLM_GSM8K, BUILTIN, others])


@cache
def task_name(dataset: str) -> str:
    """Returns lm-eval's spelling of a task. Its own index takes far longer than this search."""
    if dataset.lower().endswith(YAML_SUFFIXES):
        path = Path(dataset).expanduser()
        read_yaml(path)
        return str(path)
    wanted = dataset.lower().encode(errors="replace")
    declared = re.compile(DECLARATION % re.escape(wanted), re.I | re.M)
    spellings = []
    for parent, _, names in os.walk(tasks_folder()):
        for name in fnmatch.filter(names, "*yaml"):
            with open(f"{parent}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                content = file.read()
            if wanted in content.lower() and (match := declared.search(content)):
                spellings.append(match[1].decode())
                if dataset in spellings:
                    return dataset
    if not spellings:
        raise _unknown_dataset(dataset)
    return spellings[0]


def _load_file(path: Path) -> dict[str, Any]:
    """Loads a task or group file. Members are sought in its folder first, as lm-eval's are slow to index."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import Entry, Kind
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(path, resolve_func=False)
    if not isinstance(config.get("task"), list):
        return TaskManager(include_defaults=False).load([str(path)])["tasks"]
    manager = TaskManager(include_path=path.parent, include_defaults=False)
    members = [member.get("task") if isinstance(member, dict) else member for member in config["task"]]
    if not all(member in manager.all_tasks for member in members):
        manager = TaskManager(include_path=path.parent)
    for member in config["task"]:
        if isinstance(member, str) and member not in manager.all_tasks:
            raise UsageError(f"its member {member} is neither in {path.parent} nor among lm-eval's tasks")
    manager.task_index[str(path)] = Entry(config.get("group", path.stem), Kind.GROUP, path)
    return manager.load([str(path)])["tasks"]


def _check_runnable(dataset: str, tasks: dict[str, Any]) -> None:
    if not tasks:
        raise UsageError(f"dataset={dataset} holds no task")
    filters = {}
    for name, task in tasks.items():
        if task.OUTPUT_TYPE != "generate_until" or METRIC not in task._metric_fn_list or task.config.repeats != 1:
            raise UsageError(
                f"dataset={dataset}: only tasks that generate one answer and score {METRIC} can be run, unlike {name}"
            )
        if getattr(task, "MULTIMODAL", False):
            raise UsageError(f"dataset={dataset}: {name} needs images or audio, and only text is sent")
        filters[frozenset(ensemble.name for ensemble in task._filters)] = name
    if len(filters) > 1:
        names = " and ".join(filters.values())
        raise UsageError(f"dataset={dataset}: {names} have different filters; run each as a dataset of its own")


def load_tasks(dataset: str) -> dict[str, Any]:
    """Loads one task, or all of a group's, by their names."""
    name = task_name(dataset)
    is_file = name.lower().endswith(YAML_SUFFIXES)

    from lm_eval.tasks import TaskManager

    manager = None if is_file else TaskManager()
    if manager and name not in manager.all_tasks:
        raise _unknown_dataset(name)
    try:
        tasks = manager.load([name])["tasks"] if manager else _load_file(Path(name).absolute())
    except Exception as error:
        raise UsageError(f"lm-eval cannot load the task {name}: {error}") from error
    _check_runnable(name, tasks)
    return tasks


def parse_kwargs(text: str, where: str) -> dict[str, Any]:
    """Parses JSON or `a=1,b=2`, the two forms that lm-eval's command line takes."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        if not all("=" in pair for pair in text.split(",") if pair.strip()):
            raise ValueError("an item has no =")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: expected a JSON object or key=value,key=value ({error})") from error

    from lm_eval.utils import simple_parse_args_string

    return {key.strip(): value for key, value in simple_parse_args_string(text).items()}


def _merged(task_kwargs: Mapping[str, Any], user_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Lets the user's value win, also over one that the task gives under another name."""
    kwargs = dict(task_kwargs)
    if any(name in user_kwargs for name in MAX_TOKENS_NAMES):
        for name in MAX_TOKENS_NAMES:
            kwargs.pop(name, None)
    if "temperature" in user_kwargs:
        kwargs.pop("do_sample", None)
    return kwargs | dict(user_kwargs)


def generation_of(task: str, task_kwargs: Mapping[str, Any], settings: AccuracySettings) -> Generation:
    from lm_eval.models.utils import normalize_gen_kwargs

    try:
        kwargs = dict(normalize_gen_kwargs(_merged(task_kwargs, settings.gen_kwargs), settings.default_max_tokens))
        temperature = float(kwargs.pop("temperature", 0))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the generation settings of {task} cannot be read: {error}") from error
    del kwargs["do_sample"]
    stops = [str(stop) for stop in kwargs.pop("until") if stop not in (None, "")]
    own_max_tokens = kwargs.pop("max_gen_toks")
    max_tokens = settings.max_tokens or own_max_tokens
    if max_tokens < max(settings.min_tokens, 1):
        raise UsageError(f"{task}: an answer may have {max_tokens} tokens, and needs {max(settings.min_tokens, 1)}")
    for name in ONE_SEQUENCE:
        if kwargs.pop(name, 1) != 1:
            raise UsageError(f"{task} sets {name}, but only one sequence is generated for a question")
    for name in SET_BY_THE_CLIENT:
        if name in kwargs:
            raise UsageError(f"{task}: {name} is no generation setting; the harness sets it")
    if temperature:
        kwargs = {"temperature": temperature, "seed": SAMPLING_SEED} | kwargs
    sampling = {name: value for name, value in kwargs.items() if value is not None}
    return Generation(max_tokens, tuple(dict.fromkeys(stops)), sampling)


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
        _check_shots(BUILTIN, len(generate_problems()["train"]), shots or 0)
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
        return BUILTIN, {BUILTIN: gsm8k_task(generate_problems())}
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
