"""A `vllm serve` command line as data."""

import re
import shlex
from dataclasses import dataclass, field, replace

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


@dataclass(frozen=True)
class ServeCommand:
    """`args` follow the model. Host, port and served name are added at launch."""

    model: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None

    def shell(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, shlex.join(["vllm", "serve", self.model, *self.args])])


def _key_of(flag: str) -> str:
    name, dot, rest = flag.partition("=")[0].replace("_", "-").partition(".")
    return LONG_NAMES.get(name, name) + dot + rest


def settings_of(command: ServeCommand) -> Settings:
    """Of a flag that is given twice, or with its `--no-` form, the last counts. `--flag.key+` adds up, as in vLLM."""
    settings: Settings = {name: (value,) for name, value in command.env.items()}
    key = "-"
    for word in command.args:
        if FLAG.match(word):
            key = _key_of(word)
            name = key.removeprefix("--no-").removeprefix("--")
            for spelling in () if key.endswith("+") else (key, f"--{name}", f"--no-{name}"):
                settings.pop(spelling, None)
        settings[key] = (*settings.get(key, ()), word)
    return settings


def with_settings(command: ServeCommand, found: Settings) -> ServeCommand:
    args = tuple(word for key, words in found.items() if key.startswith("-") for word in words)
    env = {key: words[0] for key, words in found.items() if not key.startswith("-")}
    return replace(command, args=args, env=env)


def flag_value(settings: Settings, flag: str) -> str | None:
    """Of `--flag value` or `--flag=value`."""
    words = settings.get(flag)
    if not words:
        return None
    return words[1] if len(words) > 1 else words[0].partition("=")[2]
