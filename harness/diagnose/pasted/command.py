"""Turns the text of a bug report into a `vllm serve` command without secrets."""

import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.serve_command import ServeCommand, Settings, refuse_typography, with_settings
from harness.diagnose.pasted.arguments import read_arguments
from harness.diagnose.pasted.launch import find_launch
from harness.diagnose.pasted.words import UNKNOWN, known
from harness.diagnose.settings import ESSENTIAL
from harness.util.credentials import blank, is_secret, is_secret_name
from harness.util.errors import UsageError

OWN_FLAGS = ("--host", "--port", "--served-model-name", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile")


@dataclass(frozen=True)
class Pasted:
    command: ServeCommand
    notes: tuple[str, ...]  # Where it differs from what a shell would do.
    secrets: dict[str, str] = field(repr=False)  # Variables that its engines get, and no bundle holds.


def _python_of(program: str) -> str | None:
    """Returns the Python beside a program, or None for a bare name, which this environment answers itself."""
    if "/" not in program:
        return None
    path = Path(shutil.which(program) or program).expanduser().absolute()
    return str(path if path.name.startswith("python") else path.with_name("python"))


def _refusal(key: str) -> UsageError:
    return UsageError(f"{key} holds a secret, which the bundle would show; pass it in a variable instead")


def _take_secrets(settings: Settings) -> dict[str, str]:
    """Removes the secrets that a variable can carry, and refuses any other."""
    secrets = {}
    for key, words in list(settings.items()):
        value = " ".join([words[0].partition("=")[2], *words[1:]]).strip()
        if key == "--hf-token":
            del settings[key]
            if value:
                secrets["HF_TOKEN"] = value
        elif key.startswith("-") and is_secret(key, value):
            raise _refusal(key)
        elif not key.startswith("-") and is_secret(key, words[0]):
            secrets[key] = settings.pop(key)[0]
    return secrets


def _stands_for_a_secret(name: str, value: str) -> bool:
    """Recognises HF_TOKEN=<secret>, or HF_TOKEN=$HF_TOKEN where that is not set. It must not replace the user's."""
    return is_secret_name(name) and (UNKNOWN in value or re.fullmatch(r"<.*>", value) is not None)


def read_command(text: str) -> Pasted:
    """Reads shell text, and runs none of it. Its secrets are exported, so that they are blanked in every log."""
    refuse_typography(text, "--serve")
    launch = find_launch(text, os.environ)
    model, flags = read_arguments(launch.args, (*ESSENTIAL, *OWN_FLAGS))
    if is_secret("model", model):
        raise UsageError("the model's address holds a password, which the bundle would show; use a local copy")
    settings: Settings = {}
    for key, words in ({name: (value,) for name, value in launch.env.items()} | flags).items():
        if key not in OWN_FLAGS and not _stands_for_a_secret(key, words[-1]):
            settings[key] = tuple(map(known, words))
    secrets = _take_secrets(settings)
    os.environ.update(secrets)
    secrets.pop("VLLM_API_KEY", None)  # The engines listen on a private socket, and take no key.
    for key, words in (settings | {"the model": (model,)}).items():
        if any(blank(word) != word for word in words):  # A variable may have put it there.
            raise _refusal(key)
    command = with_settings(ServeCommand(model, python=_python_of(known(launch.program))), settings)
    return Pasted(command, launch.notes, secrets)
