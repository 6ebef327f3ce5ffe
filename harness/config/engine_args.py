"""Splits `engine.args` into words as a shell would, except that JSON keeps its quotes."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from harness.core.serve_command import FLAG, flag_name, refuse_typography
from harness.util.errors import UsageError

# What a shell quotes, or a bracket at the start of a value.
QUOTED_OR_BRACKET = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<![^\s=])(?P<bracket>[{\[])""", re.DOTALL)
MEANT_AS_JSON = re.compile(r"""(?:-[^\s=]+=)?(\{\s*\\?['"]?[\w.-]+\\?['"]?\s*:.*)""", re.DOTALL)


def _split(text: str) -> list[str]:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # A web page may put these between the words.
    protected = ""
    position = 0
    while match := QUOTED_OR_BRACKET.search(text, position):
        piece = match[0]
        end = match.end()
        if match["bracket"]:
            with suppress(ValueError, RecursionError):
                _, end = json.JSONDecoder().raw_decode(text, match.start())
                piece = shlex.quote(text[match.start() : end])
        protected += text[position : match.start()] + piece
        position = end
    try:
        return shlex.split(protected + text[position:])
    except ValueError as error:
        raise UsageError(f"engine.args: {error}") from error


def words_of(value: Any) -> tuple[str, ...]:
    """Takes a list or one string. An item of a list is one word, unless it is a flag, a space and more."""
    if not isinstance(value, list | dict):
        return () if value is None else tuple(_split(str(value)))
    if isinstance(value, dict) or any(isinstance(item, dict | list) for item in value):
        raise UsageError("engine.args: expected a list of words, or one string; put JSON in quotes")
    words = []
    for item in map(str, value):
        words += _split(item) if re.match(r"--?[A-Za-z][\w.-]*\s", item) else [item]
    return tuple(words)


def check_words(words: Sequence[str]) -> None:
    """Refuses what is left when a shell or Hydra has taken a value apart."""
    for word in words:
        refuse_typography(word if word.startswith(("-", "{")) else word[:2], "engine.args")
    if words and not FLAG.match(words[0]):
        raise UsageError(f"engine.args starts with {words[0]!r}, which is no flag; a comma needs inner quotes")
    for word in words:
        if meant := MEANT_AS_JSON.fullmatch(word):
            try:
                json.loads(meant[1])
            except (ValueError, RecursionError) as error:
                example = """engine.args='--compilation-config {"cudagraph_mode":"NONE"}'"""
                raise UsageError(f"engine.args: {word[:80]} is not JSON. These quotes survive: {example}") from error


def flags_of(words: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each flag as vLLM spells it, with its values as one text."""
    flags: list[tuple[str, str]] = []
    for word in words:
        if FLAG.match(word):
            flags.append((flag_name(word), word.partition("=")[2]))
        elif flags:
            flag, value = flags[-1]
            flags[-1] = (flag, f"{value} {word}".lstrip())
    return flags


def dropped_flags(before: Sequence[Sequence[str]], after: Sequence[Sequence[str]]) -> list[str]:
    """Lists the flags that some value of `engine.args` had before, and that some value after lacks."""
    flags_after = [dict(flags_of(words)) for words in after]
    dropped = []
    for words in before:
        for flag, value in flags_of(words):
            if not all(flag in flags for flags in flags_after):
                dropped.append(f"{flag} {value}".strip())
    return list(dict.fromkeys(dropped))
