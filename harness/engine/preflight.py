"""What the engine's backends declare unsupported, known before any server starts."""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.cell import Cell
from harness.engine import logs
from harness.engine.command import serve_command
from harness.engine.launchers import Launchers
from harness.plugin import settings

TIMEOUT_S = 600


@dataclass(frozen=True)
class BackendAnswer:
    """At most one is set: why the cell is refused, or why that could not be determined."""

    refusal: str | None = None
    unknown: str | None = None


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
    """One process for each Python and environment. `capability` is a GPU's, such as 9.0; None asks the GPU."""
    groups: dict[str, dict[int, dict[str, object]]] = defaultdict(dict)
    with Launchers() as launchers:
        for index, cell in enumerate(cells):
            serve = serve_command(cell)
            env = launchers.environment(serve)
            server_env = {name: env.pop(name) for name in settings.LATE_BOUND if name in env}
            command = [serve.python or sys.executable, "-P", "-m", "harness.plugin.preflight"]
            command += [capability] if capability and cell.platform == "gpu" else []
            question: dict[str, object] = {"model": serve.model, "args": serve.args, "env": server_env}
            groups[json.dumps([command, env], sort_keys=True)][index] = question
        answers: dict[int, BackendAnswer] = {}
        for key, questions in groups.items():
            command, env = json.loads(key)
            answers.update(zip(questions, _ask_engine(command, env, list(questions.values())), strict=True))
    return [answers[index] for index in range(len(cells))]


def declared_refusals(cells: Sequence[Cell], capability: str | None) -> list[str | None]:
    """A reason for each cell that is refused. What cannot be determined is None, never a refusal."""
    return [answer.refusal for answer in ask_backends(cells, capability)]
