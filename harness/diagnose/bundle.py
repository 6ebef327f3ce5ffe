"""A diagnosis in words, and as a folder to attach to a bug report."""

import json
import re
import sys
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

from harness.core.evidence import Completion, ProbeBatch
from harness.diagnose import replay
from harness.diagnose.case import Case
from harness.diagnose.search.investigate import Diagnosis
from harness.diagnose.search.locate import Location
from harness.engine.build import hardware
from harness.engine.launchers import house_env
from harness.measure.client import TOP_LOGPROBS
from harness.measure.probes import TOKENS_BEFORE_PREEMPTION
from harness.plugin import settings
from harness.util.files import digest, write_atomic
from harness.verdict.divergence import Thresholds

FORMAT = 1
REPLAY = Path(replay.__file__)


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
        "versions": {
            "vllm": failure.geometry.vllm_version,
            "torch": failure.geometry.torch_version,
            "kvharness": version("kvharness"),
            "hardware": hardware("cpu" if settings.PLATFORM in command.env else "gpu"),
        },
    }


def _where(place: Location) -> str:
    parts = [f"output token {place.output_token}, in {place.phase}, at length {place.context_tokens}"]
    if place.block:
        parts.append(f"slot {place.tokens_in_block} of block {place.block}")
    for name, past in (("first chunk", place.beyond_chunk_tokens), ("window", place.beyond_window_tokens)):
        if past is not None:
            parts.append(f"{past} beyond the {name}" if past > 0 else f"inside the {name}")
    parts.append("alone" if place.alone else "only in a batch")
    parts.append("on a fresh pool" if place.fresh_pool else "only on a used pool")
    return "; ".join(parts)


def in_words(summary: dict[str, Any]) -> str:
    """Plain text. What the model wrote is quoted with its control characters escaped."""

    def answer(side: str) -> str:
        top = ", ".join(f"{token!r} {value:.3f}" for token, value in list(summary[f"{side}_logprobs"].items())[:3])
        return f"{summary[side]!r}  (last token's logprobs: {top or 'NaN'})"

    prompt = summary["prompt"]
    lines = [f"INJECTED FAULT: {summary['injected_fault']}"] if summary["injected_fault"] else []
    lines += [
        f"Needs:     {', and '.join(summary['needs']) or 'no special condition'}",
        f"Settings:  {', '.join(summary['settings']) or 'none that differ from the baseline'}",
        f"Requests:  {summary['requests']}" + ("" if summary["minimal"] else " (time ran out, so fewer may do)"),
        f"Where:     {_where(Location(**summary['location']))}",
        f"Prompt:    {'...' * (len(prompt) > 200)}{prompt[-200:]!r}",
        f"Expected:  {answer('expected')}",
        f"Actual:    {answer('actual')}",
        "Likely kinds of fault:" if summary["suspects"] else "No known kind of fault fits.",
    ]
    for number, suspect in enumerate(summary["suspects"], 1):
        doubts = "".join(f"; unexplained: {phrase}" for phrase in suspect["unexplained"])
        lines.append(f"  {number}. {suspect['kind']}: {'; '.join(suspect['evidence'])}{doubts}")
    lines.append("Versions:  " + ", ".join(f"{name} {value}" for name, value in summary["versions"].items()))
    return "\n".join([*lines, f"Server:    {summary['command']}"])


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
    text = in_words(summary)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    write_atomic(folder / "case.json", json.dumps(replayed, indent=1))
    write_atomic(folder / "diagnosis.json", json.dumps({"format": FORMAT} | summary, indent=1))
    write_atomic(
        folder / "README.md",
        f"# Wrong output from the KV cache\n\n{fence}text\n{text}\n{fence}\n\n"
        "`python replay.py` starts that server and sends the requests in `case.json`. It exits 1 while the bug is "
        "there, 0 once it is gone and 125 if the server will not start, as `git bisect run` expects. A command "
        "with `KVHARNESS_*` variables needs kvharness installed beside vLLM.\n",
    )
    write_atomic(folder / "replay.py", REPLAY.read_bytes())
    (folder / "replay.py").chmod(0o755)
