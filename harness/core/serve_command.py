"""Holds a `vllm serve` command line as data."""

import json
import re
import shlex
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from harness.util.errors import UsageError

# A setting is keyed by its flag (with dashes) or its variable. A flag's value is its words, the flag included.
Settings = dict[str, tuple[str, ...]]

FLAG = re.compile(r"--?[A-Za-z]")
LONG_NAMES = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
}
REPEATABLE_FLAGS = ("--middleware",)

_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*""")
_CURLY_QUOTE = re.compile(r"(?<!\w)([\u2018-\u201f])")
_CURLY_QUOTE_IN_JSON = re.compile(r"\{\s*([\u2018-\u201f])")
_DASH_IN_A_FLAG = re.compile(r"(?<!\S)(?:-[\w-]*)?([\u2010-\u2015\u2212])\S")


@dataclass(frozen=True)
class ServeCommand:
    """Describes one server. `args` follow the model. Its address and served name are added at launch."""

    model: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    prefill: "ServeCommand | None" = None  # The server that computes the prompts for this one.

    def shell(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", self.model, *self.args])])

    def shell_with_prefill(self) -> str:
        return f"{self.prefill.shell()} &\n{self.shell()}" if self.prefill else self.shell()


def flag_name(flag: str) -> str:
    """Spells a flag in full and with dashes, as vLLM reads it."""
    name, dot, rest = flag.partition("=")[0].replace("_", "-").partition(".")
    return LONG_NAMES.get(name, name) + dot + rest


def adds_up(flag: str) -> bool:
    """Says whether vLLM keeps every value of a flag that is given twice."""
    return flag.endswith("+") or flag in REPEATABLE_FLAGS


def settings_of(command: ServeCommand) -> Settings:
    """Reads a command as vLLM does: of a flag given twice, or with its `--no-` form, the last counts."""
    settings: Settings = {name: (value,) for name, value in command.env.items()}
    key = "-"
    for word in command.args:
        if FLAG.match(word):
            key = flag_name(word)
            if not adds_up(key):
                name = key.removeprefix("--no-").removeprefix("--")
                for spelling in (key, f"--{name}", f"--no-{name}"):
                    settings.pop(spelling, None)
        settings[key] = (*settings.get(key, ()), word)
    return settings


def with_settings(command: ServeCommand, found: Settings) -> ServeCommand:
    args: tuple[str, ...] = ()
    env = {}
    for key, words in found.items():
        if key.startswith("-"):
            args += words
        else:
            env[key] = words[0]
    return replace(command, args=args, env=env)


def flag_value(settings: Settings, flag: str) -> str | None:
    """Returns the value of `--flag value` or `--flag=value`."""
    words = settings.get(flag)
    if not words:
        return None
    return words[1] if len(words) > 1 else words[0].partition("=")[2]


def refuse_typography(text: str, where: str) -> None:
    """Refuses the curly quotes and long dashes that editors and web pages put into a command."""
    unquoted = _QUOTED_OR_COMMENT.sub("x", text)
    quote = _CURLY_QUOTE.search(unquoted) or _CURLY_QUOTE_IN_JSON.search(text)
    found = quote or _DASH_IN_A_FLAG.search(unquoted)
    if found:
        name = unicodedata.name(found[1]).lower()
        plain = "straight quotes" if quote else "plain hyphens"
        raise UsageError(f"{where} holds the character {found[1]} ({name}); type it with {plain}")


def json_flag(settings: Settings, flag: str) -> dict[str, Any]:
    """Reads a flag's JSON object, with the keys that are given one by one as in `--flag.key value`."""
    values: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        values.update(json.loads(flag_value(settings, flag) or "{}"))
    for key in settings:
        if key.startswith(f"{flag}."):
            *path, name = key.removeprefix(f"{flag}.").replace("-", "_").split(".")
            section = values
            for step in path:
                section = section.setdefault(step, {})
            section[name] = flag_value(settings, key)
            with suppress(ValueError):
                section[name] = json.loads(section[name])
    return values


def parallel_sizes(command: ServeCommand) -> list[int]:
    """Returns its tensor, pipeline and decode context parallel sizes. vLLM itself refuses what is no number."""
    settings = settings_of(command)
    sizes = []
    for flag in ("-tp", "-pp", "-dcp"):
        size = flag_value(settings, LONG_NAMES[flag]) or ""
        sizes.append(int(size) if size.isdecimal() else 1)
    return sizes
