"""Reads lm-eval's `--output_path`: each task's sample file, and what the results file says of the run."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from harness.store.lm_eval_samples import some
from harness.util.credentials import BLANK, blank, is_secret
from harness.util.errors import UsageError
from harness.util.files import find_file, read_lines, read_text

MAX_RESULTS_BYTES = 64 * 2**20
STAMP = r"(?P<stamp>\d{4}-\d\d-\d\dT[\d.:_-]+)"
SAMPLES = re.compile(rf"samples_(?P<task>.+)_{STAMP}\.jsonl?", re.IGNORECASE)
RESULTS = re.compile(rf"results\.json|(?!samples_).+_{STAMP}\.json", re.IGNORECASE)
# Lines of torch's description of the machine, which lm-eval stores as pretty_env_info.
MACHINE_LINES = {
    "GPU": re.compile(r"^(?:GPU models and configuration:\s*)?GPU 0: (.+)", re.MULTILINE),
    "CPU": re.compile(r"^Model name: *(.+)", re.MULTILINE),
    "torch": re.compile(r"^PyTorch version: *(.+)", re.MULTILINE),
}


class _Results(BaseModel, extra="allow"):
    """Validates what a verdict rests on. The other fields are only shown, and may be anything."""

    results: dict[str, dict[str, object]]
    groups: dict[str, object] = {}
    group_subtasks: dict[str, list[str]] = {}
    higher_is_better: dict[str, dict[str, object]] = {}

    def stated(self, *keys: str) -> object:
        value: object = self.model_extra
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def text(self, *keys: str) -> str | None:
        value = self.stated(*keys)
        return None if value in (None, "") else str(value)


@dataclass(frozen=True)
class TaskFacts:
    name: str
    version: str | None = None
    shots: str | None = None


@dataclass
class About:
    """Describes a run. `tasks` are keyed as the verdicts are, and `setup` by the words that a table shows."""

    tasks: dict[str, TaskFacts] = field(default_factory=dict)
    setup: dict[str, str] = field(default_factory=dict)


@dataclass
class Output:
    files: dict[str, Path] = field(default_factory=dict)  # By task.
    groups: dict[str, list[str]] = field(default_factory=dict)  # Each one's tasks and inner groups.
    lower_is_better: set[tuple[str, str]] = field(default_factory=set)  # Task and metric.
    about: About = field(default_factory=About)


def _read_results(path: Path) -> _Results:
    try:
        return _Results.model_validate_json(read_text(path, MAX_RESULTS_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: not lm-eval's results ({some(first['loc'])} {first['msg']})") from error


def _model_args(arguments: object) -> str | None:
    """Blanks the keys and URLs that lm-eval stores as they were given."""
    if isinstance(arguments, dict):
        arguments = ",".join(f"{name}={value}" for name, value in arguments.items())
    if not isinstance(arguments, str):
        return None
    shown = []
    for argument in arguments.split(","):
        name, _, value = argument.partition("=")
        if "://" in value or is_secret(name.strip(), value):
            argument = f"{name}={BLANK}"
        shown.append(argument)
    return blank(",".join(shown))


def _describe(about: About, results: _Results) -> None:
    """Adds the run's facts. Its `git_hash` is left out: that is of whichever folder lm-eval ran in."""
    for task in results.results:
        about.tasks[task] = TaskFacts(task, results.text("versions", task), results.text("n-shot", task))
    facts = {
        "model": results.text("model_name"),
        "--model": results.text("config", "model"),
        "--model_args": _model_args(results.stated("config", "model_args")),
        "lm-eval": results.text("lm_eval_version"),
    }
    for name, line in MACHINE_LINES.items():
        if match := line.search(results.text("pretty_env_info") or ""):
            facts[f"{name}, where lm-eval ran"] = match[1]
    for name, value in facts.items():
        if value and value not in about.setup.setdefault(name, value):
            about.setup[name] += f"; {value}"


def about_samples(path: Path, verdict_name: str) -> About:
    """Describes a lone sample file, by the results file of its run if that lies beside it."""
    about = About()
    if match := SAMPLES.fullmatch(path.name):
        with suppress(UsageError):  # The verdict does not rest on that file.
            _describe(about, _read_results(find_file(path.parent, f"results_{match['stamp']}.json")))
        about.tasks = {verdict_name: about.tasks.get(match["task"], TaskFacts(match["task"]))}
    return about


def _add_file(output: Output, task: str, path: Path) -> None:
    other = output.files.setdefault(task, path)
    if other != path:
        raise UsageError(f"{task} was run twice, in {other} and {path}; name the results_*.json of one run")


def _add_results(output: Output, path: Path) -> None:
    results = _read_results(path)
    _describe(output.about, results)
    named = {task for task, scores in results.results.items() if scores.keys() - {"alias", "name"}}
    for group, members in results.group_subtasks.items():
        if members:
            output.groups[group] = members
            named.update(members)
    for task, directions in results.higher_is_better.items():
        for metric, is_higher in directions.items():
            if is_higher is False:
                output.lower_is_better.add((task, metric.lower()))
    tasks = named - output.groups.keys() - results.groups.keys()
    if path.name.lower() == "results.json":  # Up to 0.4.2, samples lie in <model_args>_<task>.jsonl.
        for samples in sorted(path.parent.glob("*.jsonl")):
            if owners := [task for task in tasks if samples.stem.endswith(f"_{task}")]:
                _add_file(output, max(owners, key=len), samples)
    if lacking := sorted(tasks - output.files.keys()):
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
    paths = sorted(folder.glob("*"))
    return [path for path in paths if SAMPLES.fullmatch(path.name) or RESULTS.fullmatch(path.name)]


def _holds_samples(path: Path) -> bool:
    _, line = next(read_lines(path), (0, ""))
    return line.startswith("[") or '"doc_id"' in line


def find_output(path: Path) -> Output | None:
    """Reads a model's folder, the folder above it, or one run's results file. Anything else gives None."""
    if not path.is_dir():
        match = RESULTS.fullmatch(path.name)
        if not match or _holds_samples(path):
            return None
        same_run = {other for other in _own_files(path.parent) if f"_{match['stamp']}.json" in other.name}
        return _read(sorted({path, *same_run}))
    if (path / "run.json").exists():
        return None
    if own := _own_files(path):
        return _read(own)
    models = [folder for folder in sorted(path.glob("*/")) if _own_files(folder)]
    if len(models) > 1:
        raise UsageError(f"{path} holds several models; name one: {some(models)}")
    return _read(_own_files(models[0])) if models else None
