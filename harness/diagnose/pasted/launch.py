"""Finds the one start of vLLM in shell text, inside any wrapper, shell or container."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from harness.core.serve_command import FLAG
from harness.diagnose.pasted.shell import UNKNOWN, Command, commands_of, known
from harness.util.errors import UsageError
from harness.util.files import read_lines

ENGINES = ("docker", "podman", "nerdctl", "nvidia-docker")
# Every other option takes a value.
SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|rmi|detach|interactive|tty|privileged|init|publish-all|read-only|no-healthcheck|quiet|replace"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|env-host|no-hosts|http-proxy|tls-verify)"
)

FORM = 'the form is --serve "NAME=value ... vllm serve MODEL --flag ..."'
MAX_NESTING = 8
# They run the rest of their line, and change nothing that vLLM computes.
WRAPPERS = (
    *("sudo", "doas", "env", "nohup", "time", "exec", "command", "setsid", "stdbuf", "timeout", "nice", "ionice"),
    *("taskset", "numactl", "uv", "uvx", "pipx", "poetry", "pipenv", "pdm", "pixi", "conda", "mamba", "micromamba"),
    *("srun", "nsys"),
)
SHELLS = ("bash", "sh", "zsh")
ENTRY_POINTS = (
    ("vllm.entrypoints.openai.api_server",),
    ("vllm.entrypoints.cli.main", "serve"),
)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass
class Container:
    runs_entrypoint: bool  # The words go to the image's own entrypoint, if it has one.
    image: str = ""
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)  # The host's folders, by the container's.

    def on_host(self, word: str) -> str:
        """Translates a path in a mounted folder, also after `--flag=`."""
        flag, path = re.findall(r"(?s)^(-[\w.-]+=)?(.*)", word)[0]
        for inside in sorted(self.mounts, key=len, reverse=True):
            if path == inside or path.startswith(f"{inside}/"):
                return flag + self.mounts[inside] + path.removeprefix(inside)
        return word

    def _set_variable(self, text: str, outer_env: Mapping[str, str]) -> None:
        name, has_value, value = text.partition("=")
        if has_value or name in outer_env:
            self.env[name] = value if has_value else outer_env[name]

    def _mount(self, outside: str, inside: str) -> None:
        is_named_volume = re.fullmatch(r"\w[\w.-]*", outside)
        if outside and inside.rstrip("/") and not is_named_volume:
            self.mounts[inside.rstrip("/")] = outside.rstrip("/")

    def take_option(self, option: str, value: str, outer_env: Mapping[str, str]) -> None:
        if option in ("-e", "--env"):
            self._set_variable(value, outer_env)
        elif option == "--env-file":
            for _, line in read_lines(Path(known(value))):
                if not line.startswith("#"):
                    self._set_variable(line, outer_env)
        elif option in ("-v", "--volume"):
            outside, _, rest = value.partition(":")
            self._mount(outside, rest.partition(":")[0])
        elif option == "--mount":
            fields = dict(re.findall(r"(\w+)=([^,]*)", value))
            inside = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            self._mount(fields.get("source") or fields.get("src", ""), inside)
        elif option == "--entrypoint":
            self.runs_entrypoint = False
            self.words = re.findall(r'"([^"]*)"', value) if value.startswith("[") else [value] * bool(value)


def container_of(words: Sequence[str], outer_env: Mapping[str, str]) -> Container | None:
    """Reads the words after `docker`. Returns None unless they run something."""
    rest = list(words[1:] if words[:1] == ("container",) else words)
    if not rest or rest[0] not in ("run", "create", "exec"):
        return None
    container = Container(runs_entrypoint=rest.pop(0) != "exec")
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        option, has_value, value = word.partition("=")
        if re.match(r"-[ditPq]*[ev]$", word):
            option = f"-{word[-1]}"
        elif re.match(r"-[a-z][^=]", word) and not SWITCHES.fullmatch(word):  # As in -p8000:8000.
            container.take_option(word[:2], word[2:], outer_env)
            continue
        if not (has_value or SWITCHES.fullmatch(option)) and rest:
            value = rest.pop(0)
        container.take_option(option, value, outer_env)
    if not rest:
        raise UsageError("--serve: the container's image is missing")
    container.image = rest.pop(0)
    container.words += rest
    return container


@dataclass(frozen=True)
class ServeCall:
    """Holds vLLM's script or its Python as it was named, and the arguments after `serve`."""

    program: str
    args: tuple[str, ...]
    env: dict[str, str]
    notes: tuple[str, ...] = ()


def _name(word: str) -> str:
    return PurePath(word).name


