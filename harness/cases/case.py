"""Writes a failing case as a bundle: a folder that replays it, for a bug report or `git bisect run`."""

import io
import json
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.cases import replay
from harness.cases.failure import Rounds, Symptom, requests_of
from harness.client.http import TOP_LOGPROBS, Endpoint
from harness.core.evidence import Completion
from harness.core.serve_command import ServeCommand
from harness.core.trace import Round, TracerRequest
from harness.engine.build import PACKAGE
from harness.engine.deployment import on_own_gpus
from harness.engine.launchers import house_env
from harness.plugin.settings import PROBE
from harness.tracer.limits import Limits
from harness.tracer.model.spec import TracerSpec
from harness.util.errors import UsageError
from harness.util.files import parse_json, read_text, write_atomic
from harness.util.text import printable

FORMAT = 2
FILES = ("README.md", "replay.py", "oracle.zip", "diagnosis.json", "case.json")
# What replay.py imports of this package.
CARRIED = (
    *("__init__.py", "cases/__init__.py", "cases/replay_oracle.py", "client/__init__.py", "client/keys.py"),
    *("client/logprobs.py", "core/__init__.py", "core/evidence.py", "core/trace.py", "kinds/*.py"),
    *("tracer/__init__.py", "tracer/choices.py", "tracer/protocol.py", "tracer/model/*.py"),
    *(f"tracer/{name}.py" for name in ("conditions", "drafts", "limits", "prefixes", "schedule", "tally")),
)
HOW_TO_REPLAY = """\
`python replay.py` starts the server, sends the requests in `case.json` and judges the answers.
It exits 1 while the bug is there, 0 once it is gone and 125 if it cannot tell, as `git bisect run` expects.
A command with `KVHARNESS_*` variables needs kvharness installed beside vLLM.
"""


@dataclass(frozen=True)
class Recorded:
    """Holds a healthy engine's answers by their prompts. One without steps is not compared."""

    bound_nats: float
    answers: dict[tuple[int, ...], Completion] = field(default_factory=dict)

    def unanswered(self, rounds: Rounds) -> list[TracerRequest]:
        """Returns the longest request for each prompt whose answer is missing or too short."""
        missing = {}
        for request in sorted(requests_of(rounds), key=lambda request: request.max_tokens):
            answer = self.answers.get(request.prompt)
            if answer is None or 0 < len(answer.steps) < request.max_tokens:
                missing[request.prompt] = TracerRequest(request.prompt, request.max_tokens)
        return list(missing.values())


@dataclass(frozen=True)
class Case:
    """Says which servers get which requests, and what they should answer.

    The `attempts` are played in turn until one shows the symptom. An endpoint is a server that someone else runs.
    """

    server: ServeCommand | Endpoint
    attempts: tuple[Rounds, ...]
    expected: TracerSpec | Recorded
    symptom: Symptom
    limits: Limits = Limits(0, top_logprobs=TOP_LOGPROBS)  # noqa: RUF009


def on_each_server(command: ServeCommand, edit: Callable[[ServeCommand], ServeCommand]) -> ServeCommand:
    """Applies an edit to a command, and to that of its prefill server."""
    return replace(edit(command), prefill=command.prefill and edit(command.prefill))


def _standing_alone(command: ServeCommand) -> ServeCommand:
    return replace(command, env=house_env(command) | command.env, python=command.python or sys.executable)


def _without_model(command: ServeCommand) -> ServeCommand:
    """Takes out the tracer's folder, in which its draft model lies too."""
    args = tuple(word.replace(f'"{command.model}/', '"{model}/') for word in command.args)
    return replace(command, model="", args=args)


def replay_steps(answer: Completion) -> list[replay.Step]:
    return [(step.token, step.top, token_id) for step, token_id in zip_longest(answer.steps, answer.token_ids)]


