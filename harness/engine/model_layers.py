"""A model's cache, from its config.json alone: by our table of the commonest models, or else by asking vLLM."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.build import PACKAGE, Build, find_build, source_stamp
from harness.engine.launchers import Launchers
from harness.kv.planner import KERNEL_BLOCK_TOKENS
from harness.models.answer import Answer, cache_in, layers_in
from harness.models.common import common_layers
from harness.models.config import ModelFile, is_listed, read_model
from harness.models.layers import ModelLayers, UnknownCache
from harness.models.shapes import BY_DEFAULT, ModelCache, Serving, common_cache
from harness.models.unconfirmed import UNCONFIRMED, unconfirmed_layers
from harness.util.errors import UsageError
from harness.util.files import digest, write_atomic
from harness.util.installation import install_command

TIMEOUT_S = 600  # For each question.


@dataclass(frozen=True)
class Question:
    file: ModelFile
    serving: Serving = BY_DEFAULT
    kernel_block_tokens: int = KERNEL_BLOCK_TOKENS

    def as_json(self) -> dict[str, Any]:
        options = {
            "dtype": self.serving.dtype,
            "kv_cache_dtype": self.serving.kv_cache_dtype,
            "mamba_ssm_cache_dtype": self.serving.state_dtype,
            "tensor_parallel_size": self.serving.tp,
        }
        return {"values": self.file.for_vllm(), "options": options, "kernel_block_tokens": self.kernel_block_tokens}


def _run(questions: list[dict[str, Any]], python: str | None) -> tuple[list[Answer], str]:
    """The answers that came, and why no more did."""
    with Launchers() as launchers:
        env = launchers.environment(ServeCommand("", python=python))
        # The answer is for vLLM's defaults, and what vLLM learns on the meta device stays out of its own cache.
        env = {name: value for name, value in env.items() if not name.startswith("VLLM_")}
        env |= {"VLLM_CACHE_ROOT": launchers.scratch.name, "CUDA_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1"}
        try:
            run = subprocess.run(
                [python or sys.executable, "-P", "-m", "harness.plugin.sizing"],
                input=json.dumps(questions),
                env=env,
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S * len(questions),
            )
        except subprocess.TimeoutExpired:
            return [], f"no answer within {TIMEOUT_S} s"
    answers = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    return answers, logs.cause(run.stderr) or f"its Python ended with code {run.returncode}"


def _kept(path: Path) -> Answer | None:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def ask_vllm(questions: Sequence[Question], python: str | None = None) -> list[Answer]:
    """One process for all. An answer is kept until the config, the options, vLLM or the asking code changes."""
    build = find_build(python)
    stamp = [build.packages, source_stamp(build.folder), source_stamp(PACKAGE / "plugin")]
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvharness", "model-caches")
    paths = [folder / f"{digest([stamp, question.as_json()])}.json" for question in questions]
    answers = {path: answer for path in paths if (answer := _kept(path))}
    unanswered = {path: question for path, question in zip(paths, questions, strict=True) if path not in answers}
    if not unanswered:
        return [answers[path] for path in paths]
    new_answers, why_no_more = _run([question.as_json() for question in unanswered.values()], python)
    for path, answer in zip(unanswered, new_answers, strict=False):
        answers[path] = answer | {"vllm": build.version}
        with suppress(OSError):  # A home folder may be read-only.
            write_atomic(path, json.dumps(answers[path]))
    no_answer = {"refusal": f"vLLM {build.version} could not be asked ({why_no_more})"}
    return [answers.get(path, no_answer) for path in paths]


def _refuse_unlisted_names(build: Build, file: ModelFile) -> None:
    """Spares a mistyped name the start of vLLM. A model with code of its own may have any."""
    if file.values.get("auto_map"):
        return
    packages = build.folder.parent
    tables = [build.folder / "model_executor/models/registry.py", build.folder / "transformers_utils/config.py"]
    architectures = file.values.get("architectures") or []
    if architectures and not any(is_listed(name, packages, *tables) for name in architectures):
        raise UnknownCache(f"vLLM does not know the architecture {architectures[0]!r}, and neither does transformers")
    model_type = file.values["model_type"]
    is_only_in_vllm = not all(is_listed(name, packages) for name in architectures)
    if not is_only_in_vllm and not is_listed(model_type, packages, *tables):
        raise UnknownCache(f"vLLM does not know the model_type {model_type!r}, and neither does transformers")


def _installed_build(python: str | None) -> Build | None:
    """None if this Python has no vLLM. Another one that was named has to have it."""
    try:
        return find_build(python)
    except UsageError:
        if python:
            raise
        return None


def _needs_vllm(unknown: UnknownCache) -> UnknownCache:
    return UnknownCache(f"only vLLM can size it, since {unknown}. It is missing: {install_command('vllm')}")


def _ask(build: Build, question: Question, python: str | None) -> Answer:
    _refuse_unlisted_names(build, question.file)
    return ask_vllm([question], python)[0]


def _cache_of_layers(question: Question, layers: ModelLayers) -> ModelCache:
    return common_cache(question.file.values["model_type"], layers, question.serving, question.kernel_block_tokens)


def _unconfirmed_cache(question: Question) -> ModelCache:
    try:
        layers = unconfirmed_layers(question.file, cache_dtype_given=question.serving.kv_cache_dtype != "auto")
    except UnknownCache as unknown:
        raise _needs_vllm(unknown) from unknown
    return replace(_cache_of_layers(question, layers), notes=(UNCONFIRMED,))


def layers_of(model: str, python: str | None = None) -> ModelLayers:
    """`model` is a hub name, a folder or a config.json, and `python` the one that has vLLM.

    Raises UsageError for bad input, and UnknownCache if the cache of a sound config cannot be determined.
    """
    file = read_model(model)
    try:
        return common_layers(file)
    except UnknownCache as unknown:
        build = _installed_build(python)
        if build is None:
            raise _needs_vllm(unknown) from unknown
    return layers_in(_ask(build, Question(file), python))


def cache_of(question: Question, python: str | None = None) -> ModelCache:
    """As `layers_of`, in bytes on one device. Without vLLM, plain attention is still sized, with a note."""
    with suppress(UnknownCache):
        return _cache_of_layers(question, common_layers(question.file))
    build = _installed_build(python)
    if build is None:
        return _unconfirmed_cache(question)
    return cache_in(_ask(build, question, python), question.serving.tp)
