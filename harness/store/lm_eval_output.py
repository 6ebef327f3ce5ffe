"""lm-eval's `--output_path`: each task's sample file, and the groups that its results name."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from harness.store.lm_eval_samples import some
from harness.util.errors import UsageError
from harness.util.files import read_lines, read_text

MAX_RESULTS_BYTES = 64 * 2**20
STAMP = r"(?P<stamp>\d{4}-\d\d-\d\dT[\d.:_-]+)"
SAMPLES = re.compile(rf"samples_(?P<task>.+)_{STAMP}\.jsonl?", re.IGNORECASE)
RESULTS = re.compile(rf"results\.json|(?!samples_).+_{STAMP}\.json", re.IGNORECASE)


class _Results(BaseModel):
    results: dict[str, dict[str, object]]
    groups: dict[str, object] = {}
    group_subtasks: dict[str, list[str]] = {}
    higher_is_better: dict[str, dict[str, object]] = {}


@dataclass
class Output:
    files: dict[str, Path] = field(default_factory=dict)  # By task.
    groups: dict[str, list[str]] = field(default_factory=dict)  # Each one's tasks and inner groups.
    lower_is_better: set[tuple[str, str]] = field(default_factory=set)  # Task and metric.
    results: list[Path] = field(default_factory=list)


def _add_file(output: Output, task: str, path: Path) -> None:
    if (other := output.files.setdefault(task, path)) != path:
        raise UsageError(f"{task} was run twice, in {other} and {path}; name the results_*.json of the run to compare")


def _add_results(output: Output, path: Path) -> None:
    try:
        results = _Results.model_validate_json(read_text(path, MAX_RESULTS_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: not lm-eval's results ({some(first['loc'])} {first['msg']})") from error
    output.results.append(path)
    output.groups |= {group: members for group, members in results.group_subtasks.items() if members}
    for task, directions in results.higher_is_better.items():
        output.lower_is_better |= {(task, metric.lower()) for metric, higher in directions.items() if higher is False}
    scored = {task for task, scores in results.results.items() if scores.keys() - {"alias", "name"}}
    named = scored.union(*results.group_subtasks.values())
    tasks = sorted(named - output.groups.keys() - results.groups.keys(), key=len, reverse=True)
    if path.name.lower() == "results.json":  # Up to 0.4.2, a sample file is named <model_args>_<task>.jsonl.
        for samples in sorted(path.parent.glob("*.jsonl")):
            if owners := [task for task in tasks if samples.stem.endswith(f"_{task}")]:
                _add_file(output, owners[0], samples)
    if lacking := sorted(set(tasks) - output.files.keys()):
        raise UsageError(f"{path}: no sample file for {some(lacking)}; run lm_eval with --log_samples")


def _read(paths: list[Path]) -> Output:
    output = Output()
    for path in paths:
        if match := SAMPLES.fullmatch(path.name):
            _add_file(output, match["task"], path)
    for path in paths:
        if RESULTS.fullmatch(path.name):
            _add_results(output, path)
    return output


def _own_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*")) if SAMPLES.fullmatch(path.name) or RESULTS.fullmatch(path.name)]


def _holds_samples(path: Path) -> bool:
    _, line = next(read_lines(path), (0, ""))
    return line.startswith("[") or '"doc_id"' in line


def find_output(path: Path) -> Output | None:
    """From a model's folder, the folder above it, or one run's results file. None for anything else."""
    if not path.is_dir():
        match = RESULTS.fullmatch(path.name)
        if not match or _holds_samples(path):
            return None
        same_run = f"_{match['stamp']}.json"
        return _read([path, *(other for other in _own_files(path.parent) if other != path and same_run in other.name)])
    if (path / "run.json").exists():
        return None
    if own := _own_files(path):
        return _read(own)
    models = [folder for folder in sorted(path.iterdir()) if folder.is_dir() and _own_files(folder)]
    if len(models) > 1:
        raise UsageError(f"{path} holds several models; name one: {some(models)}")
    return _read(_own_files(models[0])) if models else None
