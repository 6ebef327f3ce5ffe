"""A command line as separate settings, so that each can be put back to the baseline's."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.core.serve_command import ServeCommand, Settings, refuse_typography, settings_of, with_settings
from harness.diagnose.pasted.arguments import read_arguments
from harness.diagnose.pasted.launch import FORM as FORM
from harness.diagnose.pasted.launch import find_launch
from harness.diagnose.pasted.words import UNKNOWN, known
from harness.diagnose.stock import ESSENTIAL
from harness.util.credentials import blank, is_secret, is_secret_name
from harness.util.errors import UsageError

OWN_FLAGS = ("--host", "--port", "--served-model-name", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile")


def differences(suspect: ServeCommand, base: ServeCommand) -> list[str]:
    ours, theirs = settings_of(suspect), settings_of(base)
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def blend(suspect: ServeCommand, base: ServeCommand, kept: Iterable[str]) -> ServeCommand:
    """The suspect's build and its `kept` settings, with all others as in `base`."""
    ours, found = settings_of(suspect), settings_of(base)
    for key in kept:
        found.pop(key, None)
        found |= {key: ours[key]} if key in ours else {}
    return with_settings(suspect, found)


def describe(command: ServeCommand, key: str) -> str:
    words = settings_of(command).get(key)
    if words is None:
        return f"no {key}"
    return shlex.join(words) if key.startswith("-") else f"{key}={shlex.quote(words[0])}"


def _python_of(program: str) -> str | None:
    """None for a bare name that this environment can answer itself."""
    if "/" not in program:
        return None
    path = Path(shutil.which(program) or program).expanduser().absolute()
    return str(path if path.name.startswith("python") else path.with_name("python"))


def without_secrets(command: ServeCommand) -> ServeCommand:
    """Secrets go to the environment, which engines inherit and no bundle holds. One that cannot go there is refused."""
    if is_secret("model", command.model):
        raise UsageError("the model's address holds a password, which the bundle would show; use a local copy")
    kept: Settings = {}
    for key, words in settings_of(command).items():
        if not key.startswith("-"):
            if is_secret(key, words[0]):
                os.environ[key] = words[0]
                continue
        else:
            value = " ".join([words[0].partition("=")[2], *words[1:]]).strip()
            if key == "--hf-token" and value:
                os.environ["HF_TOKEN"] = value
            if key in ("--hf-token", "--api-key"):
                continue
            if is_secret(key, value):
                raise UsageError(f"{key} holds a secret, which the bundle would show; pass it in a variable instead")
        kept[key] = words
    return with_settings(command, kept)


def _stands_for_a_secret(name: str, value: str) -> bool:
    """As in HF_TOKEN=<secret>, or HF_TOKEN=$HF_TOKEN where that is not set. It must not replace the user's own."""
    return is_secret_name(name) and (UNKNOWN in value or re.fullmatch(r"<.*>", value) is not None)


def _print_note(note: str) -> None:
    print(f"kvharness: {note}", file=sys.stderr)


def parse_command(line: str, on_note: Callable[[str], None] = _print_note) -> ServeCommand:
    """From shell text, which is never run. `on_note` is told where the result differs from what a shell would do."""
    refuse_typography(line, "--serve")
    launch = find_launch(line, os.environ)
    model, flags = read_arguments(launch.args, (*ESSENTIAL, *OWN_FLAGS))
    settings: Settings = {}
    for key, words in ({name: (value,) for name, value in launch.env.items()} | flags).items():
        if key not in OWN_FLAGS and not _stands_for_a_secret(key, words[-1]):
            settings[key] = tuple(map(known, words))
    python = _python_of(known(launch.program))
    command = without_secrets(with_settings(ServeCommand(model, python=python), settings))
    for key, words in (settings_of(command) | {"the model": (model,)}).items():
        if any(blank(word) != word for word in words):  # A variable may have put it there.
            raise UsageError(f"{key} holds a secret, which the bundle would show; pass it in a variable instead")
    for note in launch.notes:
        on_note(note)
    return command
