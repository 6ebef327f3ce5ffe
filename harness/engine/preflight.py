"""Asks the engine's backends what they declare unsupported, before any server starts."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from harness.core.cell import Cell
from harness.core.serve_command import ServeCommand
from harness.engine import logs
from harness.engine.build import find_build
from harness.engine.command import FLASHINFER_CUBINS, serve_command
from harness.engine.launchers import Launchers
from harness.engine.model_layers import layers_of
from harness.engine.refusals import missing_package
from harness.engine.tracer_model import tracer_engine
from harness.kinds.attention import AttentionLayer
from harness.kinds.base import CannotMirror
from harness.models.shapes import UnknownCache
from harness.plugin import settings
from harness.util.errors import UsageError

TIMEOUT_S = 600


@dataclass(frozen=True)
class BackendAnswer:
    """Holds why the cell is refused, or why that could not be determined, or neither."""

    refusal: str | None = None
    unknown: str | None = None
    lacks_library: bool = False  # On this machine, which is then why it is unknown.


def _has_sinks(cell: Cell) -> bool:
    """Says whether the model has sinks. If that cannot be determined, it answers no, which refuses less."""
    with suppress(UsageError, UnknownCache):
        layers = layers_of(cell.model, cell.python).layers
        return any(isinstance(layer, AttentionLayer) and layer.sinks for layer in layers)
    return False


def _served(cell: Cell) -> ServeCommand:
    """Raises CannotMirror or UsageError for a cell that serves only its tracer, if there is none."""
    if cell.is_evaluated:
        return serve_command(cell)
    engine = tracer_engine(serve_command(cell))
    engine.write_model()
    return engine.command


def _with_packages(cell: Cell, answer: BackendAnswer) -> BackendAnswer:
    if answer.refusal or not cell.extensions:
        return answer
    with suppress(UsageError):
        if missing := missing_package(cell, find_build(cell.python, cell.env.get("PYTHONPATH"))):
            return BackendAnswer(unknown=f"this machine lacks the library: {missing}", lacks_library=True)
    return answer


def _ask_engine(command: list[str], env: dict[str, str], questions: list[dict[str, object]]) -> list[BackendAnswer]:
    try:
        run = subprocess.run(
            command, input=json.dumps(questions), env=env, capture_output=True, text=True, timeout=TIMEOUT_S
        )
        answers = [BackendAnswer(**json.loads(line)) for line in run.stdout.splitlines() if line.startswith("{")]
        why = logs.cause(run.stderr) or f"the engine's Python ended with code {run.returncode}"
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired) as error:
        answers = []
        why = str(error)
    return answers + [BackendAnswer(unknown=why)] * (len(questions) - len(answers))


def ask_backends(cells: Sequence[Cell], capability: str | None) -> list[BackendAnswer]:
    """Asks in one process for each environment. `capability` is a GPU's, such as 9.0, and None asks the GPU."""
    groups: dict[str, dict[int, dict[str, object]]] = defaultdict(dict)
    answers: dict[int, BackendAnswer] = {}
    sinks: dict[str, bool] = {}
    with Launchers() as launchers:
        for index, cell in enumerate(cells):
            try:
                serve = _served(cell)
            except CannotMirror as reason:
                answers[index] = BackendAnswer(refusal=f"no tracer mirrors this model: {reason}")
                continue
            except UsageError as error:
                answers[index] = BackendAnswer(unknown=str(error))
                continue
            if cell.model not in sinks:
                sinks[cell.model] = _has_sinks(cell)
            env = launchers.environment(serve)
            server_env = {name: env.pop(name) for name in settings.LATE_BOUND if name in env}
            env.pop(FLASHINFER_CUBINS, None)  # That process sets it for all, so one process does for all.
            command = [serve.python or sys.executable, "-P", "-m", "harness.plugin.preflight"]
            command += [capability] if capability and cell.platform == "gpu" else []
            question = {"model": serve.model, "args": serve.args, "env": server_env, "sinks": sinks[cell.model]}
            groups[json.dumps([command, env], sort_keys=True)][index] = question
        for key, questions in groups.items():
            command, env = json.loads(key)
            answers.update(zip(questions, _ask_engine(command, env, list(questions.values())), strict=True))
    return [_with_packages(cell, answers[index]) for index, cell in enumerate(cells)]


def declared_refusals(cells: Sequence[Cell], capability: str | None) -> list[str | None]:
    """Returns a reason for each cell that is refused, and None for the others and for those that are undetermined."""
    return [answer.refusal for answer in ask_backends(cells, capability)]
