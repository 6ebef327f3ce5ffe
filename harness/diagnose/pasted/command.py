"""Reads a bug report's `vllm serve` command as vLLM does, and takes its secrets out."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from harness.core.serve_command import (
    FLAG,
    ServeCommand,
    Settings,
    adds_up,
    flag_value,
    refuse_typography,
    settings_of,
    with_settings,
)
from harness.diagnose.pasted.launch import FORM, find_launch
from harness.diagnose.pasted.shell import UNKNOWN, known
from harness.diagnose.settings import ESSENTIAL
from harness.util.credentials import blank, is_secret, is_secret_name
from harness.util.errors import UsageError
from harness.util.yaml_file import NOT_A_MAPPING, plain, read_yaml, refusal

# vLLM has a `--no-` form of every other switch.
ONLY_ON = (
    *("--disable-log-stats", "--aggregate-engine-logging", "--headless", "--grpc"),
    "--data-parallel-multi-port-external-lb",
)
SWITCH = re.compile(r"--(no|enable|disable|enforce|trust|async|skip)-[\w-]+|--language-model-only|-ep")
MIN_ABBREVIATION_CHARS = 10
OWN_FLAGS = ("--host", "--port", "--served-model-name", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile")


def _flag_words(flag: str, value: Any) -> list[str]:
    if value is True:
        return [flag]
    if value is False:
        has_opposite = flag not in ONLY_ON and not flag.startswith("--no-")
        return [f"--no-{flag[2:]}"] if has_opposite else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    if isinstance(value, dict):
        return [flag, json.dumps(value, default=str)]
    return [flag, str(value)]


def _config_words(path: Path) -> list[str]:
    values = read_yaml(path) or {}
    if not isinstance(values, dict):
        raise refusal(path, values, NOT_A_MAPPING)
    words = []
    for key, value in values.items():
        flag = "--" + key.lower().replace("_", "-")
        if not re.fullmatch(r"--[a-z][\w.+-]*", flag):
            raise refusal(path, key, "expected the name of a flag, without its dashes")
        words += _flag_words(flag, plain(value))
    return words


def _spelled_out(word: str, full_names: Sequence[str]) -> str:
    """Writes a flag with dashes, and in full if it begins just one of `full_names`."""
    parts = re.fullmatch(r"(--[A-Za-z][\w-]*)([.=].*)?", word, re.DOTALL)
    if not parts:
        return word
    name = parts[1].replace("_", "-")
    longer = [full for full in full_names if full.startswith(name)]
    if len(longer) == 1 and len(name) >= MIN_ABBREVIATION_CHARS:
        name = longer[0]
    return name + (parts[2] or "")


def _take_late_model(settings: Settings) -> list[str]:
    """Takes the one word that its flag has too many, as in `--block-size 32 org/model`."""
    spare = []
    for key, words in settings.items():
        takes = 1 if "=" in words[0] or SWITCH.fullmatch(key) else 2
        if FLAG.match(key) and not adds_up(key) and len(words) > takes:
            spare.append(key)
    if len(spare) != 1:
        return []
    *others, model = settings[spare[0]]
    settings[spare[0]] = tuple(others)
    return [model]


def read_arguments(args: Sequence[str], full_names: Sequence[str]) -> tuple[str, Settings]:
    """Returns the model and the flags. The line wins over its `--config` file."""

    def read(words: Sequence[str]) -> Settings:
        return settings_of(ServeCommand("", tuple(_spelled_out(word, full_names) for word in words)))

    on_line = read(args)
    models = [*on_line.pop("-", ())]
    if not (models or "--model" in on_line or "--config" in on_line):
        models = _take_late_model(on_line)
    config_words: list[str] = []
    if "--config" in on_line:
        if not (path := flag_value(on_line, "--config")):
            raise UsageError("--serve: --config needs the name of a YAML file")
        config_words = _config_words(Path(known(path)))
        del on_line["--config"]
    if "--model" in on_line:
        models.append(flag_value(on_line, "--model") or "")

    settings = read([*config_words, *chain(*on_line.values())])
    models = list(dict.fromkeys(map(known, models))) or [flag_value(settings, "--model") or ""]
    settings.pop("--model", None)
    if len(models) != 1 or not models[0]:
        raise UsageError(f"--serve: name one model, right after `serve`; {FORM}")
    return models[0], settings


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
