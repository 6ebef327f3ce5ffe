"""A command line as separate settings, so that each can be put back to the baseline's."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from harness.core.serve_command import ServeCommand, Settings, settings_of, with_settings
from harness.util.credentials import ANY_SHAPE, is_secret
from harness.util.errors import UsageError

OWN_FLAGS = ("--host", "--port", "--served-model-name", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile")
HELD_SECRET = ANY_SHAPE
FORM = 'the form is --serve "NAME=value ... vllm serve MODEL --flag ..."'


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
    if HELD_SECRET.search(command.model):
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


def parse_command(line: str) -> ServeCommand:
    """Read as words; no shell ever runs it."""
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise UsageError(f"--serve: {error}; {FORM}") from error
    env = {}
    words = words[1:] if words[:1] in (["env"], ["$"]) else words
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        env[assignment[1]] = assignment[2]
        words.pop(0)
    if operators := {"|", "||", "&", "&&", ";", ">", ">>", "2>&1"}.intersection(words):
        raise UsageError(f"--serve takes one command, without {operators.pop()}; {FORM}")
    is_cli = words[1:2] == ["serve"] and Path(words[0]).name == "vllm"
    if not is_cli and words[1:3] != ["-m", "vllm.entrypoints.openai.api_server"]:
        raise UsageError(f"--serve: not a `vllm serve` command; {FORM}")
    found = settings_of(ServeCommand("", tuple(words[2 if is_cli else 3 :]), env))
    named = [word.removeprefix("--model=") for word in found.pop("--model", ()) if word != "--model"]
    models = [*found.pop("-", ()), *named]
    if len(models) != 1:
        raise UsageError(f"--serve: name one model, right after `serve`; {FORM}")
    theirs = {key: words for key, words in found.items() if key not in OWN_FLAGS}
    return without_secrets(with_settings(ServeCommand(models[0], python=_python_of(words[0])), theirs))
