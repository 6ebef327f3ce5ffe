"""Finds what `docker run` and its like would start inside their container."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.diagnose.pasted.words import known
from harness.util.errors import UsageError
from harness.util.files import read_lines

ENGINES = ("docker", "podman", "nerdctl", "nvidia-docker")
# Every other option takes a value.
SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|rmi|detach|interactive|tty|privileged|init|publish-all|read-only|no-healthcheck|quiet|replace"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|env-host|no-hosts|http-proxy|tls-verify)"
)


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
