"""Asks vLLM what it would cache for a config.json, and keeps the answer."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.build import PACKAGE, Build, find_build
from harness.engine.launchers import Launchers
from harness.engine.stamps import code_stamp
from harness.kinds.base import CannotSplit, ModelLayers, Workers
from harness.kv.planner import KERNEL_BLOCK_TOKENS
from harness.models.answer import Answer, cache_in, layers_in
from harness.models.config import ModelFile, is_listed, read_model
from harness.models.shapes import ModelCache, Serving, UnknownCache
from harness.models.without_vllm import cache_without_vllm
from harness.util.errors import UsageError
from harness.util.files import digest, write_atomic
from harness.util.installation import install_command

TIMEOUT_S = 600  # For each question.
ASKING_ENV = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HF_HUB_OFFLINE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # Importing that library would start compilers in the background.
}


@dataclass(frozen=True)
class LayersQuery:
    file: ModelFile
    serving: Serving = field(default_factory=Serving)
    kernel_block_tokens: int = KERNEL_BLOCK_TOKENS
    hf_overrides: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        options = {
            "dtype": self.serving.dtype,
            "kv_cache_dtype": self.serving.kv_cache_dtype,
            "mamba_ssm_cache_dtype": self.serving.state_dtype,
            "tensor_parallel_size": self.serving.tp,
            "hf_overrides": self.hf_overrides,
        }
        return {"values": self.file.for_vllm(), "options": options, "kernel_block_tokens": self.kernel_block_tokens}


def _run(questions: list[dict[str, Any]], python: str | None) -> tuple[list[Answer], str]:
    """Returns the answers that came, and why no more did."""
    with Launchers() as launchers:
        env = launchers.environment(ServeCommand("", python=python))
        # The answer is for vLLM's defaults, and what vLLM learns on the meta device stays out of its own cache.
        env = {name: value for name, value in env.items() if not name.startswith("VLLM_")}
        try:
            run = subprocess.run(
                [python or sys.executable, "-P", "-m", "harness.plugin.sizing"],
                input=json.dumps(questions),
                env=env | ASKING_ENV | {"VLLM_CACHE_ROOT": launchers.scratch.name},
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S * len(questions),
            )
        except subprocess.TimeoutExpired:
            return [], f"no answer within {TIMEOUT_S} s"
    answers = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    return answers, logs.cause(run.stderr) or f"its Python ended with code {run.returncode}"


def _answer_path(build: Build, question: LayersQuery) -> Path:
    """Names an answer after the config, the options, the installed packages and the code that asks."""
    asking_code = [file.read_text() for file in sorted((PACKAGE / "plugin" / "sizing").glob("*.py"))]
    name = digest([build.packages, code_stamp(build.folder), asking_code, question.as_json()])
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "kvharness", "model-caches", f"{name}.json")


def ask_vllm(questions: Sequence[LayersQuery], python: str | None = None) -> list[Answer]:
    """Starts one process for all the questions that have no kept answer."""
    build = find_build(python)
    paths = [_answer_path(build, question) for question in questions]
    answers: dict[Path, Answer] = {}
    unanswered = {}
    for path, question in zip(paths, questions, strict=True):
        try:
            answers[path] = dict(json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            unanswered[path] = question.as_json()
    if unanswered:
        new_answers, why_no_more = _run(list(unanswered.values()), python)
        for path in unanswered:
            answers[path] = {"refusal": f"vLLM {build.version} could not be asked ({why_no_more})"}
        for path, answer in zip(unanswered, new_answers, strict=False):
            answers[path] = answer | {"vllm": build.version}
            with suppress(OSError):  # A home folder may be read-only.
                write_atomic(path, json.dumps(answers[path]))
    return [answers[path] for path in paths]


def _refuse_unlisted_names(build: Build, file: ModelFile) -> None:
    """Spares a mistyped name the start of vLLM. A model with code or a package of its own may have any name."""
    model_type = file.values["model_type"]
    if file.values.get("auto_map") or any(package.name == model_type for package in build.folder.glob("models/*")):
        return
    packages = build.folder.parent
    tables = [build.folder / "model_executor/models/registry.py", build.folder / "transformers_utils/config.py"]
    architectures = file.values.get("architectures") or []
    if architectures and not any(is_listed(name, packages, *tables) for name in architectures):
        raise UnknownCache(f"vLLM does not know the architecture {architectures[0]!r}, and neither does transformers")
    is_only_in_vllm = not all(is_listed(name, packages) for name in architectures)
    if not is_only_in_vllm and not is_listed(model_type, packages, *tables):
        raise UnknownCache(f"vLLM does not know the model_type {model_type!r}, and neither does transformers")


def _ask(question: LayersQuery, python: str | None) -> Answer:
    _refuse_unlisted_names(find_build(python), question.file)
    return ask_vllm([question], python)[0]


def layers_of(model: str, python: str | None = None, hf_overrides: dict[str, Any] | None = None) -> ModelLayers:
    """Returns the layers of a hub name, a folder or a config.json. `python` is the one that has vLLM.

    Raises UsageError for bad input, and UnknownCache if the cache of a sound config cannot be determined.
    """
    file = read_model(model)
    if "'attn_head'" in str(file.values.get("quantization_config")):
        raise UnknownCache("its quantised cache has a scale for each head")
    return layers_in(_ask(LayersQuery(file, hf_overrides=hf_overrides or {}), python))


def check_workers(model: str, workers: Workers, python: str | None = None) -> None:
    """Raises CannotSplit if vLLM would refuse to divide the model so. Otherwise it raises as `layers_of` does."""
    if workers.tp % workers.dcp:
        raise CannotSplit(f"dcp={workers.dcp} does not divide tp={workers.tp}")
    answer = _ask(LayersQuery(read_model(model)), python)
    layers = layers_in(answer).layers
    for layer in layers:
        layer.check_workers(workers)
    layer_count = answer["config"].get("num_hidden_layers") or len(layers)
    if workers.pp > 1 and not answer["takes_pipelines"]:
        raise CannotSplit(f"pp={workers.pp} needs a model that vLLM can run as a pipeline, and this is none")
    if workers.pp > layer_count:
        raise CannotSplit(f"pp={workers.pp} is more than the model's {layer_count} layers")


def cache_of(question: LayersQuery) -> ModelCache:
    """Returns the bytes on one device. Without vLLM, it still sizes common models, with a note."""
    try:
        find_build(None)
    except UsageError:
        try:
            return cache_without_vllm(question.file, question.serving, question.kernel_block_tokens)
        except UnknownCache as unknown:
            missing = f"It is missing: {install_command('vllm')}"
            raise UnknownCache(f"only vLLM can size it, since {unknown}. {missing}") from unknown
    return cache_in(_ask(question, None), question.serving.tp)
