"""A diagnosis as data, and as a folder to attach to a bug report."""

import json
import sys
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

from harness.cases import replay
from harness.cases.readme import readme
from harness.client.http import TOP_LOGPROBS
from harness.core.evidence import Completion, Geometry, ProbeBatch
from harness.core.serve_command import ServeCommand
from harness.diagnose.case import Case
from harness.diagnose.search.investigate import Diagnosis
from harness.diagnose.search.locate import SIGNS
from harness.diagnose.search.needs import Experiment
from harness.diagnose.words import in_words
from harness.engine.build import hardware
from harness.engine.launchers import house_env
from harness.evals.probes import TOKENS_BEFORE_PREEMPTION
from harness.plugin import settings
from harness.util.files import digest, write_atomic
from harness.verdict.divergence import Thresholds

FORMAT = 1
REPLAY = Path(replay.__file__)
HOW_TO_REPLAY = (
    "`python replay.py` starts that server and sends the requests in `case.json`. It exits 1 while the bug is "
    "there, 0 once it is gone and 125 if the server will not start, as `git bisect run` expects. A command "
    "with `KVHARNESS_*` variables needs kvharness installed beside vLLM.\n"
)
# They serve the ranking, and tell a reader nothing new.
UNSHOWN_SIGNS = ("several heads", "three requests", "chunked", "foreign", "window edge", "truncated")


def versions(geometry: Geometry, command: ServeCommand) -> dict[str, str | None]:
    return {
        "vllm": geometry.vllm_version,
        "torch": geometry.torch_version,
        "kvharness": version("kvharness"),
        "hardware": hardware("cpu" if settings.PLATFORM in command.env else "gpu"),
    }


def findings(experiments: tuple[Experiment, ...], signs: frozenset[str]) -> dict[str, Any]:
    return {
        "experiments": [asdict(experiment) for experiment in experiments],
        "observations": [phrase for name, phrase in SIGNS.items() if name in signs and name not in UNSHOWN_SIGNS],
    }


def summarise(case: Case, diagnosis: Diagnosis, yardstick: Thresholds) -> dict[str, Any]:
    failure = diagnosis.smallest
    command = case.command(failure.setup)
    wrong_step = failure.wrong[failure.victim]
    expected = yardstick.expected[digest(failure.probe.prompt)].steps[: wrong_step + 1]
    actual = failure.completion.steps[: wrong_step + 1]
    return {
        "status": "regression",
        "injected_fault": command.env.get(settings.FAULT),
        "command": command.shell(),
        "reference": case.reference.shell(),
        "settings": case.needed(failure.setup),
        "needs": diagnosis.needs,
        "requests": failure.requests,
        "minimal": diagnosis.minimal,
        "location": asdict(diagnosis.location),
        "prompt": failure.probe.prompt,
        "expected": "".join(step.token for step in expected),
        "actual": "".join(step.token for step in actual),
        "expected_logprobs": expected[wrong_step].top,
        "actual_logprobs": actual[wrong_step].top,
        "suspects": [asdict(suspect) for suspect in diagnosis.suspects],
        "versions": versions(failure.geometry, command),
        "method": "probes",
        **findings(diagnosis.experiments, diagnosis.signs),
    }


def replay_steps(answer: Completion) -> list[replay.Step]:
    return [(step.token, step.top, token_id) for step, token_id in zip_longest(answer.steps, answer.token_ids)]


def _replayed_batch(batch: ProbeBatch, thresholds: Thresholds) -> dict[str, Any]:
    requests = []
    for probe in batch.probes:
        body = {"prompt": probe.prompt, "max_tokens": probe.max_tokens, "cache_salt": probe.salt, "ignore_eos": True}
        answer = thresholds.expected.get(digest(probe.prompt)) if probe.scored else None
        expected = replay_steps(answer)[: probe.max_tokens] if answer else []
        requests.append({"body": body | {"temperature": 0, "logprobs": TOP_LOGPROBS}, "expected": expected})
    return {"preempt": batch.preempt, "preempt_after_tokens": TOKENS_BEFORE_PREEMPTION, "requests": requests}


def write_bundle(
    folder: Path, case: Case, diagnosis: Diagnosis, yardstick: Thresholds, summary: dict[str, Any]
) -> None:
    command = case.command(diagnosis.smallest.setup)
    command = replace(command, env=house_env(command) | command.env, python=command.python or sys.executable)
    batches = [_replayed_batch(batch, yardstick) for batch in diagnosis.smallest.script]
    replayed = {"format": FORMAT, **asdict(command), "bound_nats": yardstick.bound_nats, "waves": batches}
    write_atomic(folder / "case.json", json.dumps(replayed, indent=1))
    write_atomic(folder / "diagnosis.json", json.dumps({"format": FORMAT} | summary, indent=1))
    write_atomic(folder / "README.md", readme(in_words(summary), HOW_TO_REPLAY))
    write_atomic(folder / "replay.py", REPLAY.read_bytes())
    (folder / "replay.py").chmod(0o755)