def _as_json(case: Case) -> dict[str, Any]:
    stored: dict[str, Any] = {"format": FORMAT, "symptom": case.symptom}
    if isinstance(case.server, Endpoint):
        stored |= {"url": case.server.url, "served_model": case.server.model}
    else:
        command = on_each_server(on_own_gpus(case.server), _standing_alone)
        if isinstance(case.expected, TracerSpec):  # The replay builds that model itself.
            command = on_each_server(command, _without_model)
        if case.symptom is Symptom.WRONG_DRAFT:  # Only the worker knows what was drafted.
            command = replace(command, args=(*command.args, "--worker-extension-cls", PROBE))
        stored |= asdict(command)

    if isinstance(case.expected, TracerSpec):
        stored["tracer"] = json.loads(case.expected.to_json())
    else:
        prompts = dict.fromkeys(request.prompt for request in requests_of(sum(case.attempts, ())))
        stored["bound_nats"] = case.expected.bound_nats
        stored["recorded"] = [(prompt, replay_steps(case.expected.answers[prompt])) for prompt in prompts]

    for name in ("top_logprobs", "takes_token_ids", "takes_salts", "block_tokens"):
        stored[name] = getattr(case.limits, name)
    stored["follows_cues"] = case.limits.follows_cues and not isinstance(case.server, Endpoint)
    numbers: dict[tuple[int, ...], int] = {}

    def stored_request(request: TracerRequest) -> dict[str, Any]:
        """Refers to an earlier prompt by its number, since a few prompts fill a large pool."""
        fields = vars(request) | {"options": request.options.changed()}
        if request.prompt in numbers:
            return fields | {"prompt": numbers[request.prompt]}
        numbers[request.prompt] = len(numbers)
        return fields

    def stored_round(each: Round) -> dict[str, Any]:
        return vars(each) | {"requests": list(map(stored_request, each.requests))}

    stored["attempts"] = [list(map(stored_round, rounds)) for rounds in case.attempts]
    return stored


def read_attempts(folder: Path) -> tuple[Rounds, ...]:
    """Returns the distinct attempts of the tracer's bundle in this folder, if it has one."""
    path = folder / "case.json"
    if not path.exists():
        return ()
    try:
        attempts = TypeAdapter(list[Rounds]).validate_python(replay.attempts_of(parse_json(read_text(path))))
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{path}: damaged; delete it to start from the tracer's whole workload") from error
    return tuple(rounds for rounds in dict.fromkeys(attempts) if rounds and all(each.requests for each in rounds))


def _oracle_zip() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for pattern in CARRIED:
            for file in sorted(PACKAGE.glob(pattern)):
                archive.write(file, file.relative_to(PACKAGE.parent).as_posix())
    return content.getvalue()


def check_bundle_folder(folder: Path) -> None:
    """Refuses a folder in which a bundle would take the place of files that are not those of another."""
    present = {name for name in FILES if (folder / name).exists()}
    if present and not present >= {"replay.py", "case.json"}:
        raise UsageError(f"{folder} holds files that a replay script would replace; name another folder")


def _move_earlier_bundle(folder: Path) -> None:
    present = [folder / name for name in FILES if (folder / name).exists()]
    if not present:
        return
    places = (folder / "earlier" / str(number) for number in count(1))
    place = next(each for each in places if not each.exists())
    place.mkdir(parents=True)
    for file in present:
        file.rename(place / file.name)


def write_bundle(folder: Path, case: Case, finding: str, diagnosis: dict[str, Any] | None = None) -> None:
    """Writes the bundle. One that is already there moves to `earlier/N/`, where it still runs."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", finding)))
    contents: dict[str, str | bytes] = {
        "replay.py": Path(replay.__file__).read_bytes(),
        "case.json": json.dumps(_as_json(case)),
        "oracle.zip": _oracle_zip(),
        "README.md": f"# A fault in the KV cache\n\n{fence}text\n{printable(finding)}\n{fence}\n\n{HOW_TO_REPLAY}",
    }
    if diagnosis:
        contents["diagnosis.json"] = json.dumps(diagnosis, indent=1)
    _move_earlier_bundle(folder)
    for name, content in contents.items():
        write_atomic(folder / name, content)
    (folder / "replay.py").chmod(0o755)
