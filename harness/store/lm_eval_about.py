"""What lm-eval's results file says about a run, beside its scores. Any of it may be missing."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.store.lm_eval_output import MAX_RESULTS_BYTES, SAMPLES, Output
from harness.util.credentials import BLANK, blank, is_secret
from harness.util.errors import UsageError
from harness.util.files import find_file, parse_json, read_text

# Lines of torch's description of the machine, which lm-eval stores as pretty_env_info.
MACHINE_LINES = {
    "GPU": re.compile(r"^(?:GPU models and configuration:\s*)?GPU 0: (.+)", re.MULTILINE),
    "CPU": re.compile(r"^Model name: *(.+)", re.MULTILINE),
    "torch": re.compile(r"^PyTorch version: *(.+)", re.MULTILINE),
}


@dataclass(frozen=True)
class TaskFacts:
    name: str
    version: str | None = None
    shots: str | None = None


@dataclass
class About:
    """`tasks` are keyed as the verdicts are, and `setup` by the words that a table shows."""

    tasks: dict[str, TaskFacts] = field(default_factory=dict)
    setup: dict[str, str] = field(default_factory=dict)


def _section(results: dict[str, Any], key: str) -> dict[str, Any]:
    section = results.get(key)
    return section if isinstance(section, dict) else {}


def _stated(value: object) -> str | None:
    return None if value in (None, "") else str(value)


def _model_args(arguments: object) -> str | None:
    """lm-eval stores them as they were given, with any key."""
    if isinstance(arguments, dict):
        arguments = ",".join(f"{name}={value}" for name, value in arguments.items())
    if not isinstance(arguments, str):
        return None
    shown = []
    for argument in arguments.split(","):
        name, _, value = argument.partition("=")
        is_private = "://" in value or is_secret(name.strip(), value)
        shown.append(f"{name}={BLANK}" if is_private else argument)
    return blank(",".join(shown))


def _setup(results: dict[str, Any]) -> dict[str, str]:
    """Its `git_hash` is left out: that is of whichever folder lm-eval was started in."""
    config = _section(results, "config")
    facts = {
        "model": _stated(results.get("model_name")),
        "--model": _stated(config.get("model")),
        "--model_args": _model_args(config.get("model_args")),
        "lm-eval": _stated(results.get("lm_eval_version")),
    }
    for name, line in MACHINE_LINES.items():
        if match := line.search(str(results.get("pretty_env_info"))):
            facts[f"{name}, where lm-eval ran"] = match[1]
    return {name: value for name, value in facts.items() if value}


def _add(about: About, path: Path) -> None:
    results = None
    with suppress(UsageError, ValueError):  # The verdict does not rest on this file.
        results = parse_json(read_text(path, MAX_RESULTS_BYTES))
    if not isinstance(results, dict):
        return
    versions = _section(results, "versions")
    shots = _section(results, "n-shot")
    for task in _section(results, "results"):
        about.tasks[task] = TaskFacts(task, _stated(versions.get(task)), _stated(shots.get(task)))
    for name, value in _setup(results).items():
        if value not in about.setup.setdefault(name, value):
            about.setup[name] += f"; {value}"


def about_output(output: Output) -> About:
    about = About()
    for path in output.results:
        _add(about, path)
    return about


def about_samples(path: Path, verdict_name: str) -> About:
    """From the results file of the same run, if that lies beside the samples."""
    about = About()
    if match := SAMPLES.fullmatch(path.name):
        _add(about, find_file(path.parent, f"results_{match['stamp']}.json"))
        about.tasks = {verdict_name: about.tasks.get(match["task"], TaskFacts(match["task"]))}
    return about
