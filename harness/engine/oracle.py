"""Runs the transformers reference over a baseline's answers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path

from harness.client.http import TOP_LOGPROBS
from harness.core.cell import Cell, Result
from harness.core.evidence import Completion, Evidence, Question, Step
from harness.core.serve_command import settings_of
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.launchers import inherited_env
from harness.evals.probe_plan import asks_something_new
from harness.util.text import last_lines

MAX_QUESTIONS = 16
SCRIPT = Path(__file__).with_name("transformers_reference.py")


def run_transformers(
    cell: Cell, questions: Sequence[Question], baseline: Evidence, log: Path, timeout_s: float
) -> Result:
    prompts = {question.id: question.prompt for question in questions}
    samples = [sample for sample in baseline.samples if sample.completion.token_ids][:MAX_QUESTIONS]
    batches = [result for result in baseline.waves if asks_something_new(result.wave)]
    requests = [(prompts[sample.id], sample.completion.token_ids) for sample in samples]
    for result in batches:
        for probe, completion in zip(result.wave.probes, result.completions, strict=True):
            requests.append((probe.prompt, completion.token_ids))
    dtype = "float32"
    if cell.platform == "gpu" and baseline.geometry and baseline.geometry.dtype:
        dtype = baseline.geometry.dtype
    job: dict[str, object] = {"model": cell.model, "platform": cell.platform, "dtype": dtype, "window": cell.window}
    job["trust_remote_code"] = "--trust-remote-code" in settings_of(serve_command(cell))
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile() as reply, log.open("wb") as output:
        try:
            subprocess.run(
                [cell.python or sys.executable, "-P", SCRIPT, reply.name, str(os.getpid())],
                input=json.dumps(job | {"top": TOP_LOGPROBS, "requests": requests}).encode(),
                env=inherited_env(cell.model),
                stdout=output,
                stderr=output,
                timeout=timeout_s,
                check=True,
            )
        except subprocess.SubprocessError as error:
            text = logs.read_log(log)
            return Result("error", logs.cause(text) or type(error).__name__, log_tail=last_lines(text))
        logs.read_log(log)  # Blanks its secrets.
        replies = json.load(reply)
    completions = []
    for steps, (_, token_ids) in zip(replies, requests, strict=True):
        completions.append(Completion(steps=tuple(starmap(Step, steps)), token_ids=token_ids))
    scored = iter(completions)  # The questions come first, and then the probes.
    answers = [replace(sample, completion=next(scored), correct={}, extracted={}) for sample in samples]
    probes = [replace(batch, completions=tuple(islice(scored, len(batch.completions)))) for batch in batches]
    return Result("measured", evidence=Evidence(samples=tuple(answers), waves=tuple(probes)))
