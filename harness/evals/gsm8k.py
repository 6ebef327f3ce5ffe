"""Reads gsm8k, and builds the two tasks that ask it: lm-eval's, and that of vLLM's own test."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.core.settings import BUILTIN
from harness.evals.task_lookup import tasks_folder
from harness.util.errors import UsageError
from harness.util.files import find_file, read_jsonl

MAX_SPLIT_LINES = 100_000
MAX_FIELD_CHARS = 1_000_000
VLLM_STOPS = ("Question", "Assistant:", "<|separator|>")
VLLM_FILTER = "last-number"
NO_NUMBER = "[invalid]"

Splits = Mapping[str, list[dict[str, Any]]]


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