def _serve_args(words: tuple[str, ...]) -> tuple[str, ...] | None:
    if re.fullmatch(r"vllm(@.*)?", _name(words[0])) and words[1:2] == ("serve",):
        return words[2:]
    is_python = re.fullmatch(r"python[\d.]*", _name(words[0])) and "-m" in words
    if not (is_python or words[0] == "-m"):  # As after `uv run`.
        return None
    module_and_args = words[words.index("-m") + 1 :]
    for entry in ENTRY_POINTS:
        if module_and_args[: len(entry)] == entry:
            return module_and_args[len(entry) :]
    return None


def _is_a_start(words: tuple[str, ...]) -> bool:
    return _name(words[0]) in (*ENGINES, *SHELLS) or _serve_args(words) is not None


def _unwrapped(command: Command) -> Command:
    """Drops the wrappers and their options, but keeps the variables that they set."""
    env = dict(command.env)
    previous = ""
    for at, word in enumerate(command.words):
        if _is_a_start(command.words[at:]):
            return replace(command, words=command.words[at:], env=env)
        if assignment := ASSIGNMENT.fullmatch(word):
            env[assignment[1]] = assignment[2]
        elif previous in ("-u", "--unset"):
            env.pop(word, None)
        previous = word
    return replace(command, words=())


def _in_container(command: Command, inherited: Mapping[str, str], depth: int) -> Iterator[ServeCall]:
    container = container_of(command.words[1:], command.env)
    if container is None:
        return
    words = tuple(container.words)
    if container.runs_entrypoint and not (words and (_name(words[0]) in WRAPPERS or _is_a_start(words))):
        is_vllm = "vllm" in container.image.lower() or UNKNOWN in container.image or "--model" in " ".join(words)
        if not (words and is_vllm):
            return
        words = ("vllm", "serve", *words[words[0] == "serve" :])
    image = "the image" if UNKNOWN in container.image else container.image
    note = f"The installed vLLM runs, not the one in {image}."
    for launch in _launches(replace(command, words=words, env=container.env), inherited, depth + 1):
        env = {name: container.on_host(value) for name, value in launch.env.items()}
        yield ServeCall("vllm", tuple(map(container.on_host, launch.args)), env, (*launch.notes, note))


def _in_shell(command: Command, inherited: Mapping[str, str], depth: int) -> Iterator[ServeCall]:
    for option, text in zip(command.words, command.words[1:], strict=False):
        if re.fullmatch(r"-[a-z]*c[a-z]*", option):
            for inner in commands_of(known(text), {**inherited, **command.env}):
                inner = replace(inner, env=command.env | inner.env, flaw=command.flaw or inner.flaw)
                yield from _launches(inner, inherited, depth + 1)
            return


def _launches(command: Command, inherited: Mapping[str, str], depth: int = 0) -> Iterator[ServeCall]:
    if depth > MAX_NESTING:
        raise UsageError(f"--serve: shells and containers are nested deeper than the limit of {MAX_NESTING}")
    if command.words and _name(command.words[0]) in WRAPPERS:
        command = _unwrapped(command)
    if not command.words:
        return
    if _name(command.words[0]) in ENGINES:
        yield from _in_container(command, inherited, depth)
    elif _name(command.words[0]) in SHELLS:
        yield from _in_shell(command, inherited, depth)
    elif (args := _serve_args(command.words)) is not None:
        if command.flaw:
            raise UsageError(f"--serve: {command.flaw}; {FORM}")
        yield ServeCall(command.words[0], args, command.env)


def find_launch(text: str, inherited: Mapping[str, str]) -> ServeCall:
    commands = commands_of(text, inherited)
    starts = []
    for at, command in enumerate(commands):
        for launch in _launches(command, inherited):
            starts.append((at, launch))
    if not starts and text.lstrip().startswith("# "):  # The prompt of root.
        return find_launch(text.lstrip()[2:].lstrip("# "), inherited)
    if not starts:
        flaw = next((command.flaw for command in commands if command.flaw), "not a `vllm serve` command")
        raise UsageError(f"--serve: {flaw}; {FORM}")
    if len(starts) > 1:
        lines = " and ".join(str(commands[at].line) for at, _ in starts[:2])
        raise UsageError(f"--serve: it starts vLLM more than once (lines {lines}); keep the command that fails")

    at, launch = starts[0]
    for later in commands[at + 1 : at + 2]:
        if later.words and FLAG.match(later.words[0]):
            raise UsageError(
                f"--serve: line {later.line} begins with a flag, so a shell would end the command before it; "
                "end the line above with a backslash, and put no comment or blank line between them"
            )
    programs = dict.fromkeys(_name(command.words[0]) for command in commands[:at] if command.words)
    if skipped := [name for name in programs if re.fullmatch(r"[\w.-]+", name) and name not in ("set", "echo")]:
        return replace(launch, notes=(f"Not run: {', '.join(skipped)}.", *launch.notes))
    return launch
