"""Finds and loads an lm-eval task, group or tag, by its name or its YAML file."""

import fnmatch
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.settings import BUILTIN, GSM8K, VLLM_GSM8K
from harness.util.errors import UsageError, unknown
from harness.util.yaml_file import YAML_SUFFIXES, read_yaml

METRIC = "exact_match"
# A name is declared under one of these keys, or as an item of a list of tags.
DECLARATION = rb"""^(?:["']?(?:task|group|tag)["']?:|\s*-)\s*["']?(%b)["']?\s*(?:#.*)?$"""


def tasks_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return Path(spec.origin).with_name("tasks")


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
