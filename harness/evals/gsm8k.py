"""Builds the two tasks that ask gsm8k: lm-eval's, and that of vLLM's own test.

It also generates word problems in gsm8k's format, for a machine without the data. They are not gsm8k.
"""

import random
import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.settings import BUILTIN
from harness.util.errors import UsageError
from harness.util.files import find_file, read_jsonl

MAX_SPLIT_LINES = 100_000
MAX_FIELD_CHARS = 1_000_000
VLLM_STOPS = ("Question", "Assistant:", "<|separator|>")
VLLM_FILTER = "last-number"
NO_NUMBER = "[invalid]"

Splits = Mapping[str, list[dict[str, Any]]]

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivo", "June")
THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "tickets")


def tasks_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return Path(spec.origin).with_name("tasks")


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


def read_folder(folder: Path) -> Splits:
    if not folder.is_dir():
        raise UsageError(f"{folder}: no such folder (from gsm8k_dir or GSM8K_DIR)")
    return {split: read_split(find_file(folder, f"{split}.jsonl")) for split in ("train", "test")}


def gsm8k_task(splits: Splits | None, **changes: Any) -> Any:
    """Builds lm-eval's task with `changes` to its config. Without `splits`, it downloads the data."""
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    config = load_yaml(tasks_folder() / "gsm8k" / "gsm8k.yaml") | changes
    if splits:
        data = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
        return ConfigurableTask(config=config | {"custom_dataset": lambda **_: data})
    try:
        return ConfigurableTask(config=config)
    except Exception as error:
        raise UsageError(
            f"gsm8k cannot be loaded from the hub ({type(error).__name__}). Set GSM8K_DIR or gsm8k_dir to a "
            f"folder with train.jsonl and test.jsonl, or ask for generated problems with dataset={BUILTIN}"
        ) from error


def last_number(text: str) -> str:
    """Reads the last run of digits as vLLM does: as a Python literal, in which 007 is no number."""
    runs = re.findall(r"\d+", text.replace(",", ""))
    if not runs or not re.fullmatch("0+|[1-9][0-9]*", runs[-1]):
        return NO_NUMBER
    return runs[-1].lstrip("0") or "0"


def _last_numbers(responses: Iterable[list[str]], _docs: object) -> list[str]:
    return [last_number(response) for (response,) in responses]


def _score_number(doc: dict[str, str], numbers: list[str]) -> dict[str, bool]:
    return {"exact_match": numbers[0] != NO_NUMBER and numbers[0] == last_number(doc["answer"])}


def vllm_gsm8k_task(splits: Splits | None, gen_prefix: str = "") -> Any:
    """Builds a task whose shots are the first training examples, and that scores the last number."""
    return gsm8k_task(
        splits,
        doc_to_text=lambda doc: f"Question: {doc['question']}\nAnswer:{gen_prefix}",
        fewshot_config={"sampler": "first_n"},
        generation_kwargs={"until": list(VLLM_STOPS)},
        filter_list=[{"name": VLLM_FILTER, "filter": [{"function": "custom", "filter_fn": _last_numbers}]}],
        process_results=_score_number,
    )


def _problem(rng: random.Random) -> dict[str, str]:
    name, things = rng.choice(NAMES), rng.choice(THINGS)
    a, b, c = rng.randint(6, 20), rng.randint(2, 9), rng.randint(2, 5)
    stories = [
        (f"has {a} {things} and finds {b} more", [(a, "+", b, a + b)]),
        (f"has {a} {things} and gives {c} away", [(a, "-", c, a - c)]),
        (f"has {c} boxes with {b} {things} in each", [(c, "*", b, c * b)]),
        (f"has {a} {things}, buys {b} and loses {c}", [(a, "+", b, a + b), (a + b, "-", c, a + b - c)]),
        (f"has {c} bags of {b} {things} and {a} loose ones", [(c, "*", b, c * b), (c * b, "+", a, c * b + a)]),
    ]
    story, steps = rng.choice(stories)
    lines = [f"That makes {x} {op} {y} = <<{x}{op}{y}={z}>>{z} {things}." for x, op, y, z in steps]
    return {
        "question": f"{name} {story}. How many {things} does {name} have now?",
        "answer": "\n".join([*lines, f"#### {steps[-1][-1]}"]),
    }


def generate_problems() -> dict[str, list[dict[str, str]]]:
    rng = random.Random(0)
    by_question = {}
    for _ in range(2000):
        problem = _problem(rng)
        by_question[problem["question"]] = problem
    distinct = list(by_question.values())
    return {"train": distinct[:200], "test": distinct[200:1200]}
